"""Tokenizing megabytes takes many seconds, for which every other request of that model would wait."""

from collections.abc import Callable, Sized

_MARGIN = 256  # tokens. A cut changes only those of the word that it falls in.


def enough_of(text: str, limit: int, tokenize: Callable[[str], Sized]) -> str:
    """The text, or a start of it that has well over `limit` tokens already."""
    length = 16 * (limit + _MARGIN)
    while length < len(text) and len(tokenize(text[:length])) <= limit + _MARGIN:
        length *= 4
    return text[:length]
