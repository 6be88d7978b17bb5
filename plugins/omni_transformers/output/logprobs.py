"""Gives each token in the logprobs of one step its text and its bytes."""

import re
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from omni_core import Logprob
from omni_transformers.output.detokenizer import REPLACEMENT_CHARACTER, Detokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # sentencepiece's token for a byte
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # the alphabet of byte-level BPE


class _Spelling(NamedTuple):
    text: str
    utf8: bytes


class StepLogprobs:
    """The logprobs of a sampled token and of its likeliest alternatives.

    Build it before the detokenizer gets the token, because a token's text depends on the tokens before it.
    """

    def __init__(self, token: int, logprob: float, alternatives: dict[int, float], detokenizer: Detokenizer) -> None:
        self._token = token
        self._tokenizer = detokenizer.tokenizer
        self._token_logprob = logprob
        self._top_logprobs = alternatives
        self._spellings = {candidate: _spell(candidate, detokenizer) for candidate in {token, *self._top_logprobs}}

    def set_text(self, text: str) -> None:
        """Replace the sampled token's text with what it turned out to add to the reply. Its bytes stay."""
        self._spellings[self._token] = _Spelling(text, self._spellings[self._token].utf8)

    def logprob(self) -> Logprob:
        """Return the sampled token's entry. Its alternatives differ in text, as clients keep them in a dict by text."""
        own = self._spellings[self._token]
        taken_texts = {own.text}
        alternatives = []
        for candidate, logprob in self._top_logprobs.items():
            spelling = own
            if candidate != self._token:
                spelling = self._distinct_spelling(candidate, taken_texts)
                taken_texts.add(spelling.text)
            alternatives.append(Logprob(candidate, spelling.text, logprob, bytes=tuple(spelling.utf8)))
        return Logprob(self._token, own.text, self._token_logprob, top=tuple(alternatives), bytes=tuple(own.utf8))

    def _distinct_spelling(self, token: int, taken_texts: set[str]) -> _Spelling:
        """Spell an alternative with a text that is neither empty nor taken."""
        spelling = self._spellings[token]
        if spelling.text and spelling.text not in taken_texts:
            return spelling
        # At the start of a reply, a tokenizer may have dropped the space that tells two tokens apart.
        with_space = " " + spelling.text
        if with_space not in taken_texts and self._tokenizer.decode([token, token]) == spelling.text + with_space:
            return _Spelling(with_space, with_space.encode())
        return _Spelling(f"token_id:{token}", spelling.utf8)


def _spell(token: int, detokenizer: Detokenizer) -> _Spelling:
    """Spell a token as it would read next in the reply. Part of a character is written as in OpenAI's API."""
    text = detokenizer.special_text(token) or detokenizer.preview(token)
    if REPLACEMENT_CHARACTER not in text:
        return _Spelling(text, text.encode())
    utf8 = _bytes_in_vocabulary(token, detokenizer.tokenizer) or text.encode()
    escaped = "".join(f"\\x{byte:02x}" for byte in utf8)
    return _Spelling(f"bytes:{escaped}", utf8)


def _bytes_in_vocabulary(token: int, tokenizer: PreTrainedTokenizerBase) -> bytes | None:
    """Return the bytes that the token's entry in the vocabulary stands for, or None if it is no entry of bytes."""
    entry = tokenizer.convert_ids_to_tokens(token)
    if isinstance(entry, bytes):
        return entry
    fallback = _FALLBACK_BYTE.fullmatch(entry)
    if fallback:
        return bytes.fromhex(fallback[1])
    if all(letter in _BYTE_OF_LETTER for letter in entry):
        return bytes(_BYTE_OF_LETTER[letter] for letter in entry)
    return None
