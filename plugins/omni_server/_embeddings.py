"""`/v1/embeddings`."""

import asyncio
import base64
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from omni_core import EmbedRequest, InvalidRequestError, Result
from omni_server._bodies import documented, drop_neutral, read_fields, take
from omni_server._completions import one_or_several
from omni_server._service import service_of

router = APIRouter()
_Encoding = Literal["float", "base64"]
_NEUTRAL = {"add_special_tokens": (True,), "truncation_side": ("right",)}
_Input = str | list[str] | list[int] | list[list[int]]
_WRITTEN_AT_ONCE = 16  # vectors; more would hold up the other requests


@router.post("/v1/embeddings", openapi_extra=documented(EmbedRequest, input=_Input, encoding_format=_Encoding))
async def embeddings(request: Request) -> Response:
    """A vector for each text."""
    fields, service = await read_fields(request), service_of(request)
    name, omni = service.choose(fields.pop("model", None), EmbedRequest)
    encoding = take(fields, "encoding_format", _Encoding, "float")
    drop_neutral(fields, _NEUTRAL)
    service.check_items("input", texts := one_or_several(fields.pop("input", [])))
    try:
        results = await service.wait_for(request, omni.generate([fields | {"input": text} for text in texts]))
    except InvalidRequestError as error:
        error.args = (f"input[{error.index}]: {error}",) if len(texts) > 1 else error.args
        raise
    tokens = sum(result.outputs[0].prompt_tokens for result in results)
    service.metrics.tokens.labels(name, "prompt").inc(tokens)
    head = JSONResponse({"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
    items = []
    for index, result in enumerate(results):
        items.append(
            JSONResponse({"object": "embedding", "index": index, "embedding": _encoded(result, encoding)}).body
        )
        if index % _WRITTEN_AT_ONCE == _WRITTEN_AT_ONCE - 1:
            await asyncio.sleep(0)
    return Response(b'%b,"data":[%b]}' % (bytes(head.body[:-1]), b",".join(items)), media_type="application/json")


def _encoded(result: Result, encoding: str) -> Any:
    if encoding == "base64":
        return base64.b64encode(result.embedding.astype("<f4").tobytes()).decode()
    return result.embedding.tolist()
