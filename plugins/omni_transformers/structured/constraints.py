"""Holds a reply to a grammar with llguidance, which says before each token which ones may come."""

from __future__ import annotations

import threading
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from omni_core import GenerationError, InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_MAX_PROBLEM_LENGTH = 300  # characters; llguidance quotes the grammar


class Grammars:
    """Compiles grammars for one model. The first use takes up to a second, to index the vocabulary."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < len(tokenizer))
        self._lock = threading.Lock()
        self._indexed: LLTokenizer | None = None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def special_token(self, text: str) -> int | None:
        """The id of a marker that grammars must name as a token, or None if they can spell it out."""
        token = self._tokenizer.get_added_vocab().get(text)
        return token if token is not None and self._vocabulary().is_special_token(token) else None

    def check(self, grammar: str, field: str) -> None:
        """Raise `InvalidRequestError`, in the name of a request's field, unless a reply can begin under the grammar."""
        constraint = self.start(grammar)
        constraint.allowed_tokens()
        if constraint.problem:
            raise InvalidRequestError(f"{field}: it cannot be compiled: {constraint.problem}")

    def start(self, grammar: str) -> Constraint:
        matcher = self._compiled(grammar)
        with self._lock:  # a matcher may be used by one thread at a time
            return Constraint(matcher.deep_copy())

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._vocabulary(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def _vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._indexed is None:
                try:
                    self._indexed = from_tokenizer(self._tokenizer, eos_token=self._eos_token_ids or None)
                except ValueError as error:
                    raise InvalidRequestError(f"this model's tokenizer cannot be held to a grammar: {error}") from None
            return self._indexed


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def problem(self) -> str:
        return " ".join(self._matcher.get_error().split("\n")[0].split())[:_MAX_PROBLEM_LENGTH]

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def allowed_tokens(self) -> np.ndarray:
        """A bit for each token, in bytes whose lowest bit comes first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def add(self, token: int | None) -> None:
        """Advance by a token, or by none if the reply ends. This raises if the grammar has proved too costly."""
        if token is not None:
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            raise GenerationError(f"the reply cannot be held to its grammar: {self.problem}")
