"""Opens the files that `omni verify` is given, and says plainly what one is if it cannot be verified."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from omni_core import InvalidRequestError, SetupError
from omni_core.sdk import describe

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SPACE = re.compile(r"\s*")


def read_file(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None


def is_png(file: Path) -> bool:
    """It goes by the contents. A pipe can be read only once, so it counts as JSON."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(_PNG_SIGNATURE)) == _PNG_SIGNATURE


def has_plain_colours(picture: Image.Image) -> bool:
    """A palette, or a colour that is marked transparent, changes what the same numbers show."""
    return picture.mode != "P" and "transparency" not in picture.info


def read_json_objects(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each JSON object of a file, with a label that names its first line. An object may take several lines."""
    text = _read_text(file)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    objects: list[tuple[str, dict[str, Any]]] = []
    line_number, previous_start, end = 1, 0, 0
    while True:
        start = _SPACE.match(text, end).end()  # type: ignore[union-attr]  # it always matches
        if start == len(text):
            return objects
        line_number += text.count("\n", previous_start, start)
        previous_start = start
        label = f"{file}, line {line_number}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{label} cannot be verified: it is not JSON ({describe(error)})") from None
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{label} cannot be verified: it holds JSON that is not an object")
        objects.append((label, value))


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python keeps the last of two values, and a reader may trust the first."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("an object has the same key twice")
    return value


def _read_text(file: Path) -> str:
    data = read_file(file)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InvalidRequestError(f"{file} cannot be verified: {_what_it_is(file)}") from None
    if text.lstrip().startswith(("data:", "event:")):
        raise InvalidRequestError(f"{file} cannot be verified: it is a streamed reply; save one that is not streamed")
    return text


def _what_it_is(file: Path) -> str:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file) as picture:
        return f"it is a {picture.format} picture, and only a PNG keeps its exact pixels and its request"
    return "it is neither a PNG nor JSON, and only those hold a digest"
