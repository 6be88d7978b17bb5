"""The routes of picture models: `/v1/images/generations`, `/v1/images/edits`, and pictures as a chat's reply."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field, TypeAdapter

from omni_core import ImageRequest, RouteOptions
from omni_server.context import context_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.openapi import Body, DataUrl, UploadedFile
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.parsing.field_limits import check_field
from omni_server.protocol.parsing.forms import MULTIPART
from omni_server.protocol.replies.json_replies import json_reply
from omni_server.protocol.replies.pictures import PictureFile, PictureFiles, encode_pictures
from omni_server.protocol.requests.fields import INTEGER, Fields, drop_unsupported, rename, take_options, validate_field
from omni_server.protocol.requests.visual import adapt_visual
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()
_SEEDS = TypeAdapter(list[int])
_OBJECTS = TypeAdapter(Annotated[list[dict[str, object]], Field(fail_fast=True)])
_UNSUPPORTED_IN_CHAT = {"modalities": (["image"], ["text", "image"], ["image", "text"])}


class FileOptions(RouteOptions):
    """How each picture is encoded."""

    output_format: Literal["png", "jpeg", "jpg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of a JPEG or WebP file.")


class ReplyOptions(RouteOptions):
    """How the picture routes send the files. A chat always sends data URLs."""

    response_format: Literal["b64_json", "url", "file"] = Field(
        "b64_json", description="url gives data URLs, and file gives the picture itself, or a ZIP of several."
    )


@dataclass(frozen=True)
class ParsedPictureBody:
    """What a body asks of a picture model."""

    model: str
    requests: list[Fields]  # several if the body lists a seed for each picture
    file_options: FileOptions


_BODY_PARTS = (ImageRequest, FileOptions, ReplyOptions)
_GENERATION_BODY = Body(_BODY_PARTS, omit=["image", "mask", "strength"], other_fields={"control_image": DataUrl})
_EDIT_BODY = Body(
    _BODY_PARTS, other_fields=dict.fromkeys(["image", "mask", "control_image"], UploadedFile), media_type=MULTIPART
)


@router.model_route("/v1/images/generations", _GENERATION_BODY, queues=[ImageRequest])
async def generations(request: HttpRequest) -> Response:
    """Makes pictures from a prompt, perhaps guided by a control image."""
    return await _respond(request, is_edit=False)


@router.model_route("/v1/images/edits", _EDIT_BODY, queues=[ImageRequest])
async def edits(request: HttpRequest) -> Response:
    """Makes pictures from a prompt and one or more pictures, perhaps with a mask or a control image."""
    return await _respond(request, is_edit=True)


# Reading a body


def _read_route_body(service: Service, fields: Fields, is_edit: bool) -> tuple[ParsedPictureBody, ReplyOptions]:
    model = service.choose_model(fields.pop("model", None), ImageRequest)
    options = take_options(fields, ReplyOptions)
    return _parse_body(service, model, fields, is_edit), options


def read_picture_chat(service: Service, model: str, fields: Fields) -> ParsedPictureBody:
    """Read a chat with a picture model. The texts of its one message are the prompt, and the other parts the images."""
    messages = validate_field("messages", fields.pop("messages"), _OBJECTS)
    if [message.get("role") for message in messages] != ["user"]:
        raise field_error("messages", "a picture model reads one message, from the user")
    content = messages[0].get("content")
    if isinstance(content, str):
        content = [{"text": content}]

    texts = []
    pictures = []
    for part in validate_field("messages", content, _OBJECTS):
        text = part.get("text")
        if isinstance(text, str):
            texts.append(text)
        elif "text" not in part and "image" not in fields:
            pictures.append(part)
        else:
            raise field_error("messages", "its parts must be text or image_url, and hold all of the pictures")

    drop_unsupported(fields, _UNSUPPORTED_IN_CHAT)
    fields.setdefault("image", pictures)
    fields["prompt"] = "\n".join(texts)
    check_field("image", fields["image"])
    check_field("prompt", fields["prompt"])
    return _parse_body(service, model, fields, is_edit=False)


def _parse_body(service: Service, model: str, fields: Fields, is_edit: bool) -> ParsedPictureBody:
    rename(fields, "output_quality", "output_compression")
    file_options = take_options(fields, FileOptions)
    seeds = None
    if isinstance(fields.get("seed"), list):
        seeds = validate_field("seed", fields.pop("seed"), _SEEDS)
    adapt_visual(fields)

    if is_edit and "image" not in fields and "control_image" not in fields:
        raise field_error("image", "an edit needs one, or a control_image")
    has_size = any(name in fields for name in ("size", "width", "height"))
    if (is_edit or "image" in fields) and not has_size:
        fields["size"] = "auto"

    if seeds is None:
        return ParsedPictureBody(model, [fields], file_options)
    n = validate_field("n", fields.get("n", 1), INTEGER)
    service.limits.check_n(n)  # the engine will see only requests for one picture each
    if not seeds or len(seeds) != n:
        raise field_error("seed", f"a list needs one seed for each of the n={n} pictures")
    return ParsedPictureBody(model, [fields | {"seed": seed, "n": 1} for seed in seeds], file_options)


# Replying


async def _respond(request: HttpRequest, is_edit: bool) -> Response:
    parsed, options = await read_body(request, partial(_read_route_body, is_edit=is_edit), accepts_forms=True)
    pictures = await _generate(request, parsed)
    if options.response_format == "file":
        return await asyncio.to_thread(pictures.as_download)

    def as_item(file: PictureFile) -> dict[str, object]:
        if options.response_format == "url":
            return {"url": file.as_data_url(), **file.labels()}
        return {"b64_json": file.as_base64(), **file.labels()}

    body = {
        "created": int(time.time()),
        "model": parsed.model,
        "output_format": pictures.files[0].format,
        **pictures.summary(),
        "warnings": context_of(request).warnings,
        "data": map(as_item, pictures.files),
    }
    return await json_reply(lambda: body, pictures.num_values)


async def respond_with_picture_chat(request: HttpRequest, parsed: ParsedPictureBody) -> Response:
    """Answer a chat with one message, which has an `image_url` part for each picture."""
    pictures = await _generate(request, parsed)

    # The encoder calls this when it comes to each file, so other threads run between one picture and the next.
    def as_part(file: PictureFile) -> dict[str, object]:
        return {"type": "image_url", "image_url": {"url": file.as_data_url()}, **file.labels()}

    message = {"role": "assistant", "content": pictures.files}
    body = {
        "id": f"chatcmpl-{context_of(request).id}",
        "object": "chat.completion",
        "model": parsed.model,
        "created": int(time.time()),
        **pictures.summary(),
        "warnings": context_of(request).warnings,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
    }
    return await json_reply(lambda: body, pictures.num_values, as_part)


async def _generate(request: HttpRequest, parsed: ParsedPictureBody) -> PictureFiles:
    results = await wait_for(request, context_of(request).generate(parsed.model, parsed.requests))
    options = parsed.file_options
    file_format = options.output_format.replace("jpg", "jpeg")
    return await asyncio.to_thread(encode_pictures, results, file_format, options.output_compression)
