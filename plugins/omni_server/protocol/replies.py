"""Writes JSON replies. A large one is written off the event loop, and sent a piece at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastapi.responses import Response, StreamingResponse

_PIECE = 2**18  # bytes
_FEW_VALUES = 5_000  # about 5 ms of work


def list_reply(
    head: dict[str, Any], key: str, items: Iterable[Any], values: int, convert: Callable[[Any], Any] | None = None
) -> Response:
    """The object `head`, with the items as a list under `key`.

    `values` is roughly how many numbers and short texts the items hold. `convert` turns what JSON has no form for
    into what it has. The encoder holds the GIL except while it calls that, so use it for the parts of a huge item.
    """
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=convert)
    pieces = _pieces(encoder, head, key, items)
    if values <= _FEW_VALUES:
        return Response(b"".join(pieces), media_type="application/json")
    return StreamingResponse(pieces, media_type="application/json")  # Starlette takes each piece on a thread


def _pieces(encoder: json.JSONEncoder, head: dict[str, Any], key: str, items: Iterable[Any]) -> Iterator[bytes]:
    piece = bytearray(encoder.encode(head | {key: []}).removesuffix("]}").encode())
    for index, item in enumerate(items):
        if index:
            piece += b","
        piece += encoder.encode(item).encode()
        if len(piece) >= _PIECE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece + b"]}")
