"""Requests for a text's labels and for a document's relevance, and the routes that serve them in vLLM's shapes."""

import time
import uuid

from pydantic import Field

from omni_core.errors import InvalidRequestError
from omni_core.kind import RequestKind, Route, RouteOptions
from omni_core.request import Request, Text
from omni_core.result import Result


class ClassifyRequest(Request):
    """A text, or a pair of texts, to give a probability for each of the model's labels."""

    input: Text
    text_pair: Text | None = Field(None, description="A second text, such as the hypothesis for a premise.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut the text to this many tokens; -1 is the model's limit."
    )


class RerankRequest(ClassifyRequest):
    """A document, in `input`, to score against a query. With no query, it is classified by the model's one label."""

    query: Text | None = Field(None, description="What the documents should be relevant to.")
    max_tokens_per_doc: int | None = Field(
        None, ge=-1, description="Read only this many tokens of the document; -1 is as many as fit."
    )
    max_tokens_per_query: int | None = Field(None, ge=0, description="Read only this many tokens of the query.")
    normalize: bool = Field(False, description="Give a score from 0 to 1, whatever the model's activation.")


def _head(prefix: str, model: str, results: list[Result]) -> dict[str, object]:
    tokens = sum(result.outputs[0].prompt_tokens for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "model": model, "usage": usage}


def _digest_of(result: Result) -> dict[str, object]:
    return {"digest": result.digest} if result.digest else {}


class ClassifyRoute(Route):
    """The likeliest label of each text, and the probability of every label."""

    path = "/classify"
    inputs_field = "input"

    def reply(self, model: str, results: list[Result], options: RouteOptions) -> dict[str, object]:
        data = (_as_labels(index, result) for index, result in enumerate(results))
        return {**_head("classify", model, results), "object": "list", "created": int(time.time()), "data": data}


def _as_labels(index: int, result: Result) -> dict[str, object]:
    probs = result.data["probs"]
    item = {"index": index, "label": result.data["label"], "probs": probs, "num_classes": len(probs)}
    return item | _digest_of(result)


class RerankOptions(RouteOptions):
    query: Text = Field(description="What the documents should be relevant to.")
    top_n: int = Field(0, ge=0, description="How many of the best documents to list. 0 lists all.")
    return_documents: bool = Field(True, description="Give each document's text beside its score.")
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=64, description="The keys to read, of a document that is an object."
    )
    max_chunks_per_doc: int | None = Field(
        None, ge=1, description="With 1, a long document is cut. With more it is refused, as it is never divided."
    )


class RerankRoute(Route[RerankOptions]):
    """The documents in the order of their relevance to a query, the best first."""

    options_type = RerankOptions
    inputs_field = "documents"
    input_name = "input"

    def __init__(self, path: str) -> None:
        self.path = path

    def request_fields(self, fields: dict[str, object], options: RerankOptions) -> dict[str, object]:
        fields = {**fields, "input": _text_of(fields["input"], options.rank_fields), "query": options.query}
        if options.max_chunks_per_doc == 1:
            fields.setdefault("max_tokens_per_doc", -1)
        return fields

    def reply(self, model: str, results: list[Result], options: RerankOptions) -> dict[str, object]:
        order = sorted(range(len(results)), key=lambda index: -results[index].data["score"])
        best = order[: options.top_n or None]
        ranked = (_as_ranked(index, results[index], options) for index in best)
        return {**_head("rerank", model, results), "results": ranked}


class CohereRerankRoute(RerankRoute):
    """Reranking with the defaults of Cohere's API: scores lie from 0 to 1, and a long document is cut to fit."""

    def request_fields(self, fields: dict[str, object], options: RerankOptions) -> dict[str, object]:
        defaults: dict[str, object] = {"normalize": True}
        if options.max_chunks_per_doc is None:
            defaults["max_tokens_per_doc"] = -1
        return defaults | super().request_fields(fields, options)


def _text_of(document: object, keys: list[str]) -> str:
    """The text to score. Of an object it is the value of the one key, or a line "key: value" for each of several."""
    if isinstance(document, str):
        return document
    if not isinstance(document, dict) or not all(isinstance(document.get(key), str) for key in keys):
        raise InvalidRequestError(f"a document is a text, or an object with a text for each of rank_fields, {keys}")
    if len(keys) == 1:
        return document[keys[0]]
    return "\n".join(f"{key}: {document[key]}" for key in dict.fromkeys(keys))


def _as_ranked(index: int, result: Result, options: RerankOptions) -> dict[str, object]:
    assert isinstance(result.request, RerankRequest)
    item: dict[str, object] = {"index": index, "relevance_score": result.score}
    if options.return_documents:
        item["document"] = {"text": result.request.input}
    return item | _digest_of(result)


class ClassifyKind(RequestKind):
    name = "classify"
    request_type = ClassifyRequest
    usage = "it is a classifier, so use `omni classify` or `Omni.classify`"
    routes = (ClassifyRoute(),)


class RerankKind(RequestKind):
    name = "rerank"
    request_type = RerankRequest
    usage = "it is a reranker, so use `omni rerank` or `Omni.rerank`"
    routes = (RerankRoute("/v1/rerank"), CohereRerankRoute("/v2/rerank"), RerankRoute("/rerank"))
