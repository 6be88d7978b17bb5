"""Parses a form that has been read whole. Starlette's parsers would do that on the event loop."""

import io
import re
import sys
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from python_multipart import FormParser
from python_multipart.multipart import Field, File, parse_options_header

from omni_core import InvalidRequestError
from omni_server.protocol.parsing.json_text import json_or_text

MULTIPART = "multipart/form-data"
URLENCODED = "application/x-www-form-urlencoded"
_MAX_PARTS = 256
_MAX_NAME_LENGTH = 256
_MAX_JSON_PART_LENGTH = 100_000  # characters of a part such as extra_params[eta] that is parsed as JSON
_SLICE = 2**16  # bytes
_PART_NAME = re.compile(r"(\w+)\[(\w*)\]")
_ITEM_PART_NAME = re.compile(r"(\w+)\[\]\[(\w+)\]")  # as OpenAI's client names the parts of a list of objects
_OBJECTS_OF_JSON = ("extra_params", "extra_body", "diffusers_kwargs")  # their values may be numbers or lists

Part = tuple[str, str | bytes]  # a name, and a text or an upload


def parse_form(media_type: str, content_type: str, body: bytearray) -> dict[str, object]:
    """Return the fields of a form.

    `name[]` and a repeated name make a list, `name[key]` makes an object, and `name[][key]` makes a list of objects.
    """
    parts = _multipart_parts(content_type, body) if media_type == MULTIPART else _urlencoded_parts(body)
    fields = _lists_of_objects(parts)
    for part_name, value in parts:
        if _ITEM_PART_NAME.fullmatch(part_name):
            continue
        name, key = _split_part_name(part_name)
        if value == "" and "negative_prompt" not in (name, key):  # browsers send each box that was left empty
            continue
        earlier = fields.get(name, {})
        if key and isinstance(earlier, dict):
            earlier[key] = _object_value(name, key, value)
            fields[name] = earlier
        elif key == "" or name in fields:
            fields[name] = [*as_list(fields.get(name)), value]
        else:
            fields[name] = value
    return fields


def as_list(value: object) -> list[object]:
    """Return the items of a field that may hold none, one, or a list."""
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]


def _lists_of_objects(parts: list[Part]) -> dict[str, object]:
    """Return the fields whose parts are named `name[][key]`. A key's first value is the first object's, and so on."""
    values: dict[str, dict[str, list[str | bytes]]] = {}
    for part_name, value in parts:
        match = _ITEM_PART_NAME.fullmatch(part_name)
        if match:
            values.setdefault(match[1], {}).setdefault(match[2], []).append(value)

    fields: dict[str, object] = {}
    for name, by_key in values.items():
        # OpenAI's client sorts the parts by key, so their order does not show which object has left a key out.
        if len({len(column) for column in by_key.values()}) > 1:
            raise InvalidRequestError(
                f"{name}: in a form, give each object of the list the same keys, or use JSON text"
            )
        fields[name] = [dict(zip(by_key, row, strict=True)) for row in zip(*by_key.values(), strict=True)]
    return fields


def _split_part_name(part_name: str) -> tuple[str, str | None]:
    """Split `name[key]` into the name and the key. The key is None if there are no brackets."""
    match = _PART_NAME.fullmatch(part_name)
    if match is None:
        return part_name, None
    return match[1], match[2]


def _object_value(name: str, key: str, value: str | bytes) -> object:
    if name not in _OBJECTS_OF_JSON or len(value) > _MAX_JSON_PART_LENGTH:
        return value
    return json_or_text(f"{name}: {key}", value)


def _multipart_parts(content_type: str, body: bytearray) -> list[Part]:
    parts: list[Part] = []

    def add(name: bytes, value: str | bytes) -> None:
        _check_part(len(parts), name)
        parts.append((_text(name), value))

    def on_field(field: Field) -> None:
        add(field.field_name or b"", _text(field.value or b""))

    def on_file(file: File) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        add(file.field_name or b"", file.file_object.getvalue())
        file.close()

    _, options = parse_options_header(content_type)
    in_memory = {"MAX_MEMORY_FILE_SIZE": sys.maxsize, "MAX_FIELD_SIZE": sys.maxsize}
    try:
        parser = FormParser(MULTIPART, on_field, on_file, boundary=options.get(b"boundary"), config=in_memory)
        for start in range(0, len(body), _SLICE):
            parser.write(bytes(body[start : start + _SLICE]))
        parser.finalize()
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise InvalidRequestError(f"the form is malformed: {error}") from None
    return parts


def _urlencoded_parts(body: bytearray) -> list[Part]:
    parts: list[Part] = []
    for pair in body.split(b"&", _MAX_PARTS):
        name, _, value = pair.partition(b"=")
        _check_part(len(parts), name)
        parts.append((_unquoted(name), _unquoted(value)))
    return parts


def _check_part(index: int, name: bytes | bytearray) -> None:
    if index >= _MAX_PARTS:
        raise InvalidRequestError(f"the form is over this server's limit of {_MAX_PARTS} parts")
    if len(name) > _MAX_NAME_LENGTH:
        raise InvalidRequestError(f"a name in the form is over this server's limit of {_MAX_NAME_LENGTH} characters")


def _unquoted(data: bytearray) -> str:
    """Undo the percent-encoding of a form's name or value, a slice at a time, so that other threads can run."""
    pieces = [unquote_to_bytes(piece.replace(b"+", b" ")) for piece in _whole_escapes(data)]
    return _text(b"".join(pieces))


def _whole_escapes(data: bytearray) -> Iterator[bytes]:
    """Yield slices of percent-encoded data, none of which ends inside an escape."""
    start = 0
    while start < len(data):
        end = start + _SLICE
        cut_escape = data.find(b"%", end - 2, end)
        if cut_escape >= 0:
            end = cut_escape
        yield bytes(data[start:end])
        start = end


def _text(data: bytes) -> str:
    """Decode a part as UTF-8 or, failing that, as Latin-1, which takes any bytes."""
    try:
        return data.decode()
    except UnicodeError:
        return data.decode("latin-1")
