"""Requests for a vector that stands for a text, and the OpenAI route that serves them."""

import base64
from typing import Literal

from pydantic import Field, field_validator

from omni_core.kind import RequestKind, Route, RouteOptions
from omni_core.request import Request, TextOrTokens
from omni_core.result import Result


class EmbedRequest(Request):
    """A text, or its token ids, to turn into a vector."""

    input: TextOrTokens
    prompt_name: str | None = Field(None, description="Which of the model's prompts goes before the text.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut the text to this many tokens; -1 is the model's limit."
    )
    require_special_tokens: bool = Field(
        False, description="Refuse token ids that do not begin and end as this model's tokenizer would make them."
    )
    dimensions: int | None = Field(None, ge=1, description="Keep only the vector's first values.")


class EmbeddingOptions(RouteOptions):
    encoding_format: Literal["float", "base64"] = "float"
    # This is on by default over HTTP, because LangChain sends the ids of OpenAI's tokenizer unless told not to.
    require_special_tokens: bool = Field(True, description="For inputs that are token ids.")
    # Clients of other servers send these two. They may spell out what happens anyway.
    add_special_tokens: bool = Field(True, description="Only true is supported.")
    truncation_side: str = Field("right", description='Only "right" is supported.')

    @field_validator("add_special_tokens")
    @classmethod
    def _only_true(cls, value: bool) -> bool:
        if not value:
            raise ValueError("it is not supported, other than as true")
        return value

    @field_validator("truncation_side")
    @classmethod
    def _only_right(cls, value: str) -> str:
        if value != "right":
            raise ValueError('it is not supported, other than as "right"')
        return value


class EmbeddingsRoute(Route[EmbeddingOptions]):
    """A vector for each text."""

    path = "/v1/embeddings"
    options_type = EmbeddingOptions
    inputs_field = "input"

    def request_fields(self, fields: dict[str, object], options: EmbeddingOptions) -> dict[str, object]:
        if isinstance(fields["input"], list):
            return {**fields, "require_special_tokens": options.require_special_tokens}
        return fields

    def reply(self, model: str, results: list[Result], options: EmbeddingOptions) -> dict[str, object]:
        tokens = sum(result.outputs[0].prompt_tokens for result in results)
        data = (_as_item(index, result, options) for index, result in enumerate(results))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "usage": usage, "data": data}


def _as_item(index: int, result: Result, options: EmbeddingOptions) -> dict[str, object]:
    item: dict[str, object] = {"object": "embedding", "index": index, "embedding": _encode(result, options)}
    if result.digest:
        item["digest"] = result.digest
    return item


def _encode(result: Result, options: EmbeddingOptions) -> str | list[float]:
    if options.encoding_format == "base64":
        return base64.b64encode(result.embedding.astype("<f4").tobytes()).decode()
    return result.embedding.tolist()


class EmbeddingKind(RequestKind):
    name = "embedding"
    request_type = EmbedRequest
    usage = "it is an embedding model, so use `omni embed` or `Omni.embed`"
    routes = (EmbeddingsRoute(),)
