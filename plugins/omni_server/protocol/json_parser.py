"""Parses JSON at a bounded cost.

`json.loads` holds the GIL from start to end, so a thread alone would not keep the event loop running. The values
are therefore counted first, a slice at a time. Numbers and long texts then go through Python functions, where
threads can switch.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_core import InvalidRequestError
from omni_server.protocol.json_strings import SlicingDecoder

_DEEPEST = 32  # pickling a request for a worker recurses
_SLICE = 2**17  # characters
_MUCH_TEXT = 2**22  # characters inside strings; the usual decoder takes up to 0.05 s for them
_BRACKET = re.compile(r"[\[\]{}]")
_SHARED_NUMBERS = 300_000  # more than any vocabulary has tokens


class NotJsonError(InvalidRequestError):
    """The text is malformed, as opposed to over a limit."""


@dataclass(frozen=True)
class JsonLimits:
    containers: int  # lists and objects
    texts: int  # keys included
    fractions: int
    constants: int  # true, false and null


# Whole numbers are limited by the size of the body alone, as token ids come by the million.
BODY_LIMITS = JsonLimits(containers=200_000, texts=400_000, fractions=400_000, constants=400_000)
# For JSON inside one field's text. A body can have many of those.
FIELD_LIMITS = JsonLimits(containers=1_000, texts=10_000, fractions=10_000, constants=10_000)


def parse_object(name: str, value: Any, limits: JsonLimits = FIELD_LIMITS) -> dict[str, Any]:
    """The value as a dict. It may be one already, or be the JSON for one."""
    if isinstance(value, str | bytes):
        value = parse_json(name, value, limits)
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value


def json_or_text(name: str, value: str | bytes) -> Any:
    """A form has no types, so a value that reads as JSON is taken for that, and any other for text."""
    try:
        return parse_json(name, value, FIELD_LIMITS)
    except NotJsonError:
        return value


def parse_json(name: str, data: str | bytes, limits: JsonLimits) -> Any:
    text = data if isinstance(data, str) else decode_json(name, data)
    text_size = _check_counts(name, text, limits)
    decoder = SlicingDecoder if text_size > _MUCH_TEXT else json.JSONDecoder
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
    """The text of JSON that is in UTF-8, UTF-16 or UTF-32."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise NotJsonError(f"{name} is not JSON: {error}") from None


class _Numbers:
    """Converts the numbers of one document."""

    def __init__(self, name: str, most_fractions: int) -> None:
        self._name = name
        self._most_fractions = most_fractions
        self._fractions = 0
        self._seen: dict[str, int] = {}

    def whole(self, digits: str) -> int:
        """Equal token ids share one object, so that a list of them takes a fifth of the memory."""
        number = self._seen.get(digits)
        if number is None:
            number = int(digits)
            if len(self._seen) < _SHARED_NUMBERS:
                self._seen[digits] = number
        return number

    def fraction(self, digits: str) -> float:
        self._fractions += 1
        _check_count(self._name, self._fractions, self._most_fractions, "numbers that are not whole")
        return float(digits)

    def forget(self) -> None:
        self._seen.clear()


def _check_counts(name: str, text: str, limits: JsonLimits) -> int:
    """Refuse JSON that is over a limit. Returns about how many of its characters are inside strings."""
    containers = quotes = constants = depth = 0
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
            if depth > _DEEPEST:
                raise InvalidRequestError(f"{name} is nested more than {_DEEPEST} deep")
        _check_count(name, containers, limits.containers, "lists and objects")
        if depth < 0:  # the decoder will report that
            break
    return text_size


def _outside_strings(text: str) -> Iterator[tuple[str, int]]:
    """For each slice of the JSON, what lies outside its strings, and how many quotes open or close one."""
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
