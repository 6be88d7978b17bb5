"""Turns a reply's tokens into text as they come. The whole text is the joined pieces, so the two cannot differ.

`tokenizers.decoders.DecodeStream` does only part of this job. It needs a Rust tokenizer, and some models have one that
is written in Python or uses sentencepiece. It cannot show what another token would have added, which logprobs need.
Nor can it give up the whole characters that it holds back when a reply ends in half a character.
"""

from collections.abc import Callable, Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase, TokenizersBackend

REPLACEMENT_CHARACTER = "\ufffd"  # what a tokenizer decodes part of a character as
_MAX_CONTEXT_TOKENS = 8
_MAY_LOSE_THEIR_SPACE = (" ", " '", " 'v", " 'r", " n", " n'")  # in transformers' clean-up, depending on what follows


class TokenDecoder:
    """Decodes tokens for all the replies of a runner, and remembers the text of each single token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.decode: Callable[[list[int]], str]  # it leaves out special tokens
        kind = type(tokenizer)
        if kind.decode is TokenizersBackend.decode and kind._decode is TokenizersBackend._decode:
            self.decode = tokenizer.backend_tokenizer.decode  # the Python around it would take five times as long
        else:
            self.decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._texts: dict[int, str] = {}

    def text_of(self, token: int) -> str:
        """Decode a token by itself."""
        text = self._texts.get(token)
        if text is None:
            text = self._texts[token] = self.decode([token])
        return text

    def special_text(self, token: int) -> str:
        """Return how a special token is spelled, or an empty string for any other token."""
        if self._texts.get(token) or self.text_of(token):
            return ""
        return self.tokenizer.decode([token], skip_special_tokens=False, clean_up_tokenization_spaces=False)


class Detokenizer:
    """The text of one reply, without its special tokens."""

    def __init__(self, decoder: TokenDecoder, context: Sequence[int] = (), may_clean_up: bool = False) -> None:
        """`context` is the prompt, if the reply continues its text.

        With `may_clean_up`, a tokenizer that removes the spaces before punctuation, as T5's does, does so here too.
        """
        self.tokenizer = decoder.tokenizer
        self.special_text = decoder.special_text
        self._text_of = decoder.text_of
        self._decode = decoder.decode
        self._unfinished_ends: tuple[str, ...] = (REPLACEMENT_CHARACTER,)
        if may_clean_up and self.tokenizer.clean_up_tokenization_spaces:
            self._decode = partial(self.tokenizer.decode, skip_special_tokens=True)
            self._unfinished_ends += _MAY_LOSE_THEIR_SPACE
        self.last_decoded = ""  # the characters that the last token completed
        # Some tokenizers drop the space before a first word. So new tokens are decoded after a prefix of earlier
        # ones, whose text is then cut off.
        self._prefix_tokens = self._decodable_end(context)
        self._prefix_text = self._decode(self._prefix_tokens)
        self._pending_tokens: list[int] = []  # those that have not made a whole character yet

    def add(self, token: int | None, is_last: bool) -> str:
        """Add a token, if any, and return the characters that it completes. Half of one at the very end is dropped."""
        if token is not None and not self.special_text(token):
            self._pending_tokens.append(token)
        self.last_decoded = self._decode_pending(is_last)
        return self.last_decoded

    def preview(self, token: int) -> str:
        """Return the text that a token would add after the last whole character, without adding it."""
        return self._decode([*self._prefix_tokens, token])[len(self._prefix_text) :]

    def _decodable_end(self, context: Sequence[int]) -> list[int]:
        """Return the fewest last tokens of the context that decode to whole characters."""
        for length in range(1, min(len(context), _MAX_CONTEXT_TOKENS) + 1):
            tokens = list(context[-length:])
            text = self._decode(tokens)
            if text and REPLACEMENT_CHARACTER not in text:
                return tokens
        return []

    def _decode_pending(self, is_last: bool) -> str:
        """Return the text of the pending tokens if it ends in a whole character, and make them the new prefix."""
        whole_text = self._decode(self._prefix_tokens + self._pending_tokens)
        new_text = whole_text[len(self._prefix_text) :]
        if is_last:
            if not whole_text.startswith(self._prefix_text):  # half a character can spoil the bytes before it too
                return ""
            return new_text.rstrip(REPLACEMENT_CHARACTER)
        if not new_text or new_text.endswith(self._unfinished_ends):
            return ""
        tokens = self._prefix_tokens = self._pending_tokens
        self._prefix_text = self._text_of(tokens[0]) if len(tokens) == 1 else self._decode(tokens)
        self._pending_tokens = []
        return new_text
