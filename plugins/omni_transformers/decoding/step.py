"""A decoding step, in which every row has one token, as plain arrays on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_transformers.attention.pass_attention import PassAttention
from omni_transformers.cache.block_tables import PastKeys

_TRIAL_ROWS = 4
# One pass through the model. It takes the step's columns, and the hidden states of the stage before, if there is one.
# It returns a row of logits or hidden states for each token.
RunPass = Callable[[list[Tensor], Tensor | None, PassAttention], Tensor]


class DecodingStep(NamedTuple):
    """The inputs of one pass."""

    columns: np.ndarray  # int64, [columns, rows]: each token's id, position and slots, and any adapters
    pasts: list[PastKeys]  # one for each set of keys that a row has: those of each pool, or its text's and its audio's

    @property
    def num_rows(self) -> int:
        return self.columns.shape[1]

    def first_rows(self, count: int) -> "DecodingStep":
        pasts = [PastKeys(lengths[:count], firsts[:count], pages[:count]) for lengths, firsts, pages in self.pasts]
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
    pasts = [PastKeys((positions + 1).tolist(), [0] * count, [np.array([page], np.int32)] * count) for page in pages]
    return DecodingStep(columns, pasts), [0, 0, *((page + 1) * page_size - 1 for page in pages)]
