"""Lets a sequence skip the tokens whose keys and values another has left in the KV cache."""

import numpy as np

from omni_transformers.attention.packing import Span
from omni_transformers.cache.kv_cache import KvCache
from omni_transformers.chat.sequence import TokenSequence
from omni_transformers.limits import skip_unit

_TEMPLATE_TAIL = 8  # tokens at a prompt's end that a chat template may write otherwise in the next turn


class PrefixCache:
    """Finds, takes and publishes pages for one stage.

    Under `deterministic`, only whole chunks of a prompt are shared. Every prompt computes those in the same way, so
    their bits do not depend on who computed them.

    A model with recurrent layers can skip only to a saved state. One is saved near the end of each prompt and reply,
    and where a prompt leaves the pages that it shares with an earlier one.
    """

    def __init__(self, cache: KvCache, is_deterministic: bool) -> None:
        self._cache = cache
        self._page_size = cache.page_size
        self._is_deterministic = is_deterministic
        self._unit = skip_unit(cache.page_size, is_deterministic)

    def find(self, ticket: int, sequence: TokenSequence, position: int) -> set[int]:
        """Return the later positions from which the sequence could go on. Their pages are held until `skip_to`."""
        limit = self._skippable_length(sequence)
        if limit <= position:
            return set()
        keys = self._keys_up_to(sequence, limit)
        can_skip = np.logical_and.reduce([tables.find(ticket, position, keys) for tables in self._cache.tables])
        shared_length = int(np.flatnonzero(can_skip).max(initial=0)) * self._page_size
        near_end = max(sequence.prompt_length - _TEMPLATE_TAIL, 0)
        sequence.checkpoints = tuple(each - each % self._unit for each in (shared_length, near_end, limit))
        if self._cache.states:
            can_skip &= self._cache.states.find(ticket, position, keys)
        ends = (np.flatnonzero(can_skip) * self._page_size).tolist()
        return {end for end in ends if end % self._unit == 0}

    def skip_to(self, ticket: int, position: int) -> None:
        """Go on from a position: the sequence's own, or one that `find` has returned."""
        for tables in self._cache.tables:
            tables.skip_to(ticket, position)
        if self._cache.states:
            self._cache.states.skip_to(ticket, position)

    def next_key(self, sequence: TokenSequence, position: int) -> bytes | None:
        """The key of the next tokens that the sequence could skip, if another computed them first."""
        end = position - position % self._unit + self._unit
        if end > self._skippable_length(sequence):
            return None
        return self._keys_up_to(sequence, end)[-1]

    def publish(self, span: Span, sequence: TokenSequence) -> None:
        """Let others find the pages that a span has filled."""
        length = min(span.end, sequence.prompt_length) if self._is_deterministic else span.end
        length -= length % self._unit
        if length > span.start and sequence.is_paged:
            keys = self._keys_up_to(sequence, length)
            for tables in self._cache.tables:
                tables.publish(span.ticket, keys)
            if self._cache.states:
                self._cache.states.publish(span, keys, self._unit)

    def unpublish(self, ticket: int) -> None:
        """Keep others from finding the pages of a sequence whose numbers have gone wrong."""
        for tables in self._cache.tables:
            tables.unpublish(ticket)
        if self._cache.states:
            self._cache.states.unpublish(ticket)

    def _skippable_length(self, sequence: TokenSequence) -> int:
        """How many of its first tokens a sequence may skip. The last is always computed, for its logits."""
        if sequence.needs_prompt_logprobs or not sequence.is_paged:
            return 0
        length = sequence.prompt_length if self._is_deterministic else len(sequence.tokens)
        return (length - 1) // self._unit * self._unit

    def _keys_up_to(self, sequence: TokenSequence, length: int) -> list[bytes]:
        return sequence.page_keys(length // self._page_size, self._page_size)
