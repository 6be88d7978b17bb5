"""Parses JSON at a bounded cost.

`json.loads` holds the GIL from start to end, so a thread alone would not keep the event loop running. The values
are therefore counted first, a slice at a time. Numbers and long texts then go through Python functions, where
threads can switch.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from omni_core import InvalidRequestError
from omni_server.protocol.json_strings import SlicingDecoder

_MAX_DEPTH = 32  # pickling a request for a worker recurses
_SLICE = 2**17  # characters
_MUCH_TEXT = 2**22  # characters inside strings; the usual decoder takes up to 0.05 s for them
_BRACKET = re.compile(r"[\[\]{}]")
_SHARED_NUMBERS = 300_000  # more than any vocabulary has tokens


class NotJsonError(InvalidRequestError):
    """The text is malformed, as opposed to over a limit."""


@dataclass(frozen=True)
class JsonLimits:
    """How many values of each type one JSON document may hold."""

    containers: int  # lists and objects
    texts: int  # keys included
    fractions: int
    constants: int  # true, false and null


# Whole numbers are limited by the size of the body alone, as token ids come by the million.
BODY_LIMITS = JsonLimits(containers=200_000, texts=400_000, fractions=400_000, constants=400_000)
# For JSON inside one field's text. A body can have many of those.
FIELD_LIMITS = JsonLimits(containers=1_000, texts=10_000, fractions=10_000, constants=10_000)


def parse_object(name: str, value: object, limits: JsonLimits = FIELD_LIMITS) -> dict[str, object]:
    """Return a field's value as a dict. It may be a dict already, or the JSON text of one."""
    if isinstance(value, str | bytes):
        value = parse_json(name, value, limits)
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value


def json_or_text(name: str, value: str | bytes) -> object:
    """Parse a value if it is JSON, and otherwise return it as it is. A form cannot say which it means."""
    try:
        return parse_json(name, value, FIELD_LIMITS)
    except NotJsonError:
        return value


def parse_json(name: str, data: str | bytes, limits: JsonLimits) -> object:
    """Parse a JSON document that is within the limits. `name` says what the document is, in error messages."""
    text = data if isinstance(data, str) else decode_json(name, data)
    decoder = json.JSONDecoder
    if _check_counts(name, text, limits) > _MUCH_TEXT:
        decoder = SlicingDecoder
    numbers = _Numbers(name, limits.fractions)
    try:
        return json.loads(
            text, cls=decoder, parse_int=numbers.whole, parse_float=numbers.fraction, parse_constant=numbers.fraction
        )
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise NotJsonError(f"{name} is not JSON: {error}") from None
    finally:
        numbers.forget()  # a decoder is part of a cycle, and lives until the next garbage collection


def decode_json(name: str, data: bytes | bytearray) -> str:
    """Decode the bytes of a JSON document, which may be in UTF-8, UTF-16 or UTF-32."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise NotJsonError(f"{name} is not JSON: {error}") from None


class _Numbers:
    """Converts the numbers of one document."""

    def __init__(self, name: str, max_fractions: int) -> None:
        self._name = name
        self._max_fractions = max_fractions
        self._fractions = 0
        self._seen: dict[str, int] = {}

    def whole(self, digits: str) -> int:
        """Convert an integer. Equal ones share an object, so a list of token ids takes a fifth of the memory."""
        number = self._seen.get(digits)
        if number is None:
            number = int(digits)
            if len(self._seen) < _SHARED_NUMBERS:
                self._seen[digits] = number
        return number

    def fraction(self, digits: str) -> float:
        self._fractions += 1
        _check_count(self._name, self._fractions, self._max_fractions, "numbers that are not whole")
        return float(digits)

    def forget(self) -> None:
        self._seen.clear()


def _check_counts(name: str, text: str, limits: JsonLimits) -> int:
    """Refuse JSON that is over a limit. Returns about how many of its characters are inside strings."""
    containers = 0
    quotes = 0
    constants = 0
    depth = 0
    text_size = len(text)
    after_long_string = False
    for structure, new_quotes in _outside_strings(text):
        text_size -= len(structure)
        quotes += new_quotes
        _check_count(name, quotes // 2, limits.texts, "texts and keys")
        constants += structure.count("u") + structure.count("s")  # true, false and null each have one of these
        _check_count(name, constants, limits.constants, "values that are true, false or null")

        if not structure and not new_quotes:
            after_long_string = True
        elif after_long_string and structure.strip():
            after_long_string = False
            if structure.lstrip().startswith(":"):  # no decoder takes a key in slices
                raise InvalidRequestError(f"{name} has a key that is over this server's limit of {_SLICE:,} characters")

        for bracket in _BRACKET.findall(structure):
            if bracket in "[{":
                containers += 1
                depth += 1
            else:
                depth -= 1
            if depth > _MAX_DEPTH:
                raise InvalidRequestError(f"{name} is nested more than {_MAX_DEPTH} deep")
        _check_count(name, containers, limits.containers, "lists and objects")
        if depth < 0:  # the decoder will report that
            break
    return text_size


def _outside_strings(text: str) -> Iterator[tuple[str, int]]:
    """Yield, for each slice of the JSON, the text outside its strings and how many quotes open or close a string."""
    in_string = False
    start = 0
    while start < len(text):
        piece = text[start : start + _SLICE].replace("\\\\", "")
        start += _SLICE
        if piece.endswith("\\"):  # it escapes the first character of the next slice
            start += 1
        parts = piece.replace('\\"', "").split('"')
        first_outside = 1 if in_string else 0
        quotes = len(parts) - 1
        yield "".join(parts[first_outside::2]), quotes
        if quotes % 2:
            in_string = not in_string


def _check_count(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name} is over this server's limit of {limit:,} {what}")
