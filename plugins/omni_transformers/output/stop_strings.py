"""Finds stop strings in a reply while it is streamed."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class _View(NamedTuple):
    """One reading of the text that is held back."""

    text: str
    offsets: Sequence[int]  # of each of its characters


class _Match(NamedTuple):
    """The offsets of a stop string's last and first characters. The match that is completed first sorts first."""

    last: int
    first: int


class StopStringFilter:
    """Holds text back while it may be the start of a stop string.

    A stop string counts in two readings of the reply: the visible text, and the full text, in which special tokens are
    spelled out too. An offset is always an index into the full text of the whole reply.
    """

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self.found = False
        # The text that is held back, in both readings.
        self._full_text = ""
        self._start_offset = 0
        self._visible_text = ""
        self._visible_offsets: list[int] = []

    def add_text(self, text: str) -> None:
        """Add characters that belong to both readings."""
        self._visible_text += text
        self._visible_offsets += range(self._end_offset, self._end_offset + len(text))
        self._full_text += text

    def add_special_token(self, spelling: str) -> None:
        """Add a special token, which can be part of a stop string but is never released."""
        self._full_text += spelling

    def release(self, is_last: bool) -> str:
        """Return the visible text that no stop string can take back any more, and stop holding it."""
        end = self._safe_end(is_last)
        num_visible = bisect_left(self._visible_offsets, end)
        released = self._visible_text[:num_visible]
        self._visible_text = self._visible_text[num_visible:]
        del self._visible_offsets[:num_visible]
        self._full_text = self._full_text[end - self._start_offset :]
        self._start_offset = end
        return released

    @property
    def _end_offset(self) -> int:
        return self._start_offset + len(self._full_text)

    def _safe_end(self, is_last: bool) -> int:
        """Look for the stop strings, and return the offset up to which the text can be released."""
        views = [_View(self._visible_text, self._visible_offsets)]
        if len(self._visible_text) < len(self._full_text):
            views.append(_View(self._full_text, range(self._start_offset, self._end_offset)))

        matches = []
        for view in views:
            matches += self._matches_in(view)
        self.found = bool(matches)
        if matches:
            return min(matches).first
        if is_last:
            return self._end_offset
        return min(self._start_of_partial_match(view) for view in views)

    def _matches_in(self, view: _View) -> list[_Match]:
        """Return the first match of each stop string that is in the text."""
        matches = []
        for stop_string in self._stop_strings:
            index = view.text.find(stop_string)
            if index >= 0:
                matches.append(_Match(last=view.offsets[index + len(stop_string) - 1], first=view.offsets[index]))
        return matches

    def _start_of_partial_match(self, view: _View) -> int:
        """Return the first offset from which the rest of the text begins a stop string, or else the text's end."""
        for index, offset in enumerate(view.offsets):
            rest = view.text[index:]
            if any(stop_string.startswith(rest) for stop_string in self._stop_strings):
                return offset
        return self._end_offset
