"""Turns tokens into text as they come. The plain reply is the joined pieces, so the two cannot differ."""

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
        self._held = ""  # with special tokens
        self._is_shown: list[bool] = []  # for each held character

    def add(self, text: str, is_shown: bool) -> None:
        self._held += text
        self._is_shown += [is_shown] * len(text)

    def release(self, last: bool) -> str:
        """The shown text that no stop string can take back."""
        shown = [index for index, is_shown in enumerate(self._is_shown) if is_shown]
        views: list[Sequence[int]] = [shown]
        if len(shown) < len(self._held):
            views.append(range(len(self._held)))
        matches = [match for view in views for match in self._matches(view)]
        self.found = bool(matches)
        if matches:
            _, end = min(matches)  # the first to be completed
        elif last:
            end = len(self._held)
        else:
            end = min(self._possible_start(view) for view in views)
        piece = self._text_of([index for index in shown if index < end])
        self._held, self._is_shown = self._held[end:], self._is_shown[end:]
        return piece

    def _text_of(self, view: Sequence[int]) -> str:
        return "".join(self._held[index] for index in view)

    def _matches(self, view: Sequence[int]) -> list[tuple[int, int]]:
        """The last and the first index of each stop string that these characters contain."""
        text = self._text_of(view)
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((view[start + len(stop) - 1], view[start]))
        return matches

    def _possible_start(self, view: Sequence[int]) -> int:
        """The index from which these characters begin a stop string."""
        text = self._text_of(view)
        for start, index in enumerate(view):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return index
        return len(self._held)
