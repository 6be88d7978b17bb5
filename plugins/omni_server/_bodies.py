"""Reads a body, JSON or a form, into a dict of fields. Those that the server does not know, the core refuses."""

import base64
import binascii
import json
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Request
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.datastructures import UploadFile

from omni_core import InvalidRequestError
from omni_server._service import service_of

# They say who asks, or how the provider should bill or log it.
_WITHOUT_EFFECT = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "request_id")
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_PART_NAME = re.compile(r"(\w+)\[(\w*)\]")
_MOST_PARTS = 256
_DEEPEST = 32


async def read_fields(request: Request, forms: bool = False) -> dict[str, Any]:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "application/json":
        fields = parse_object("the body", await request.body())
    elif forms and kind in _FORMS:
        fields = await _read_form(request)
    else:
        raise InvalidRequestError(f"the content type must be application/json{' or a form' * forms}, not {kind!r:.60}")
    nested = parse_object("extra_body", fields.pop("extra_body", None) or {})
    if clash := [name for name in nested if fields.get(name) not in (None, nested[name])]:
        raise InvalidRequestError(f"{clash[0]}: it is given twice, once inside extra_body")
    merged = {**nested, **{name: value for name, value in fields.items() if value is not None}}
    return {name: value for name, value in merged.items() if value is not None and name not in _WITHOUT_EFFECT}


def parse_object(name: str, value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(_DEEPEST):  # pickling it for a worker recurses
        level = [item for outer in level for item in _contents(outer) if isinstance(item, dict | list)]
    if level:
        raise InvalidRequestError(f"{name} is nested more than {_DEEPEST} deep")
    return value


def _contents(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


async def _read_form(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    size = service_of(request).settings.max_body_size
    async with request.form(max_files=_MOST_PARTS, max_fields=_MOST_PARTS, max_part_size=size) as form:
        for part, content in form.multi_items():
            value = await content.read() if isinstance(content, UploadFile) else content
            name, key = match.groups() if (match := _PART_NAME.fullmatch(part)) else (part, None)
            if value == "":
                continue
            if key and isinstance(fields.setdefault(name, {}), dict):  # as the OpenAI client writes an object
                fields[name][key] = _scalar(value) if name in ("extra_params", "extra_body") else value
            elif key == "" or name in fields:
                fields[name] = [*as_list(fields.get(name)), value]
            else:
                fields[name] = value
    return fields


def _scalar(text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def take(fields: dict[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    """Remove one of the server's own fields, and check its type."""
    if name not in fields:
        return default
    try:
        return TypeAdapter(kind).validate_python(fields.pop(name))
    except ValidationError as error:
        raise InvalidRequestError(f"{name}: {error.errors()[0]['msg']}") from None


def rename(fields: dict[str, Any], old: str, new: str) -> None:
    if old in fields and fields.setdefault(new, value := fields.pop(old)) != value:
        raise InvalidRequestError(f"{old}: it contradicts {new}")


def drop_neutral(fields: dict[str, Any], neutral: Mapping[str, tuple[Any, ...]]) -> None:
    """Fields that are not supported may still spell out what happens anyway."""
    for name in fields.keys() & neutral.keys():
        value = fields.pop(name)
        if (_scalar(value) if isinstance(value, str) else value) not in neutral[name]:
            raise InvalidRequestError(f"{name}: it is not supported, other than as {json.dumps(neutral[name][0])}")


def adapt_noise(fields: dict[str, Any]) -> None:
    """Other servers take signed seeds and torch's names for devices."""
    if (seed := take(fields, "seed", int)) is not None:
        fields["seed"] = seed + 2**63 if -(2**63) <= seed < 0 else seed
    if isinstance(device := fields.get("generator_device"), str):
        fields["generator_device"] = re.sub(r":\d+$", "", device)


def picture_bytes(name: str, value: Any) -> bytes:
    """An upload or a data URL. Never a path or an address, which the server would have to open."""
    value = parse_object(name, value) if isinstance(value, str) and value.startswith("{") else value
    for key in ("image_url", "url"):
        value = value.get(key, value) if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return value
    head, comma, data = value.partition(",") if isinstance(value, str) else ("", "", "")
    if not (comma and head.startswith("data:") and head.endswith(";base64")):
        raise InvalidRequestError(f"{name}: give an upload or a base64 data URL; this server opens no file or address")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidRequestError(f"{name}: its data URL is not base64") from None


def documented(kind: type[BaseModel], omit: tuple[str, ...] = (), form: bool = False, **own: Any) -> dict[str, Any]:
    """A route's body for the OpenAPI page: the core request's fields, and the route's own."""
    schema = kind.model_json_schema()
    text = json.dumps(
        {name: field for name, field in schema["properties"].items() if name not in ("request_id", *omit)}
    )
    for name, definition in schema.get("$defs", {}).items():
        text = text.replace(f'{{"$ref": "#/$defs/{name}"}}', json.dumps(definition))
    typed = {
        name: value if isinstance(value, dict) else TypeAdapter(value).json_schema() for name, value in own.items()
    }
    body = {"schema": {"type": "object", "properties": {"model": {"type": "string"}, **json.loads(text), **typed}}}
    body["schema"]["additionalProperties"] = False  # type: ignore[assignment]
    return {"requestBody": {"required": True, "content": {_FORMS[0] if form else "application/json": body}}}
