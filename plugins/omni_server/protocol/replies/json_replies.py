"""Writes JSON replies. A large one is written off the event loop, and sent a piece at a time."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from fastapi.responses import PlainTextResponse, Response, StreamingResponse

FEW_VALUES = 5_000  # numbers and short texts; writing them takes about 5 ms
BYTES_PER_VALUE = 100  # of a long text or a file, which take about as long to write as one number
_PIECE_SIZE = 2**18  # bytes

MakeBody = Callable[[], Mapping[str, object] | str]  # a text is sent as it is, and not as JSON
Convert = Callable[[Any], object]


def _as_plain_value(value: object) -> object:
    """Convert a NumPy value or an iterator to what JSON can hold."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Iterator):
        return list(value)
    raise TypeError(f"a JSON reply cannot hold a value of type {type(value).__name__}")


def digest_field(digest: str | None) -> dict[str, object]:
    """The field for an output's digest. Only a bit-exact model's outputs have one."""
    return {"digest": digest} if digest else {}


def warnings_field(warnings: list[str]) -> dict[str, object]:
    """The field for a reply's warnings, if it has any."""
    return {"warnings": warnings} if warnings else {}


async def json_reply(make_body: MakeBody, num_values: int, convert: Convert = _as_plain_value) -> Response:
    """Return the response for the object that `make_body` gives. A value that is an iterator is sent as a list.

    `num_values` is roughly how many numbers and short texts the object holds. `convert` turns what JSON has no form for
    into what it has. The encoder holds the GIL except while it calls that, so use it for the parts of a huge item.
    """
    if num_values <= FEW_VALUES:
        return _begin_reply(make_body, convert)
    return await asyncio.to_thread(_begin_reply, make_body, convert)


def _begin_reply(make_body: MakeBody, convert: Convert) -> Response:
    """Write the first piece before the response begins, so that a failure in it still gets an error's status."""
    body = make_body()
    if isinstance(body, str):
        return PlainTextResponse(body)
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=convert)
    pieces = _in_pieces(_fragments(encoder, body))
    first = next(pieces)
    if len(first) < _PIECE_SIZE:  # only the last piece is short
        return Response(first, media_type="application/json")
    # Starlette takes each further piece on a thread.
    return StreamingResponse(chain([first], pieces), media_type="application/json")


def _fragments(encoder: json.JSONEncoder, body: Mapping[str, object]) -> Iterator[str]:
    """Yield the JSON of an object bit by bit. Its iterators come last, and are encoded one item at a time."""
    iterators = {name: value for name, value in body.items() if isinstance(value, Iterator)}
    others = {name: value for name, value in body.items() if name not in iterators}
    yield encoder.encode(others).removesuffix("}")

    comma = "," if others else ""
    for name, items in iterators.items():
        yield f"{comma}{encoder.encode(name)}:["
        for index, item in enumerate(items):
            if index > 0:
                yield ","
            yield encoder.encode(item)
        yield "]"
        comma = ","
    yield "}"


def _in_pieces(fragments: Iterator[str]) -> Iterator[bytes]:
    """Join the fragments into pieces of at least `_PIECE_SIZE` bytes, and a last one that is shorter."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode(errors="backslashreplace")  # JSON's escape, if a reply repeats half a character
        if len(piece) >= _PIECE_SIZE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
