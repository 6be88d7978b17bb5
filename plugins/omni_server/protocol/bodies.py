"""Reads a body, JSON or a form, into a dict of fields. Those that the server does not know, the core refuses."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, TypeAdapter, ValidationError

from omni_core import InvalidRequestError
from omni_server.protocol.field_limits import check_field, check_names
from omni_server.protocol.forms import MULTIPART, URLENCODED, parse_form
from omni_server.protocol.json_parser import BODY_LIMITS, decode_json, json_or_text, parse_object
from omni_server.service import service_of

T = TypeVar("T")
_JSON = "application/json"
# They say who asks, or how the provider should bill or log it.
_WITHOUT_EFFECT = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "request_id")
_BASE64_SLICE = 2**20  # characters, a multiple of 4
_WHITESPACE = b" \t\n\r\v\f"


async def read_body(
    request: Request,
    interpret: Callable[[Request, dict[str, Any]], T],
    *,
    forms: bool = False,
    inputs: str | None = None,
) -> T:
    """What `interpret` makes of the body's fields. Unless the body is tiny, that work is done off the event loop.

    Only the result outlives this call, so a request that waits holds neither its body nor any base64 text.
    `inputs` names the field that `interpret` will pass to `split_inputs`, which has limits of its own.
    """
    content_type = request.headers.get("content-type", "")
    kind = content_type.partition(";")[0].strip().lower()
    if kind != _JSON and not (forms and kind in (MULTIPART, URLENCODED)):
        allowed = f"{_JSON} or a form" if forms else _JSON
        raise InvalidRequestError(f"the content type must be {allowed}, not {kind!r:.60}")
    body = await request.state.upload.read(request.receive)

    def parse() -> T:
        if kind == _JSON:
            fields = _parse_json_body(body)
        else:
            fields = parse_form(kind, content_type, body)
            body.clear()
        fields = _flatten(fields)
        for name in fields.keys() - {inputs}:
            check_field(name, fields[name])
        return interpret(request, fields)

    return await service_of(request).parse(request, len(body), parse)


def _parse_json_body(body: bytearray) -> dict[str, Any]:
    text = decode_json("the body", body)
    body.clear()
    return parse_object("the body", text, BODY_LIMITS)


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with those of `extra_body` among them, and without those that are null or have no effect."""
    check_names(fields)
    nested = parse_object("extra_body", fields.pop("extra_body", None) or {}, BODY_LIMITS)
    check_names(nested)
    for name, value in nested.items():
        if fields.get(name) is None:
            fields[name] = value
        elif fields[name] != value:
            raise InvalidRequestError(f"{name}: it is given twice, once inside extra_body")
    return {name: value for name, value in fields.items() if value is not None and name not in _WITHOUT_EFFECT}


def take(fields: dict[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    """Remove one of the server's own fields, and check its type."""
    if name not in fields:
        return default
    try:
        return _adapter(kind).validate_python(fields.pop(name))
    except ValidationError as error:
        raise InvalidRequestError(f"{name}: {error.errors()[0]['msg']}") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def rename(fields: dict[str, Any], old: str, new: str) -> None:
    if old not in fields:
        return
    value = fields.pop(old)
    if new in fields and fields[new] != value:
        raise InvalidRequestError(f"{old}: it contradicts {new}")
    fields[new] = value


def drop_neutral(fields: dict[str, Any], neutral: Mapping[str, tuple[Any, ...]]) -> None:
    """Fields that are not supported may still spell out what happens anyway."""
    for name in fields.keys() & neutral.keys():
        value = fields.pop(name)
        if isinstance(value, str):
            value = json_or_text(name, value)
        if value not in neutral[name]:
            raise InvalidRequestError(f"{name}: it is not supported, other than as {json.dumps(neutral[name][0])}")


def adapt_noise(fields: dict[str, Any]) -> None:
    """Other servers take signed seeds and torch's names for devices."""
    seed = take(fields, "seed", int)
    if seed is not None:
        fields["seed"] = seed + 2**63 if -(2**63) <= seed < 0 else seed
    device = fields.get("generator_device")
    if isinstance(device, str):
        fields["generator_device"] = re.sub(r":\d+$", "", device)


def picture_bytes(name: str, value: Any) -> bytes:
    """An upload or a data URL. Never a path or an address, which the server would have to open."""
    if isinstance(value, str) and value.startswith("{"):
        value = parse_object(name, value)
    for key in ("image_url", "url"):
        if isinstance(value, dict):
            value = value.get(key, value)
    if isinstance(value, bytes):
        return value

    if isinstance(value, str) and value.startswith("data:"):
        comma = value.find(",")
        if comma > 0 and value.endswith(";base64", 0, comma):
            return _decode_base64(name, value, comma + 1)
    raise InvalidRequestError(f"{name}: give an upload or a base64 data URL; this server opens no file or address")


def _decode_base64(name: str, text: str, start: int) -> bytes:
    """Decode the text from `start` on. It goes a slice at a time, as the decoder holds the GIL."""
    pieces = []
    rest = b""
    try:
        for offset in range(start, len(text), _BASE64_SLICE):
            data = rest + text[offset : offset + _BASE64_SLICE].encode("ascii").translate(None, _WHITESPACE)
            whole = max(len(data) - len(data) % 4 - 4, 0)  # the last group waits, as it may be the one with padding
            if b"=" in data[:whole]:
                raise ValueError("padding before the end")
            pieces.append(base64.b64decode(data[:whole], validate=True))
            rest = data[whole:]
        pieces.append(base64.b64decode(rest, validate=True))
    except ValueError:
        raise InvalidRequestError(f"{name}: its data URL is not base64") from None
    return b"".join(pieces)


def documented(kind: type[BaseModel], omit: tuple[str, ...] = (), form: bool = False, **own: Any) -> dict[str, Any]:
    """A route's body for the OpenAPI page: the core request's fields, and the route's own."""
    schema = kind.model_json_schema()
    text = json.dumps(
        {name: field for name, field in schema["properties"].items() if name not in ("request_id", *omit)}
    )
    for name, definition in schema.get("$defs", {}).items():
        text = text.replace(f'{{"$ref": "#/$defs/{name}"}}', json.dumps(definition))
    properties = {"model": {"type": "string"}, **json.loads(text)}
    for name, value in own.items():
        properties[name] = value if isinstance(value, dict) else TypeAdapter(value).json_schema()
    body = {"schema": {"type": "object", "properties": properties, "additionalProperties": False}}
    return {"requestBody": {"required": True, "content": {MULTIPART if form else _JSON: body}}}
