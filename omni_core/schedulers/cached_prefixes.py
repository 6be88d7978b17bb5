"""Estimates how much of a waiting job's input one replica has in its KV cache, so that a step is not charged for it.

Only the runner knows for sure. A wrong estimate does no harm: a job reads no more than the span that it was given.
"""

from collections import OrderedDict
from itertools import takewhile

from omni_core.scheduler import Cost


class CachedPrefixes:
    """The keys of the inputs that a replica has read most recently, as many as its cache could hold."""

    def __init__(self, cache_tokens: int) -> None:
        self._cache_tokens = cache_tokens
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, cost: Cost, num_tokens: int) -> None:
        """Note that the first tokens of an input are in the cache."""
        for key in reversed(cost.prefix_keys[: num_tokens // cost.tokens_per_key]):  # a cache evicts the last first
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) * cost.tokens_per_key > self._cache_tokens:
            self._keys.popitem(last=False)

    def tokens_of(self, cost: Cost) -> int:
        """How many of an input's first tokens are likely to be in the cache."""
        return sum(1 for _ in takewhile(self._keys.__contains__, cost.prefix_keys)) * cost.tokens_per_key

    def clear(self) -> None:
        self._keys.clear()
