"""Holds a reply to a grammar with llguidance, which says before each token which ones may come."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from omni_core import GenerationError, InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_COMPILER_STACK_BYTES = 512 * 2**20  # only the part that is used takes memory
_MAX_SECONDS_PER_TOKEN = 1  # of the processor's time; a token usually takes under a millisecond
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

        limits = LLParserLimits(verbose_errors=False)
        return _compiler_thread().submit(LLMatcher, self._vocabulary(), grammar, log_level=0, limits=limits).result()

    def _vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._indexed is None:
                try:
                    self._indexed = from_tokenizer(self._tokenizer, eos_token=self._eos_token_ids or None)
                except ValueError as error:
                    raise InvalidRequestError(f"this model's tokenizer cannot be held to a grammar: {error}") from None
            return self._indexed


@cache
def _compiler_thread() -> ThreadPoolExecutor:
    """llguidance follows each `$ref` by recursion. On a usual stack, a long chain of them would end the process."""
    thread = ThreadPoolExecutor(1, "omni-grammar")
    usual_size = threading.stack_size(_COMPILER_STACK_BYTES)
    try:
        thread.submit(int).result()  # this starts it
    finally:
        threading.stack_size(usual_size)
    return thread


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._is_too_slow = False

    @property
    def problem(self) -> str:
        """Why the grammar cannot be followed any further, or an empty string."""
        if self._is_too_slow:
            return f"finding the tokens that it allows takes over {_MAX_SECONDS_PER_TOKEN} s"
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
        started = time.thread_time()
        bits = self._matcher.compute_bitmask()
        self._is_too_slow = time.thread_time() - started > _MAX_SECONDS_PER_TOKEN  # every other reply waits meanwhile
        return np.frombuffer(bits, np.uint8)

    def add(self, token: int | None) -> None:
        """Advance by a token, or by none if the reply ends. This raises if the grammar has proved too costly."""
        if token is not None:
            self._matcher.consume_token(token)
        if self.problem:
            raise GenerationError(f"the reply cannot be held to its grammar: {self.problem}")
