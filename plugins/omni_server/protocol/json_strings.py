"""A JSON decoder for documents that are mostly text. The usual one would hold the GIL for all of their strings."""

import json
import json.decoder
import json.scanner
from typing import Any

_FIRST_SLICE = 256  # characters; most strings end within it
_LARGEST_SLICE = 2**17
_LONGEST_ESCAPE = len(r"\u0000")
_scan_string = json.decoder.scanstring  # type: ignore[attr-defined]


class SlicingDecoder(json.JSONDecoder):
    """Walks the document in Python, and decodes each string a slice at a time. For numbers it is slow."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.parse_string = _scan_string_in_slices
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _scan_string_in_slices(text: str, start: int, strict: bool) -> tuple[str, int]:
    """The string that begins at `start`, and the position after its closing quote."""
    pieces = []
    size = _FIRST_SLICE
    while True:
        piece, start, has_ended = _scan_slice(text, start, size)
        pieces.append(piece)
        if has_ended:
            return "".join(pieces), start
        size = min(2 * size, _LARGEST_SLICE)


def _scan_slice(text: str, start: int, size: int) -> tuple[str, int, bool]:
    """Up to `size` characters of a string, decoded; the position after them; and whether the string ended there."""
    if start + size < len(text):
        for end in range(start + size, start + size - _LONGEST_ESCAPE, -1):
            try:
                piece, used = _scan_string(text[start:end] + '"', 0)
            except json.JSONDecodeError:
                continue  # the slice may end inside an escape
            if start + used <= end:
                return piece, start + used, True
            if "\ud800" <= piece[-1] <= "\udbff" and piece[-1] != text[end - 1]:  # the first escape of a pair
                return piece[:-1], end - _LONGEST_ESCAPE, False
            return piece, end, False
    piece, end = _scan_string(text, start)  # the document's last slice, or one with an error to report
    return piece, end, True
