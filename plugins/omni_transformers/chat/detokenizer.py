"""Turns tokens into text as they come. The plain reply is the joined pieces, so the two cannot differ."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

BROKEN = "\ufffd"  # what a tokenizer decodes part of a character as


class TextStream:
    """The text of one reply, without its special tokens, and up to its first stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = _StopFinder(stops)
        self.text = ""
        self.decoded = ""  # the characters that the last token completed, whether or not they are held back
        # Some tokenizers drop the space before a first word, so a token is decoded after those before it.
        self._known = self._readable_end(context)
        self._known_text = self._decode(self._known)
        self._pending: list[int] = []  # tokens that have not made a whole character yet

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain. Half a character at the very end is dropped."""
        special = ""
        if token is not None:
            special = self.special_text(token)
            if not special:
                self._pending.append(token)
        self.decoded = self._decode_pending(last)
        self._stops.add(self.decoded, is_shown=True)
        self._stops.add(special, is_shown=False)
        piece = self._stops.release(last)
        self.text += piece
        return piece

    def special_text(self, token: int) -> str:
        """How a special token is spelled. Empty for any other token."""
        if self._decode([token]):
            return ""
        return self._tokenizer.decode([token], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def preview(self, token: int) -> str:
        """What a token would add after the last whole character."""
        return self._decode([*self._known, token])[len(self._known_text) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _readable_end(self, context: Sequence[int]) -> list[int]:
        """The fewest last tokens of the prompt that decode to whole characters."""
        for length in range(1, 9):
            tokens = list(context[-length:])
            text = self._decode(tokens)
            if text and BROKEN not in text:
                return tokens
        return []

    def _decode_pending(self, last: bool) -> str:
        whole = self._decode(self._known + self._pending)
        new = whole[len(self._known_text) :]
        if last:
            return new.rstrip(BROKEN) if whole.startswith(self._known_text) else ""
        if not new or new.endswith(BROKEN):
            return ""
        self._known, self._pending = self._pending, []
        self._known_text = self._decode(self._known)
        return new


class _StopFinder:
    """Holds text back while it may be the start of a stop string.

    A stop string counts both in the text that is shown, and in the text with its special tokens spelled out.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.found = False
        # A place is an index into the whole reply, with its special tokens spelled out.
        self._spelled = ""  # the held text, with special tokens
        self._first_place = 0  # of that text
        self._shown = ""  # the held text without them
        self._shown_places: list[int] = []  # of each of its characters

    def add(self, text: str, is_shown: bool) -> None:
        if is_shown:
            self._shown += text
            self._shown_places += range(self._next_place, self._next_place + len(text))
        self._spelled += text

    def release(self, last: bool) -> str:
        """The shown text that no stop string can take back."""
        views: list[tuple[str, Sequence[int]]] = [(self._shown, self._shown_places)]
        if len(self._shown) < len(self._spelled):
            views.append((self._spelled, range(self._first_place, self._next_place)))
        matches = [match for text, places in views for match in self._matches(text, places)]
        self.found = bool(matches)
        if matches:
            _, end = min(matches)  # the first to be completed
        elif last:
            end = self._next_place
        else:
            end = min(self._possible_start(text, places) for text, places in views)
        count = bisect_left(self._shown_places, end)
        piece, self._shown = self._shown[:count], self._shown[count:]
        del self._shown_places[:count]
        self._spelled = self._spelled[end - self._first_place :]
        self._first_place = end
        return piece

    @property
    def _next_place(self) -> int:
        return self._first_place + len(self._spelled)

    def _matches(self, text: str, places: Sequence[int]) -> list[tuple[int, int]]:
        """The last and the first place of each stop string in the text."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((places[start + len(stop) - 1], places[start]))
        return matches

    def _possible_start(self, text: str, places: Sequence[int]) -> int:
        """The place from which the text is the beginning of a stop string."""
        for start, place in enumerate(places):
            rest = text[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return place
        return self._next_place
