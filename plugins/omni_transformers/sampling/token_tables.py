"""A request's `logit_bias` and `stop_token_ids` as arrays, which are made once however many requests share them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from transformers import PreTrainedConfig

from omni_transformers.limits import check_token_ids

_MIN_SHARED_SIZE = 256  # ids; a smaller table is made again in no time


@dataclass(frozen=True, eq=False)
class TokenTable:
    """Sorted token ids, each with a value. It takes far less memory than a dict."""

    ids: np.ndarray
    values: np.ndarray

    def __contains__(self, token: int) -> bool:
        index = int(self.ids.searchsorted(token))
        return index < len(self.ids) and self.ids[index] == token


class TokenTables:
    """Makes tables from request fields, and reuses a large one for as long as a prepared request holds it."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self._tables: WeakValueDictionary[int, TokenTable] = WeakValueDictionary()  # by the `id` of their field
        # Each field is kept for as long as its table lives, so that no other object can take its `id`.
        self._fields: WeakKeyDictionary[TokenTable, Collection[int]] = WeakKeyDictionary()

    def table_of(self, name: str, field: Collection[int] | None) -> TokenTable | None:
        """Check the ids in the request field `name` against the vocabulary, and return their table if there are any."""
        if not field:
            return None
        table = self._tables.get(id(field))
        if table is None:
            check_token_ids(name, field, self._config)
            table = _make_table(field)
            if len(field) >= _MIN_SHARED_SIZE:
                self._fields[table] = field
                self._tables[id(field)] = table
        return table


def _make_table(field: Collection[int]) -> TokenTable:
    """Convert a mapping from ids to values, or a list of ids, whose values are then 0."""
    ids = np.fromiter(field, np.int64, len(field))
    order = ids.argsort()
    if isinstance(field, Mapping):
        values = np.fromiter(field.values(), np.float64, len(field))[order]
    else:
        values = np.zeros(len(field))
    return TokenTable(ids[order], values)
