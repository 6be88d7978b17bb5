"""Keeps a control token that is spelled out in a message, such as `<|im_end|>`, from being read as that token.

1. Before the chat template runs, `escape` puts a separator into each such spelling.
2. A rendered prompt with no separator is tokenized as usual. Any other goes to a copy of the tokenizer, which finds the
   template's own control tokens, deletes the separators, and reads the rest as ordinary text.

transformers' `sanitize_control_tokens` does part of this job. It passes over the keys of a tool's schema and spellings
that span two parts of a message, and many processors of pictures fail under it.
"""

import copy
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase

# Digits, which no filter of a template changes. They are random, so that no text has them.
SEPARATOR = str(10**19 + secrets.randbelow(9 * 10**19))
_BRACKETED = re.compile(r"[^\w\s].*[^\w\s]")
_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """The tokens that give a conversation its structure: the special ones, and the added ones that are markers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, further_spellings: Collection[str] = ()) -> None:
        """`further_spellings` are escaped too. A processor of pictures may have tokens that the tokenizer lacks."""
        self._tokenizer = tokenizer
        template_source = str(tokenizer.chat_template)
        listed = {*tokenizer.all_special_tokens, *(tokenizer.chat_control_tokens or ())}
        tokens = [
            token
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or token.content in listed or _is_marker(token.content, template_source)
        ]
        self.spellings = {token.content for token in tokens if len(token.content.strip()) > 1}
        self._normalized_spellings = [token.content for token in tokens if token.normalized]
        self._pattern = _pattern_for({*self.spellings, *further_spellings})

    def escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Copy a text, or lists and dicts of texts, with each control token escaped but for those in `kept`."""
        if isinstance(value, str):
            prefixes = tuple(kept)
            return self._pattern.sub(
                lambda match: match[0] if value.startswith(prefixes, match.start()) else match[0] + SEPARATOR, value
            )
        if isinstance(value, dict):
            return {self.escape(key, kept): self.escape(item, kept) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, kept) for item in value]
        return value

    def tokenizer_for(self, prompt: str) -> PreTrainedTokenizerBase:
        """The tokenizer that reads a rendered prompt, whose messages have been escaped."""
        if SEPARATOR in prompt or self._has_lookalike(prompt):
            return self._escaping_tokenizer
        return self._tokenizer

    def _has_lookalike(self, prompt: str) -> bool:
        """Whether normalising the prompt makes a further control token, as from capitals or full-width brackets."""
        normalizer = self._tokenizer.backend_tokenizer.normalizer if self._tokenizer.is_fast else None
        spellings = self._normalized_spellings
        if normalizer is None or not spellings:
            return False
        normalized = normalizer.normalize_str(prompt)
        return any(normalized.count(normalizer.normalize_str(each)) > prompt.count(each) for each in spellings)

    @cached_property
    def _escaping_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = copy.copy(self._tokenizer)
        if not tokenizer.is_fast:
            tokenizer._tokenize = self._split_escaped  # it gets each text between two added tokens
            return tokenizer

        state = json.loads(tokenizer.backend_tokenizer.to_str())
        deletion = {"type": "Replace", "pattern": {"String": SEPARATOR}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [deletion, state["normalizer"]]))}
        for token in state["added_tokens"]:
            if token["content"] in self.spellings:
                token["normalized"] = False  # so that it is looked for before the separators are deleted
        _make_unreachable(state["model"], self.spellings)
        tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(state))
        return tokenizer

    def _split_escaped(self, text: str) -> list[str]:
        """For a tokenizer in Python. If it finds a control token again, the separators split the text."""
        pieces = self._tokenizer._tokenize(text.replace(SEPARATOR, ""))
        if self.spellings.isdisjoint(pieces):
            return pieces
        return [piece for part in text.split(SEPARATOR) for piece in self._tokenizer._tokenize(part)]


def _is_marker(spelling: str, template_source: str) -> bool:
    """An added token may also be a word, some whitespace or an HTML tag, which are text to the model."""
    return bool(_BETWEEN_BARS.fullmatch(spelling) or (_BRACKETED.fullmatch(spelling) and spelling in template_source))


def _make_unreachable(model: dict[str, Any], spellings: Collection[str]) -> None:
    """A vocabulary may also list a control token among its pieces of text. Keep text from being split into those."""
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in spellings]
    elif model["type"] == "Unigram":
        model["vocab"] = [[piece, -1e6 if piece in spellings else score] for piece, score in model["vocab"]]


def _pattern_for(spellings: Collection[str]) -> re.Pattern[str]:
    """Match the text after which a separator goes, which is usually a spelling's first character.

    A template may join two texts, or put a key between brackets. So a text is also escaped if it ends in the start of a
    spelling, or begins with one that lacks only its brackets.
    """
    choices = []
    for first, rests in _by_first_character(spellings).items():
        choices.append(f"{re.escape(first)}(?={_any_of(rests, may_be_cut=not first.isalnum())})")
    insides = [each[1:-1] for each in spellings if _BRACKETED.fullmatch(each) and re.match(r"[^\w\s].", each[1:-1])]
    if insides:
        choices.append(rf"\A(?={_any_of(insides, may_be_cut=False)}(?:\W|\Z))")
    return re.compile("|".join(choices) or "(?!)")


def _any_of(words: Collection[str], may_be_cut: bool) -> str:
    """A pattern in the shape of a trie, as there may be a thousand words. With `may_be_cut`, the text may end early."""
    if "" in words:
        return ""
    choices = [re.escape(first) + _any_of(rests, may_be_cut) for first, rests in _by_first_character(words).items()]
    if may_be_cut:
        choices.append(r"\s*\Z")
    return f"(?:{'|'.join(choices)})"


def _by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for word in sorted(words):
        rests[word[0]].append(word[1:])
    return rests
