"""`/v1/embeddings`."""

import base64
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request
from fastapi.responses import Response

from omni_core import EmbedRequest, InvalidRequestError, Result
from omni_server.protocol.bodies import documented, drop_neutral, read_body, take
from omni_server.protocol.field_limits import split_inputs
from omni_server.protocol.replies import list_reply
from omni_server.service import service_of

router = APIRouter()
_Encoding = Literal["float", "base64"]
_NEUTRAL = {"add_special_tokens": (True,), "truncation_side": ("right",)}
_OWN_FIELDS: dict[str, Any] = {
    "input": str | list[str] | list[int] | list[list[int]],
    "encoding_format": _Encoding,
    "require_special_tokens": {"type": "boolean", "default": True, "description": "For inputs that are token ids."},
}


class _Order(NamedTuple):
    model: str
    encoding: str
    items: list[dict[str, Any]]


@router.post("/v1/embeddings", openapi_extra=documented(EmbedRequest, **_OWN_FIELDS))
async def embeddings(request: Request) -> Response:
    """A vector for each text."""
    service = service_of(request)
    model, encoding, items = await read_body(request, _read_order, inputs="input")
    try:
        results = await service.wait_for(request, service.generate_text(model, items))
    except InvalidRequestError as error:
        if len(items) > 1:
            error.args = (f"input[{error.index}]: {error}",)
        raise

    tokens = sum(result.outputs[0].prompt_tokens for result in results)
    head = {"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    data = (
        {"object": "embedding", "index": index, "embedding": _encoded(result, encoding)}
        for index, result in enumerate(results)
    )
    return list_reply(head, "data", data, values=len(results) * len(results[0].embedding))


def _read_order(request: Request, fields: dict[str, Any]) -> _Order:
    service = service_of(request)
    model = service.choose(fields.pop("model", None), EmbedRequest)
    encoding = take(fields, "encoding_format", _Encoding, "float")
    drop_neutral(fields, _NEUTRAL)
    inputs = split_inputs("input", fields.pop("input", []), service.settings.max_items)
    if any(isinstance(item, list) for item in inputs):
        fields.setdefault("require_special_tokens", True)  # by default, LangChain sends the ids of OpenAI's tokenizer
    return _Order(model, encoding, [fields | {"input": item} for item in inputs])


def _encoded(result: Result, encoding: str) -> Any:
    if encoding == "base64":
        return base64.b64encode(result.embedding.astype("<f4").tobytes()).decode()
    return result.embedding.tolist()
