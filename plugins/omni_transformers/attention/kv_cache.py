"""The keys and values of all sequences, in one store for each layer, with a slot for each token."""

import numpy as np
import torch

_BLOCK = 64  # slots that a sequence takes at a time


class KvCache:
    def __init__(self, capacity: int) -> None:
        self._free = np.ones(capacity, dtype=bool)
        self._slots: dict[int, np.ndarray] = {}
        self._limits: dict[int, int] = {}
        self._stores: list[tuple[torch.Tensor, ...]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(store[0].nbytes for pair in self._stores for store in pair)

    def open(self, ticket: int, limit: int) -> None:
        """The scheduler has set `limit` slots aside. They are taken as needed, lowest first, to touch few pages."""
        self._limits[ticket] = limit
        self._slots.setdefault(ticket, np.empty(0, dtype=np.int64))

    def slots(self, ticket: int, length: int) -> np.ndarray:
        held = self._slots[ticket]
        if len(held) < length:
            fresh = np.flatnonzero(self._free)[: min(length + _BLOCK, self._limits[ticket]) - len(held)]
            self._free[fresh] = False
            held = self._slots[ticket] = np.concatenate([held, fresh])
        return held[:length]

    def write(self, layer: int, slots: torch.Tensor, *new: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if layer == len(self._stores):
            self._stores.append(tuple(part.new_empty((len(self._free), *part.shape[1:])) for part in new))
        for store, part in zip(self._stores[layer], new, strict=True):
            store.index_copy_(0, slots, part)
        return self._stores[layer]

    def release(self, ticket: int) -> None:
        if self._limits.pop(ticket, None):
            self._free[self._slots.pop(ticket)] = True
