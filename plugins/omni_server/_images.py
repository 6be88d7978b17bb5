"""`/v1/images/generations` and `/v1/images/edits`, and pictures as a chat's reply."""

import asyncio
import base64
import io
import time
import zipfile
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from omni_core import AsyncOmni, ImageRequest, InvalidRequestError, Result
from omni_core.media import without_alpha
from omni_server._bodies import documented, drop_neutral, read_fields, rename, take
from omni_server._service import service_of
from omni_server._visual import UPLOAD, adapt_visual

router = APIRouter()
_OWN_FIELDS: dict[str, Any] = {
    "response_format": Literal["b64_json", "url", "file"],
    "output_format": Literal["png", "jpeg", "jpg", "webp"],
    "output_compression": Annotated[int, Field(ge=0, le=100)],
}


@dataclass
class _Pictures:
    files: list[bytes]
    seeds: list[int]
    format: str
    facts: dict[str, Any]

    def encoded(self, as_url: bool) -> list[str]:
        return [f"data:image/{self.format};base64," * as_url + base64.b64encode(file).decode() for file in self.files]


@router.post(
    "/v1/images/generations", openapi_extra=documented(ImageRequest, ("image", "mask", "strength"), **_OWN_FIELDS)
)
async def generations(request: Request) -> Response:
    """Pictures from a prompt."""
    return await _respond(request, await read_fields(request), edits=False)


@router.post(
    "/v1/images/edits", openapi_extra=documented(ImageRequest, form=True, image=UPLOAD, mask=UPLOAD, **_OWN_FIELDS)
)
async def edits(request: Request) -> Response:
    """Pictures from a prompt and one or more pictures, perhaps with a mask."""
    return await _respond(request, await read_fields(request, forms=True), edits=True)


async def _respond(request: Request, fields: dict[str, Any], edits: bool) -> Response:
    name, omni = service_of(request).choose(fields.pop("model", None), ImageRequest)
    form = take(fields, "response_format", _OWN_FIELDS["response_format"], "b64_json")
    made = await _make(request, omni, fields, edits)
    if form == "file":
        return _as_file(made)
    data = [{form: text, "seed": seed} for text, seed in zip(made.encoded(form == "url"), made.seeds, strict=True)]
    return JSONResponse(
        {"created": int(time.time()), "model": name, "data": data, "output_format": made.format, **made.facts}
    )


async def pictures_through_chat(request: Request, name: str, omni: AsyncOmni, fields: dict[str, Any]) -> Response:
    messages = take(fields, "messages", list[dict[str, Any]])
    if [message.get("role") for message in messages] != ["user"]:
        raise InvalidRequestError("messages: a picture model reads one message, from the user")
    content = messages[0].get("content")
    parts = take(
        {"messages": [{"text": content}] if isinstance(content, str) else content}, "messages", list[dict[str, Any]]
    )
    texts, pictures = [part["text"] for part in parts if "text" in part], [part for part in parts if "text" not in part]
    if not all(isinstance(text, str) for text in texts) or (pictures and "image" in fields):
        raise InvalidRequestError("messages: its parts must be text or image_url, and hold all of the pictures")
    drop_neutral(fields, {"modalities": (["image"], ["text", "image"], ["image", "text"])})
    made = await _make(request, omni, {"image": pictures, **fields, "prompt": "\n".join(texts)}, edits=False)
    images = [
        {"type": "image_url", "image_url": {"url": url}, "seed": s}
        for url, s in zip(made.encoded(True), made.seeds, strict=True)
    ]
    choice = {"index": 0, "message": {"role": "assistant", "content": images}, "finish_reason": "stop"}
    names = {"id": f"chatcmpl-{request.state.id}", "object": "chat.completion", "model": name}
    return JSONResponse({**names, "created": int(time.time()), "choices": [choice], **made.facts})


async def _make(request: Request, omni: AsyncOmni, fields: dict[str, Any], edits: bool) -> _Pictures:
    service = service_of(request)
    rename(fields, "output_quality", "output_compression")
    kind = take(fields, "output_format", _OWN_FIELDS["output_format"], "png").replace("jpg", "jpeg")
    quality = take(fields, "output_compression", _OWN_FIELDS["output_compression"], 100)
    seeds = take(fields, "seed", list[int]) if isinstance(fields.get("seed"), list) else None
    adapt_visual(fields)
    if edits and "image" not in fields:
        raise InvalidRequestError("image: an edit needs one")
    if "image" in fields and not fields.keys() & {"size", "width", "height"}:
        fields["size"] = "auto"
    service.check_limits(wanted := ImageRequest(**fields))
    if seeds is not None and len(seeds) != wanted.n:
        raise InvalidRequestError(f"seed: a list needs one seed for each of the n={wanted.n} pictures")
    items = [fields | {"seed": seed, "n": 1} for seed in seeds] if seeds else [fields]
    results = await service.wait_for(request, omni.generate(items))
    return await asyncio.to_thread(_encode, results, kind, quality)


def _encode(results: list[Result], kind: str, quality: int) -> _Pictures:
    pictures, files = [picture for result in results for picture in result.images], []
    for picture in pictures:
        (without_alpha(picture) if kind == "jpeg" else picture).save(file := io.BytesIO(), kind, quality=quality)
        files.append(file.getvalue())
    seeds = [(result.seed or 0) + index for result in results for index in range(len(result.outputs))]
    facts = {
        "size": "{}x{}".format(*pictures[0].size),
        "seed": seeds[0],
        "generator_device": results[0].generator_device,
    }
    return _Pictures(
        files, seeds, kind, facts | {"warnings": list(dict.fromkeys(w for r in results for w in r.warnings))}
    )


def _as_file(made: _Pictures) -> Response:
    headers = {"X-Seed": ",".join(map(str, made.seeds)), "X-Generator-Device": made.facts["generator_device"]}
    if len(made.files) == 1:
        return Response(made.files[0], media_type=f"image/{made.format}", headers=headers)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as folder:
        for index, file in enumerate(made.files):
            folder.writestr(f"image_{index}.{made.format}", file)
    return Response(archive.getvalue(), media_type="application/zip", headers=headers)
