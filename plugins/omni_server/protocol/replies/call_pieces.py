"""Puts the tool calls of a streamed step in order, as pieces of their arguments."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from omni_core import Progress, ToolCall


class CallPiece(NamedTuple):
    """More of a call's arguments. Only a last piece has the whole of them in its `call`."""

    call: ToolCall
    text: str
    is_first: bool
    is_last: bool


class CallPieces:
    """Remembers how much of each call has been sent. A call that is cut short or malformed never gets a last piece."""

    def __init__(self) -> None:
        self._sent: Counter[str] = Counter()  # characters, by the call's id

    def of_step(self, step: Progress) -> Iterator[CallPiece]:
        data = step.data or {}
        finished = data.get("tool_calls", ())
        for call in finished:
            yield CallPiece(call, call.arguments[self._sent[call.id] :], call.id not in self._sent, is_last=True)
        for piece in data.get("tool_call_pieces", ()):
            if all(piece.id != call.id for call in finished):
                yield CallPiece(piece, piece.arguments, piece.id not in self._sent, is_last=False)
                self._sent[piece.id] += len(piece.arguments)


def whole_calls(calls: list[ToolCall]) -> list[CallPiece]:
    return [CallPiece(call, call.arguments, is_first=True, is_last=True) for call in calls]
