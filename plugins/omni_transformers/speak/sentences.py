"""Divides a long text into the pieces that are spoken one after another."""

import re

_WHOLE_LENGTH = 120  # a text up to this long is spoken in one piece
_SHORTEST = 16  # a shorter part, such as "Dr." or a list's number, goes with the next
_LONGEST = 400
# After the mark that ends a sentence, with any closing quotes. Chinese and Japanese put no space there.
_SENTENCE_END = re.compile(r"""[.!?…।؟]+["'”’»)\]]*\s+|[。！？]+[」』”）]*\s*|\n\s*\n\s*""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"(\b(Mr|Mrs|Ms|Dr|Prof|St|vs|No|Fig|e\.g|i\.e)|\b[A-Z])\.\s+$")
_PAUSES = (re.compile(r".*[,;:，、；]\s*", re.DOTALL), re.compile(r".*\s", re.DOTALL))  # noqa: RUF001


def split_sentences(text: str) -> list[str]:
    if len(text) <= _WHOLE_LENGTH:
        return [text]
    pieces = []
    start = 0
    for end in _SENTENCE_END.finditer(text):
        is_abbreviation = _ABBREVIATION.search(text, max(end.start() - 8, 0), end.end())
        if len(text[start : end.end()].encode()) >= _SHORTEST and not is_abbreviation:
            pieces += _within_limit(text[start : end.end()])
            start = end.end()
    pieces += _within_limit(text[start:])
    return [piece.strip() for piece in pieces if piece.strip()]


def _within_limit(sentence: str) -> list[str]:
    """Cut a very long sentence at its commas or, with none, at its spaces."""
    parts = []
    start = 0
    while len(sentence) - start > _LONGEST:
        pauses = (pattern.match(sentence, start, start + _LONGEST) for pattern in _PAUSES)
        end = next((pause.end() for pause in pauses if pause), start + _LONGEST)
        parts.append(sentence[start:end])
        start = end
    return [*parts, sentence[start:]]
