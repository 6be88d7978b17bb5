"""Gives each token of a step's logprobs its text and its bytes."""

import re
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from omni_transformers.chat.detokenizer import BROKEN, TextStream

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # sentencepiece's token for a byte
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's alphabet


class Spelling(NamedTuple):
    text: str
    utf8: bytes


def spell(token: int, stream: TextStream, tokenizer: Any) -> Spelling:
    """How the token would read as the stream's next. Part of a character is written as in OpenAI's API."""
    text = stream.special_text(token) or stream.preview(token)
    if BROKEN not in text:
        return Spelling(text, text.encode())
    utf8 = _own_bytes(token, tokenizer) or text.encode()
    return Spelling("bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8), utf8)


def distinct_spelling(token: int, spelling: Spelling, taken: set[str], tokenizer: Any) -> Spelling:
    """A spelling for an alternative whose text is not `taken`, as clients keep alternatives in a dict by text."""
    if spelling.text and spelling.text not in taken:
        return spelling
    # At the start of a reply, a tokenizer may have dropped the space that tells two tokens apart.
    spaced = " " + spelling.text
    if spaced not in taken and tokenizer.decode([token, token]) == spelling.text + spaced:
        return Spelling(spaced, spaced.encode())
    return Spelling(f"token_id:{token}", spelling.utf8)


def _own_bytes(token: int, tokenizer: Any) -> bytes | None:
    """From the token's entry in the vocabulary, if that is of a kind that stands for bytes."""
    entry = tokenizer.convert_ids_to_tokens(token)
    if isinstance(entry, bytes):
        return entry
    fallback = _FALLBACK_BYTE.fullmatch(entry)
    if fallback:
        return bytes.fromhex(fallback[1])
    if all(letter in _BYTE_OF_LETTER for letter in entry):
        return bytes(_BYTE_OF_LETTER[letter] for letter in entry)
    return None
