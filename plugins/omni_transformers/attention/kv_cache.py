"""The keys and values of all running sequences, with one slot for each token."""

import numpy as np
from torch import Tensor

_SPARE_SLOTS = 64  # a sequence takes so many more than it needs, so that it seldom has to search for free ones


class KvCache:
    """A tensor of keys and one of values for each layer, of shape [slots, heads, head size].

    A token has the same slot in every layer. A sequence's slots need not be neighbours.
    """

    def __init__(self, num_slots: int) -> None:
        self._is_free = np.ones(num_slots, dtype=bool)
        self._layers: list[tuple[Tensor, Tensor]] = []
        # By ticket:
        self._slots: dict[int, np.ndarray] = {}
        self._max_lengths: dict[int, int] = {}

    @property
    def bytes_per_token(self) -> int:
        """The size of one slot over all layers. It is known after the first pass."""
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self._layers)

    def open(self, ticket: int, max_length: int) -> None:
        """Begin a sequence. The scheduler has set `max_length` slots aside for it, so it will always find them."""
        self._max_lengths[ticket] = max_length
        self._slots.setdefault(ticket, np.empty(0, dtype=np.int64))

    def slots(self, ticket: int, length: int) -> np.ndarray:
        """Return the slots of a sequence's first `length` tokens, and take more if it has too few."""
        slots = self._slots[ticket]
        if len(slots) < length:
            num_wanted = min(length + _SPARE_SLOTS, self._max_lengths[ticket]) - len(slots)
            new_slots = np.flatnonzero(self._is_free)[:num_wanted]  # the lowest, so that few pages of memory are used
            self._is_free[new_slots] = False
            slots = np.concatenate([slots, new_slots])
            self._slots[ticket] = slots
        return slots[:length]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store new tokens in their slots, and return all of the layer's keys and values.

        A layer is allocated by its first write, which shows its shape and its dtype.
        """
        if layer == len(self._layers):
            self._layers.append((self._allocate_like(key), self._allocate_like(value)))
        keys, values = self._layers[layer]
        keys.index_copy_(0, slots, key)
        values.index_copy_(0, slots, value)
        return keys, values

    def release(self, ticket: int) -> None:
        """Free the slots of a sequence, if it is known."""
        if ticket in self._slots:
            self._is_free[self._slots.pop(ticket)] = True
            del self._max_lengths[ticket]

    def _allocate_like(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty((len(self._is_free), *tensor.shape[1:]))
