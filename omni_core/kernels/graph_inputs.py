"""The fixed buffers from which a device graph reads each step's inputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_WORD = 4  # bytes
_ALIGNMENT = 4  # words; a kernel may be compiled for addresses that are multiples of 16 bytes
_WORDS_PER_ROW = 128  # room for all the columns that a step has for one row


class Columns(NamedTuple):
    """A table of shape [columns, rows]. Fill `host` before a step, and let the graph read `device`."""

    host: np.ndarray
    device: Tensor


class GraphInputs:
    """One block of memory on the host, and its twin on the device, so that a step's inputs travel in one copy.

    Columns have a value for each row of the batch, at a fixed address. Lists follow them, and only as much of those is
    sent as the step has appended.
    """

    def __init__(
        self, device: torch.device, pin: Callable[[Tensor], Tensor], max_rows: int, max_list_items: int
    ) -> None:
        """`pin` is `Platform.pin`."""
        self._pin = pin
        self._max_rows = max_rows + -max_rows % _ALIGNMENT
        self._host = np.zeros(self._max_rows * _WORDS_PER_ROW + max_list_items, np.int32)
        self.words = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._columns_end = 0
        self._end = 0

    def add_columns(self, count: int, dtype: type[np.generic]) -> Columns:
        """Set aside a table of zeros. It has at least as many rows as the largest batch."""
        start = self._columns_end
        self._end = self._columns_end = start + count * self._max_rows * np.dtype(dtype).itemsize // _WORD
        host = self._host[start : self._end].view(dtype).reshape(count, -1)
        device = self.words[start : self._end].view(getattr(torch, np.dtype(dtype).name)).view(count, -1)
        return Columns(host, device)

    def append(self, lists: Sequence[np.ndarray]) -> np.ndarray:
        """Add lists of int32 to the next step's inputs, and return the index in `words` at which each will begin."""
        starts = np.cumsum([self._end, *map(len, lists)])
        if lists:
            np.concatenate(lists, out=self._host[self._end : starts[-1]])
        self._end = int(starts[-1])
        return starts[:-1]

    def send(self) -> None:
        """Queue the copy to the device. The host's side may be filled for the next step at once."""
        used = self._pin(torch.from_numpy(self._host[: self._end]))
        self.words[: self._end].copy_(used, non_blocking=used.data_ptr() != self._host.ctypes.data)
        self._end = self._columns_end


class PageBuffers:
    """Tells a captured attention kernel where each sequence's keys are. Every sequence has one query.

    Sequence `i` has `key_lengths[i]` keys, in the pages that `pages` lists from index `page_starts[i]` on. A row of
    padding has no keys. The three tensors are int32.
    """

    def __init__(self, inputs: GraphInputs) -> None:
        self._inputs = inputs
        self._host, (self.key_lengths, self.page_starts) = inputs.add_columns(2, np.int32)
        self.pages = inputs.words

    def update(self, key_lengths: Sequence[int], pages: Sequence[np.ndarray]) -> None:
        """Describe the sequences of the next step. The rows after them are padding."""
        count = len(key_lengths)
        self._host[0, :count] = key_lengths
        self._host[0, count:] = 0
        self._host[1, :count] = self._inputs.append(pages)
