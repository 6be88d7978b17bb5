"""A request's `logit_bias` and `stop_token_ids` as arrays, which are made once however many requests share them."""

from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from omni_transformers.loading import check_token_ids

_WORTH_SHARING = 256  # ids. Fewer are converted again in no time.


class TokenTable:
    """Sorted token ids, each with an amount if they came from a mapping."""

    def __init__(self, source: Collection[int]) -> None:
        self.source = source  # kept so that no other object can take its `id`
        ids = np.fromiter(source, np.int64, len(source))
        order = ids.argsort()
        self.ids = ids[order]
        self.amounts = np.zeros(len(source))
        if isinstance(source, Mapping):
            self.amounts = np.fromiter(source.values(), np.float64, len(source))[order]


class TokenTables:
    """Remembers each large table for as long as a prepared request holds it."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._by_source: WeakValueDictionary[int, TokenTable] = WeakValueDictionary()

    def table_of(self, name: str, source: Collection[int] | None) -> TokenTable | None:
        """The table for the request field `name`, whose ids are checked against the vocabulary."""
        if not source:
            return None
        table = self._by_source.get(id(source))
        if table is None:
            check_token_ids(name, source, self._config)
            table = TokenTable(source)
            if len(source) >= _WORTH_SHARING:
                self._by_source[id(source)] = table
        return table


def find_token(ids: np.ndarray, token: int) -> int | None:
    """The token's index in the sorted ids, if it is there."""
    index = int(ids.searchsorted(token))
    if index < len(ids) and ids[index] == token:
        return index
    return None
