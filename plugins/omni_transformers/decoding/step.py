"""A decoding step, in which every row reads one token, as plain arrays on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_core import AttentionBatch, AttentionLayer, ScoreChanges
from omni_transformers.attention.backends import Backends
from omni_transformers.cache.block_tables import Pasts
from omni_transformers.transfers import Transfers

_TRIAL_ROWS = 4
# Computes a layer's attention from its queries and its cached keys and values. The first argument says which of the
# step's `pasts` the layer reads.
AttendToPages = Callable[[int, AttentionLayer, Tensor, Tensor, Tensor, ScoreChanges], Tensor]
# One pass through the model. It takes the step's columns, and the hidden states of the stage before, if there is one.
# It returns a row of logits or hidden states for each token.
RunPass = Callable[[list[Tensor], Tensor | None, AttendToPages], Tensor]


class DecodingStep(NamedTuple):
    """The inputs of one pass."""

    columns: np.ndarray  # int64, [columns, rows]: each token's id, its position, and its slot in each pool of the cache
    pasts: list[Pasts]  # one for each set of keys that a row has: those of each pool, or its text's and its audio's

    @property
    def num_rows(self) -> int:
        return self.columns.shape[1]

    def first_rows(self, count: int) -> "DecodingStep":
        pasts = [Pasts(lengths[:count], firsts[:count], pages[:count]) for lengths, firsts, pages in self.pasts]
        return DecodingStep(self.columns[:, :count], pasts)


def trial_step(pages: list[int], page_size: int, vocab_size: int) -> tuple[DecodingStep, list[int]]:
    """Return a short made-up sequence with a token to a row, and the columns of a row of padding.

    Both lie in the given page of each pool, which no real sequence may have.
    """
    positions = np.arange(min(max(page_size - 1, 1), _TRIAL_ROWS))
    columns = np.stack(
        [(7 + 31 * positions) % vocab_size, positions, *(page * page_size + positions for page in pages)]
    )
    count = len(positions)
    pasts = [Pasts((positions + 1).tolist(), [0] * count, [np.array([page], np.int32)] * count) for page in pages]
    return DecodingStep(columns, pasts), [0, 0, *((page + 1) * page_size - 1 for page in pages)]


class StepAttention:
    """An `AttendToPages` that plans each kind of layer anew for one step, as kernels outside a graph need."""

    def __init__(self, pasts: list[Pasts], backends: Backends, transfers: Transfers) -> None:
        self._pasts = pasts
        self._backends = backends
        self._transfers = transfers
        self._kernels: dict[tuple[int, AttentionLayer, bool], Callable[..., Tensor]] = {}

    def __call__(
        self, number: int, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
    ) -> Tensor:
        """Rows of `query` past those of the step are padding, and get zeros."""
        pasts = self._pasts[number]
        count = len(pasts.key_lengths)
        if count < len(query):
            output = query.new_zeros((len(query), layer.num_heads, layer.value_size))
            if count:
                output[:count] = self(number, layer, query[:count], keys, values, changes)
            return output

        has_changes = not changes.is_empty
        kernel = self._kernels.get((number, layer, has_changes))
        if kernel is None:
            table = pasts.block_table()
            batch = AttentionBatch([1] * count, pasts.key_lengths, pasts.first_positions, table, self._transfers.upload)
            kernel = self._kernels[number, layer, has_changes] = self._backends.plan(layer, batch, has_changes)
        return kernel(query, keys, values, changes) if has_changes else kernel(query, keys, values)
