"""The sampling parameters of a batch, as columns on the device. With them, one graph serves any mix of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from omni_transformers.sampling.state import Feature, SamplingRow


class Floats(NamedTuple):
    """Columns of float32. Each has the shape [rows, 1]."""

    temperature: Tensor
    top_p: Tensor  # infinite if the row keeps all tokens
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor


class Ints(NamedTuple):
    """Columns of int64. Each has the shape [rows, 1]. A row has 0 in those that it does not use."""

    method: Tensor  # an index into `METHODS`
    top_k: Tensor
    first_key: Tensor  # of the portable stream's draw
    second_key: Tensor
    noise_row: Tensor  # its row of `SamplingBatch.token_noise`
    penalty_slot: Tensor
    counts_newest: Tensor  # 1 if its newest token is yet to be counted for the penalties
    newest_token: Tensor


@dataclass
class SamplingBatch:
    """All that is needed to choose a token for each row of a batch."""

    features: frozenset[Feature]
    floats: Floats
    ints: Ints
    rows: Sequence[SamplingRow] = ()  # a graph serves many batches, so it has none
    token_noise: Tensor | None = None  # of shape [rows that sample by token, logits]
    block_noise: Tensor | None = None  # if probes have replaced it; otherwise it is computed from the keys

    @classmethod
    def of_tables(
        cls, features: frozenset[Feature], floats: Tensor, ints: Tensor, rows: Sequence[SamplingRow] = ()
    ) -> "SamplingBatch":
        """Take the columns from two tables of shape [columns, rows]."""
        return cls(features, Floats(*floats[:, :, None].unbind()), Ints(*ints[:, :, None].unbind()), rows)
