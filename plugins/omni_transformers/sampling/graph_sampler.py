"""Sampling as the end of a captured decoding step, which leaves its tokens on the device for the next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni_core import Platform
from omni_core.sdk import GraphInputs, TrialError
from omni_transformers.sampling.batch_sampler import GREEDY, BatchSampler, most_alternatives
from omni_transformers.sampling.columns import Floats, Ints, SamplingBatch
from omni_transformers.sampling.sampled_tokens import pack_sampled
from omni_transformers.sampling.selection import pick_tokens
from omni_transformers.sampling.state import METHODS, Feature, SamplingRow

# A step is captured with each of these sets of features, and a batch takes the first that has all of its own.
SamplerVariant = frozenset[Feature]
_PORTABLE: SamplerVariant = GREEDY | {"by block", "temperature"}
VARIANTS: tuple[SamplerVariant, ...] = (GREEDY, _PORTABLE, _PORTABLE | {"by token", "top_k", "top_p", "min_p"})


class GraphSampler:
    """The fixed buffers of sampling. What no variant has, such as a penalty, is computed after the graph."""

    def __init__(self, sampler: BatchSampler, inputs: GraphInputs, max_rows: int, platform: Platform) -> None:
        self._sampler = sampler
        self._platform = platform
        self._floats = inputs.add_columns(len(Floats._fields), np.float32)
        self._ints = inputs.add_columns(len(Ints._fields), np.int64)
        self._floats.host[:] = 1  # so that padding divides by no zero
        device = inputs.words.device
        self._token_noise = torch.ones((max_rows, sampler.num_logits), dtype=torch.float32, device=device)
        self._tokens = torch.zeros(max_rows, dtype=torch.int64, device=device)  # those that were sampled last
        self._table = torch.zeros((max_rows, 2), dtype=torch.float32, device=device)

    # These two are captured.

    def input_tokens(self, ids: Tensor) -> Tensor:
        """Return a step's token ids. In place of an id, `-1 - row` stands for the token last sampled for that row."""
        tokens = torch.where(ids < 0, self._tokens.index_select(0, (-1 - ids).clamp_min(0)), ids)
        self._ints.device[Ints._fields.index("newest_token"), : len(ids)].copy_(tokens)
        return tokens

    def sample(self, logits: Tensor, variant: SamplerVariant) -> None:
        """Sample a token for each row of logits, into the buffers."""
        logits = logits.float()
        tokens = pick_tokens(logits, self._batch(variant, len(logits)))
        self._tokens[: len(logits)].copy_(tokens)
        self._table[: len(logits)].copy_(pack_sampled(logits, tokens))

    # These run around a launch.

    def load(self, rows: Sequence[SamplingRow], features: frozenset[Feature]) -> None:
        """Fill the inputs for the next launch."""
        if features == GREEDY:
            return
        self._floats.host[:, : len(rows)], self._ints.host[:, : len(rows)] = self._sampler.describe(rows, features)
        noise = self._sampler.token_noise(rows) if "by token" in features else None
        if noise is not None:
            source = self._platform.pin(noise) if noise.is_cpu else noise
            self._token_noise[: len(noise)].copy_(source, non_blocking=True)

    def finish(
        self, logits: Tensor, rows: Sequence[SamplingRow], features: frozenset[Feature], variant: SamplerVariant
    ) -> Tensor:
        """Do what the graph's variant has left undone, and return the table of sampled tokens."""
        count = len(rows)
        num_alternatives = most_alternatives(rows)
        if features <= variant and num_alternatives is None:
            return self._table[:count]
        logits = logits.float()
        if not features <= variant:
            self.keep_tokens(self._sampler.choose(logits, self._batch(features, count, rows)))
        return pack_sampled(logits, self._tokens[:count], num_alternatives)

    def keep_tokens(self, tokens: Tensor) -> None:
        """Keep tokens that were sampled outside a graph, as the next step's input."""
        self._tokens[: len(tokens)].copy_(tokens)

    # These try a captured variant.

    def load_trial(self, count: int) -> None:
        """Fill the inputs with made-up parameters, which differ from row to row."""
        rows = np.arange(count)
        self._floats.host[:3, :count] = [0.8 + rows / 4, 0.9 - rows / 10, rows / 100]
        self._ints.host[:4, :count] = [(rows + 2) % len(METHODS), rows * 2 % self._sampler.num_logits, rows, rows + 7]

    def check_trial(self, logits: Tensor, variant: SamplerVariant) -> None:
        """Raise `TrialError` unless the graph has sampled what the same code chooses outside it."""
        logits = logits.float()
        expected = pack_sampled(logits, pick_tokens(logits, self._batch(variant, len(logits))))
        if not torch.equal(self._table[: len(logits)], expected):
            raise TrialError("it chooses other tokens")

    def _batch(self, features: frozenset[Feature], count: int, rows: Sequence[SamplingRow] = ()) -> SamplingBatch:
        tables = (self._floats.device[:, :count], self._ints.device[:, :count])
        batch = SamplingBatch.of_tables(features, *tables, rows)
        batch.token_noise = self._token_noise[:count]
        return batch
