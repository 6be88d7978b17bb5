"""`/v1/images/generations` and `/v1/images/edits`, and pictures as a chat's reply."""

import asyncio
import base64
import io
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from omni_core import ImageRequest, InvalidRequestError, Result
from omni_core.sdk import without_alpha
from omni_server.protocol.bodies import documented, drop_neutral, read_body, rename, take
from omni_server.protocol.field_limits import check_field
from omni_server.protocol.replies import list_reply
from omni_server.protocol.visual import DATA_URL, UPLOAD, adapt_visual
from omni_server.service import Service, service_of

router = APIRouter()
_OWN_FIELDS: dict[str, Any] = {
    "response_format": Literal["b64_json", "url", "file"],
    "output_format": Literal["png", "jpeg", "jpg", "webp"],
    "output_compression": Annotated[int, Field(ge=0, le=100)],
}
_GENERATION_BODY = documented(ImageRequest, ("image", "mask", "strength"), control_image=DATA_URL, **_OWN_FIELDS)
_EDIT_BODY = documented(ImageRequest, form=True, image=UPLOAD, mask=UPLOAD, control_image=UPLOAD, **_OWN_FIELDS)
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


@dataclass
class PictureOrder:
    """What a body asks for."""

    model: str
    items: list[dict[str, Any]]  # the core's requests
    format: str
    quality: int
    response_format: str = "url"


@dataclass
class _Pictures:
    files: list[bytes]
    seeds: list[int]
    format: str
    facts: dict[str, Any]

    @property
    def values(self) -> int:
        """As many numbers would take about as long to write as these pictures."""
        return sum(map(len, self.files)) // 100

    def encoded(self, as_url: bool) -> Iterator[tuple[str, int]]:
        """Each picture in base64, with its seed."""
        prefix = f"data:image/{self.format};base64," if as_url else ""
        for file, seed in zip(self.files, self.seeds, strict=True):
            yield prefix + base64.b64encode(file).decode(), seed


@router.post("/v1/images/generations", openapi_extra=_GENERATION_BODY)
async def generations(request: Request) -> Response:
    """Pictures from a prompt, perhaps guided by a control image."""
    return await _respond(request, edits=False)


@router.post("/v1/images/edits", openapi_extra=_EDIT_BODY)
async def edits(request: Request) -> Response:
    """Pictures from a prompt and one or more pictures, perhaps with a mask or a control image."""
    return await _respond(request, edits=True)


async def _respond(request: Request, edits: bool) -> Response:
    order = await read_body(request, partial(_read_route_order, edits=edits), forms=True)
    made = await _make(request, order)
    form = order.response_format
    if form == "file":
        return await asyncio.to_thread(_as_file, made)
    head = {"created": int(time.time()), "model": order.model, "output_format": made.format, **made.facts}
    data = ({form: text, "seed": seed} for text, seed in made.encoded(as_url=form == "url"))
    return list_reply(head, "data", data, made.values)


async def pictures_through_chat(request: Request, order: PictureOrder) -> Response:
    made = await _make(request, order)
    # The encoder asks for each part when it comes to it, so other threads run between one picture and the next.
    encoded = made.encoded(as_url=True)

    def next_part(_file: bytes) -> dict[str, Any]:
        url, seed = next(encoded)
        return {"type": "image_url", "image_url": {"url": url}, "seed": seed}

    choice = {"index": 0, "message": {"role": "assistant", "content": made.files}, "finish_reason": "stop"}
    names = {"id": f"chatcmpl-{request.state.id}", "object": "chat.completion", "model": order.model}
    return list_reply({**names, "created": int(time.time()), **made.facts}, "choices", [choice], made.values, next_part)


def _read_route_order(request: Request, fields: dict[str, Any], edits: bool) -> PictureOrder:
    service = service_of(request)
    model = service.choose(fields.pop("model", None), ImageRequest)
    response_format = take(fields, "response_format", _OWN_FIELDS["response_format"], "b64_json")
    order = _read_order(service, model, fields, edits)
    order.response_format = response_format
    return order


def read_chat_order(service: Service, model: str, fields: dict[str, Any]) -> PictureOrder:
    """The order in a chat's one message: its texts are the prompt, and its other parts the images."""
    messages = take(fields, "messages", _Objects)
    if [message.get("role") for message in messages] != ["user"]:
        raise InvalidRequestError("messages: a picture model reads one message, from the user")
    content = messages[0].get("content")
    if isinstance(content, str):
        content = [{"text": content}]
    parts = take({"messages": content}, "messages", _Objects)
    texts = [part["text"] for part in parts if "text" in part]
    pictures = [part for part in parts if "text" not in part]
    if not all(isinstance(text, str) for text in texts) or (pictures and "image" in fields):
        raise InvalidRequestError("messages: its parts must be text or image_url, and hold all of the pictures")

    drop_neutral(fields, {"modalities": (["image"], ["text", "image"], ["image", "text"])})
    fields.setdefault("image", pictures)
    fields["prompt"] = "\n".join(texts)
    for name in ("image", "prompt"):
        check_field(name, fields[name])
    return _read_order(service, model, fields, edits=False)


def _read_order(service: Service, model: str, fields: dict[str, Any], edits: bool) -> PictureOrder:
    rename(fields, "output_quality", "output_compression")
    kind = take(fields, "output_format", _OWN_FIELDS["output_format"], "png").replace("jpg", "jpeg")
    quality = take(fields, "output_compression", _OWN_FIELDS["output_compression"], 100)
    seeds = None
    if isinstance(fields.get("seed"), list):
        seeds = take(fields, "seed", list[int])
    adapt_visual(fields)
    if edits and "image" not in fields and "control_image" not in fields:
        raise InvalidRequestError("image: an edit needs one, or a control_image")
    if (edits or "image" in fields) and not fields.keys() & {"size", "width", "height"}:
        fields["size"] = "auto"

    wanted = ImageRequest(**fields)
    service.check_limits(wanted)
    if seeds is None:
        return PictureOrder(model, [fields], kind, quality)
    if len(seeds) != wanted.n:
        raise InvalidRequestError(f"seed: a list needs one seed for each of the n={wanted.n} pictures")
    return PictureOrder(model, [fields | {"seed": seed, "n": 1} for seed in seeds], kind, quality)


async def _make(request: Request, order: PictureOrder) -> _Pictures:
    service = service_of(request)
    results = await service.wait_for(request, service.models[order.model].generate(order.items))
    return await asyncio.to_thread(_encode, results, order.format, order.quality)


def _encode(results: list[Result], kind: str, quality: int) -> _Pictures:
    pictures = [picture for result in results for picture in result.images]
    files = []
    for picture in pictures:
        if kind == "jpeg":
            picture = without_alpha(picture)
        file = io.BytesIO()
        picture.save(file, kind, quality=quality)
        files.append(file.getvalue())
    seeds = [(result.seed or 0) + index for result in results for index in range(len(result.outputs))]
    facts = {
        "size": "{}x{}".format(*pictures[0].size),
        "seed": seeds[0],
        "generator_device": results[0].generator_device,
        "warnings": list(dict.fromkeys(warning for result in results for warning in result.warnings)),
    }
    return _Pictures(files, seeds, kind, facts)


def _as_file(made: _Pictures) -> Response:
    headers = {"X-Seed": ",".join(map(str, made.seeds)), "X-Generator-Device": made.facts["generator_device"]}
    if len(made.files) == 1:
        return Response(made.files[0], media_type=f"image/{made.format}", headers=headers)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as folder:
        for index, file in enumerate(made.files):
            folder.writestr(f"image_{index}.{made.format}", file)
    return Response(archive.getvalue(), media_type="application/zip", headers=headers)
