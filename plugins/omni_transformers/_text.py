"""Turns tokens into text as they come. The plain reply is the joined pieces, so the two cannot differ."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\ufffd"


class TextStream:
    def __init__(self, tokenizer: Any, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self.text, self.stopped = "", False
        self._held = ""  # may be the start of a stop string
        # Some tokenizers drop the space before a first word, so a token is decoded after those before it.
        tails = (list(context[-length:]) for length in range(1, 9))
        self._window = next((tail for tail in tails if self._decode(tail) and _BROKEN not in self._decode(tail)), [])
        self._known = len(self._window)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain. Half a character at the very end is dropped."""
        self._window += [] if token is None else [token]
        known, whole = self._decode(self._window[: self._known]), self._decode(self._window)
        new = whole[len(known) :]
        if last:
            new = new.rstrip(_BROKEN) if whole.startswith(known) else ""
        elif new.endswith(_BROKEN) or not new:
            return ""
        del self._window[: self._known]
        self._known = len(self._window)
        return self._release(self._held + new, last)

    def _release(self, text: str, last: bool) -> str:
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        self.stopped = bool(matches)
        if matches:
            end = min(matches)[1]
        else:
            starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
            end = len(text) if last else next(starts, len(text))
        piece, self._held = text[:end], text[end:]
        self.text += piece
        return piece
