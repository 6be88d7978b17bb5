"""An encoder's output for a batch of texts, and the ways to make one vector of each text's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import RunnerSpec
from omni_core.sdk import Transfers, TrialError, try_fast_path

Reduction = Literal["sum", "mean", "max"]
_OF_ONE_TEXT: dict[str, Callable[[Tensor, int], Tensor]] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


@dataclass(frozen=True)
class TokenVectors:
    """Text `i` has the `lengths[i]` rows of `vectors` from `starts[i]` on. Any other rows are padding."""

    vectors: Tensor
    starts: np.ndarray
    lengths: np.ndarray
    upload: Callable[[np.ndarray], Tensor]
    pools_together: bool = False  # whether one kernel reduces all the texts

    def by_text(self) -> list[Tensor]:
        return [self.vectors[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True)]

    def without_first(self, counts: np.ndarray) -> Self:
        """The same texts, each without so many of its first tokens."""
        return replace(self, starts=self.starts + counts, lengths=self.lengths - counts)

    def at(self, places: np.ndarray | int) -> Tensor:
        """The vector of one token of each text, in float32."""
        return self.vectors.index_select(0, self.upload(self.starts + places)).float()

    def reduced(self, reduction: Reduction) -> Tensor:
        """A row of float32 for each text."""
        if self.pools_together:
            return self._bags(reduction)
        return torch.stack([_OF_ONE_TEXT[reduction](text.float(), 0) for text in self.by_text()])

    def weighted_mean(self, first_weights: np.ndarray) -> Tensor:
        """Each text's mean, under weights that begin at the given one, and grow by 1 with each token."""
        lengths = zip(first_weights, self.lengths, strict=True)
        by_text = [np.arange(first, first + length, dtype=np.float32) for first, length in lengths]
        if self.pools_together:
            return self._bags("sum", self.upload(np.concatenate([weights / weights.sum() for weights in by_text])))
        texts = zip(map(self.upload, by_text), self.by_text(), strict=True)
        return torch.stack([weights @ text.float() / weights.sum() for weights, text in texts])

    def _bags(self, reduction: Reduction, weights: Tensor | None = None) -> Tensor:
        offsets = self.lengths.cumsum() - self.lengths
        rows = np.arange(self.lengths.sum()) + np.repeat(self.starts - offsets, self.lengths)
        indices = self.upload(np.concatenate([rows, offsets])).split([len(rows), len(offsets)])
        return F.embedding_bag(indices[0], self.vectors.float(), indices[1], mode=reduction, per_sample_weights=weights)


def can_pool_together(spec: RunnerSpec) -> bool:
    """Whether to reduce all texts in one kernel. `bit_exact` and parity know only the ops that reduce one text."""
    is_wanted = spec.settings.tuned and not spec.probes  # `bit_exact` turns `tuned` off
    return is_wanted and try_fast_path("pooling in one kernel", partial(_try_pooling, Transfers(spec).upload))


def _try_pooling(upload: Callable[[np.ndarray], Tensor]) -> None:
    vectors = upload(np.cos(np.arange(60, dtype=np.float32) ** 2).reshape(12, 5))
    apart = TokenVectors(vectors, np.array([7, 0, 2]), np.array([4, 1, 3]), upload)
    results = [
        torch.cat([texts.weighted_mean(apart.starts + 1), *map(texts.reduced, get_args(Reduction))])
        for texts in (apart, replace(apart, pools_together=True))
    ]
    if not (results[0] - results[1]).abs().max() < 1e-2:  # this allows for TF32
        raise TrialError("it gives a wrong result")
