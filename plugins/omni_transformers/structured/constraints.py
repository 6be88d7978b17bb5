"""Holds a reply to a grammar with llguidance, which says before each token which ones may come."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from omni_core import GenerationError, InvalidRequestError
from omni_core.sdk import report_preparation_cost
from omni_transformers.structured.grammar_trial import (
    MAX_COMPILE_SECONDS,
    compile_grammar,
    compiler_thread,
    compiles_within_limits,
    walk,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_QUICK_COMPILE_SECONDS = 0.05
_MAX_SECONDS_PER_TOKEN = 1  # of the processor's time; a token usually takes under a millisecond
_MAX_PROBLEM_LENGTH = 300  # characters; llguidance quotes the grammar
_ONE_OF_ADVICE = "Enable 'coerce_one_of' option to approximate oneOf with anyOf"  # which a request cannot do
_FORCED_TOKEN = b"\xff"  # how llguidance spells the start of a special token


class GrammarCompiler:
    """Compiles grammars for one model. The first use takes up to a second, to index the vocabulary."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < len(tokenizer))
        self._added_tokens = tokenizer.get_added_vocab()
        self._lock = threading.Lock()
        self._indexed: LLTokenizer | None = None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._tried = lru_cache(_CACHED_GRAMMARS)(self._try)
        self._compiling = lru_cache(_CACHED_GRAMMARS)(self._compile_aside)

    def special_tokens_in(self, text: str) -> dict[str, int]:
        """The ids of the parts of a text that grammars must name as tokens, since they cannot spell them out."""
        found = {spelling: token for spelling, token in self._added_tokens.items() if spelling in text}
        return {spelling: token for spelling, token in found.items() if self._vocabulary().is_special_token(token)}

    def check(self, grammar: str, begun: str, field: str) -> list[str]:
        """Raise `InvalidRequestError`, in the name of a request's field, unless a reply can follow the grammar.

        `begun` is the text that the reply continues. Returns llguidance's warnings.
        """
        problem, warnings = self._tried(grammar)
        if problem:
            raise InvalidRequestError(f"{field}: {problem}")
        if begun and compiler_thread("check").submit(self._start, grammar, begun).result().problem:
            raise InvalidRequestError(
                f"{field}: the message that is continued does not fit it, or is too long to check"
            )
        return warnings

    def start(self, grammar: str, begun: str) -> Future[GrammarMatcher]:
        """Compile a grammar that has passed `check`, on another thread, so that steps can go on meanwhile."""
        compiling = self._compiling(grammar)
        if begun or not compiling.done():
            return compiler_thread("start").submit(self._start, grammar, begun, math.inf)
        started: Future[GrammarMatcher] = Future()
        started.set_result(self._constraint(self._copy_of(compiling.result())))
        return started

    def _start(self, grammar: str, begun: str, seconds: float = MAX_COMPILE_SECONDS) -> GrammarMatcher:
        constraint = self._constraint(self._copy_of(self._compiled(grammar)))
        constraint.add_text(begun, seconds)
        return constraint

    def _constraint(self, matcher: LLMatcher) -> GrammarMatcher:
        return GrammarMatcher(matcher, self._vocabulary(), self._eos_token_ids[1:])

    def _try(self, grammar: str) -> tuple[str, list[str]]:
        """Return why the grammar is refused, or else an empty string, and llguidance's warnings."""
        if not compiles_within_limits(grammar, _QUICK_COMPILE_SECONDS):
            report_preparation_cost(is_slow=True)  # so that small requests do not wait for the longer trial
            if not compiles_within_limits(grammar, MAX_COMPILE_SECONDS):
                return f"it takes over {MAX_COMPILE_SECONDS} s, or too much memory, to compile; simplify it", []
        return compiler_thread("check").submit(self._try_with_vocabulary, grammar).result()

    def _try_with_vocabulary(self, grammar: str) -> tuple[str, list[str]]:
        matcher = self._copy_of(self._compiled(grammar))
        constraint = self._constraint(matcher)
        constraint.token_mask()
        if constraint.problem:
            problem = constraint.problem.replace(_ONE_OF_ADVICE, "A value may fit two of its choices; use anyOf")
            return f"it cannot be compiled: {problem}", []
        warnings = [f"a part of a tool's schema is not enforced: {each}" for each in matcher.get_grammar_warnings()]
        walk(matcher, self._vocabulary())
        if constraint.problem:
            return f"it is too costly to follow, as nested repeats often are: {constraint.problem}", []
        return "", warnings

    def _compile(self, grammar: str) -> LLMatcher:
        return compile_grammar(self._vocabulary(), grammar)

    def _compile_aside(self, grammar: str) -> Future[LLMatcher]:
        return compiler_thread("start").submit(self._compiled, grammar)

    def _copy_of(self, matcher: LLMatcher) -> LLMatcher:
        with self._lock:  # a matcher may be used by one thread at a time
            return matcher.deep_copy()

    def _vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._indexed is None:
                try:
                    self._indexed = from_tokenizer(self._tokenizer, eos_token=min(self._eos_token_ids, default=None))
                except ValueError as error:
                    raise InvalidRequestError(f"this model's tokenizer cannot be held to a grammar: {error}") from None
            return self._indexed


class GrammarMatcher:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, other_end_tokens: Collection[int]) -> None:
        """`other_end_tokens` end a reply as the vocabulary's own does. llguidance 1.6 takes only one."""
        self._other_end_tokens = other_end_tokens
        self._matcher = matcher
        self._vocabulary = vocabulary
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

    def token_mask(self) -> np.ndarray:
        """A bit for each token, in bytes whose lowest bit comes first."""
        started = time.thread_time()
        bits = bytearray(self._matcher.compute_bitmask())
        self._is_too_slow = time.thread_time() - started > _MAX_SECONDS_PER_TOKEN  # every other reply waits meanwhile
        if self._other_end_tokens and self.may_end:
            for token in self._other_end_tokens:
                bits[token // 8] |= 1 << token % 8
        return self._with_spelling_as_text(np.frombuffer(bits, np.uint8))

    def add_text(self, text: str, seconds: float) -> None:
        """Advance by a text. If it does not fit, or takes longer than `seconds`, there is a `problem`."""
        deadline = time.thread_time() + seconds
        for token in self._vocabulary.greedy_tokenize(text):
            self._is_too_slow = time.thread_time() > deadline
            if self._is_too_slow or not self._matcher.consume_token(token):
                return

    def add(self, token: int | None) -> None:
        """Advance by a token, or by none if the reply ends. This raises if the grammar has proved too costly."""
        if token is not None:
            self._matcher.consume_token(token)
        if self.problem:
            raise GenerationError(f"the reply cannot be held to its grammar: {self.problem}")

    def _with_spelling_as_text(self, bits: np.ndarray) -> np.ndarray:
        """llguidance allows only the first token of a text that must come next, even if that spells a special token."""
        forced = self._matcher.compute_ff_bytes()
        if not forced or forced.startswith(_FORCED_TOKEN):
            return bits
        index = int(bits.argmax())
        if not bits[index] or not self._vocabulary.is_special_token(8 * index + int(bits[index]).bit_length() - 1):
            return bits
        token = self._vocabulary.greedy_tokenize(forced.decode(errors="ignore"))[0]
        bits = np.zeros_like(bits)
        bits[token // 8] = 1 << token % 8
        return bits
