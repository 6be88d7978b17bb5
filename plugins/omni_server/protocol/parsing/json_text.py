"""Parses JSON with `json.loads`, within limits that bound its memory and the time for which it holds the GIL.

A thread alone would not keep the event loop running, since the parser lets go of the GIL only in its callbacks. So
lists, objects, texts and constants are counted first, and numbers go through callbacks. `pydantic_core.from_json` has
no callbacks, and refuses a whole body for half an emoji in a field that nothing reads.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from omni_core import InvalidRequestError

_MAX_DEPTH = 32  # pickling a request for a worker recurses
_SLICE = 2**17  # characters
_BRACKET = re.compile(r"[\[\]{}]")
_SHARED_NUMBERS = 300_000  # more than any vocabulary has tokens


class NotJsonError(InvalidRequestError):
    """The text is malformed, as opposed to over a limit."""


@dataclass(frozen=True)
class JsonLimits:
    """How many values one JSON document may hold. Whole numbers are not counted, as token ids come by the million."""

    containers: int  # lists and objects
    scalars: int  # of each other type: texts and keys, fractions, and constants


BODY_LIMITS = JsonLimits(containers=200_000, scalars=400_000)
FIELD_LIMITS = JsonLimits(containers=1_000, scalars=10_000)  # for JSON inside a field's text; a body can have many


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
    _check_counts(name, text, limits)
    integers: dict[str, int] = {}
    num_fractions = 0

    def parse_int(digits: str) -> int:
        """Equal integers share an object, so a list of token ids takes a fifth of the memory."""
        number = integers.get(digits)
        if number is None:
            number = int(digits)
            if len(integers) < _SHARED_NUMBERS:
                integers[digits] = number
        return number

    def parse_float(digits: str) -> float:
        nonlocal num_fractions
        num_fractions += 1
        _check_count(name, num_fractions, limits.scalars, "numbers that are not whole")
        return float(digits)

    try:
        return json.loads(text, parse_int=parse_int, parse_float=parse_float, parse_constant=parse_float)
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise NotJsonError(f"{name} is not JSON: {error}") from None


def decode_json(name: str, data: bytes | bytearray) -> str:
    """Decode the bytes of a JSON document, which may be in UTF-8, UTF-16 or UTF-32."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise NotJsonError(f"{name} is not JSON: {error}") from None


def _check_counts(name: str, text: str, limits: JsonLimits) -> None:
    """Refuse JSON that is nested too deep, or has too many containers, texts or constants."""
    containers = quotes = constants = depth = 0
    for structure, new_quotes in _outside_strings(text):
        quotes += new_quotes
        _check_count(name, quotes // 2, limits.scalars, "texts and keys")
        constants += structure.count("u") + structure.count("s")  # true, false and null each have one of these
        _check_count(name, constants, limits.scalars, "values that are true, false or null")
        for bracket in _BRACKET.findall(structure):
            if bracket in "[{":
                containers += 1
                depth += 1
            else:
                depth -= 1
            if depth > _MAX_DEPTH:
                raise InvalidRequestError(f"{name} is nested more than {_MAX_DEPTH} deep")
        _check_count(name, containers, limits.containers, "lists and objects")
        if depth < 0:  # the parser will stop there
            return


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
