"""Samples the next token of every sequence in a batch, on the device and without waiting for it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from omni_core import RunnerSpec
from omni_core.sdk import Probes, Transfers
from omni_transformers.sampling.columns import Ints, SamplingBatch
from omni_transformers.sampling.distribution import adjusted_scores
from omni_transformers.sampling.noise import Draw, HostNoiseBuffers
from omni_transformers.sampling.penalties import PENALTY_FEATURES, Penalties
from omni_transformers.sampling.sampled_tokens import pack_sampled
from omni_transformers.sampling.selection import argmax, block_noise, pick_tokens
from omni_transformers.sampling.state import Feature, SamplingRow, SamplingState

GREEDY: frozenset[Feature] = frozenset({"greedy"})
_BIT_VALUES = np.array([1, 2, 4, 8, 16, 32, 64, 128], np.uint8)
ScoreRule = Callable[[Tensor, Sequence[SamplingRow]], Tensor]  # returns new scores for these rows


class BatchSampler:
    """The sampler of one runner. Call `sample`, download what it returns, and give that to `unpack_sampled`."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int, rule: ScoreRule | None = None) -> None:
        """`rule` changes the scores of every batch, once the rows' masks have been applied."""
        self.num_logits = num_logits
        self._transfers = transfers
        self._rule = rule
        self._is_deterministic = spec.settings.deterministic
        self._probes = Probes(spec.probes)
        self._penalties = Penalties(num_logits, transfers)
        self._described: list[SamplingState] = []
        self._fixed_columns: tuple[np.ndarray, np.ndarray]  # of those states
        # A platform that computes on the host has no idle cores to draw with.
        self._host_noise = None if spec.platform.is_host else HostNoiseBuffers(spec.platform, num_logits)

    def release(self, state: SamplingState) -> None:
        self._penalties.release(state)
        self._described = []

    def draw_ahead(self, rows: Sequence[SamplingRow], num_skipped: int = 0) -> None:
        """Let other threads draw the host's noise for these rows, or for the step that is `num_skipped` later."""
        if self._host_noise:
            draws = _draws_of(rows, num_skipped)
            if _are_of_host(draws):
                self._host_noise.start(draws)

    def sample(self, logits: Tensor, rows: list[SamplingRow]) -> list[Tensor]:
        """Return tables of sampled tokens on the device that have, between them, a line for each row."""
        noise = self.token_noise(rows)
        if noise is not None:
            noise = self._transfers.upload(noise)
        if not self._is_deterministic:
            return [self._sample_together(logits, rows, noise)] if rows else []
        tables = []
        for index, row in enumerate(rows):  # the order of a sum may depend on the number of rows
            tables.append(self._sample_together(logits[index : index + 1], [row], noise))
            if row.state.method == "by token" and noise is not None:
                noise = noise[1:]
        return tables

    def describe(self, rows: Sequence[SamplingRow], features: frozenset[Feature]) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' `Floats` and `Ints`, as two tables of shape [columns, rows] on the host."""
        states = [row.state for row in rows]
        if states != self._described:  # a batch seldom changes from one step to the next
            self._described = states
            self._fixed_columns = _fixed_columns(states)
        floats, ints = (table.copy(order="C") for table in self._fixed_columns)
        if "by block" in features:
            keys = [row.state.noise.keys(row.is_ahead) if row.state.method == "by block" else (0, 0) for row in rows]
            ints[2:4] = list(zip(*keys, strict=True))
        if not PENALTY_FEATURES.isdisjoint(features):
            ints[5:].T[:] = [self._penalties.columns_of(row) for row in rows]
        return floats, ints

    def token_noise(self, rows: Sequence[SamplingRow]) -> Tensor | None:
        """A row of noise for each of the rows that sample by token, if any do. It may be on the host or the device."""
        draws = _draws_of(rows)
        if not draws:
            return None
        if self._host_noise and _are_of_host(draws):
            return self._host_noise.take(draws)
        values = [draw.values(self.num_logits) for draw in draws]
        if all(row.is_cpu for row in values):
            return torch.stack(values)
        return torch.stack([self._transfers.upload(row) for row in values])

    def choose(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Return a token for each row of logits in float32."""
        allowed = self._apply_token_masks(logits, batch.rows) if "mask" in batch.features else logits
        if self._rule:
            allowed = self._rule(allowed, batch.rows)
        scores = adjusted_scores(allowed, batch, self._penalties)
        tokens = pick_tokens(scores, batch)
        if scores is allowed:
            return tokens
        has_overflowed = scores.amax(dim=-1) == -torch.inf  # an extreme penalty can do that to every token
        return torch.where(has_overflowed, argmax(allowed), tokens)

    def _sample_together(self, logits: Tensor, rows: list[SamplingRow], noise: Tensor | None) -> Tensor:
        features = features_of(rows)
        if features == GREEDY and not self._rule:  # this needs no columns
            return pack_sampled(logits, argmax(logits), most_alternatives(rows))
        floats, ints = (self._transfers.upload(table) for table in self.describe(rows, features))
        batch = SamplingBatch.of_tables(features, floats, ints, rows)
        if noise is not None:
            batch.token_noise = noise[: len(rows)]
        if self._probes.need_every_token():
            self._probe_noise(batch)
        return pack_sampled(logits, self.choose(logits, batch), most_alternatives(rows))

    def _probe_noise(self, batch: SamplingBatch) -> None:
        """Let the probes read or replace each row's noise."""
        states = [row.state for row in batch.rows]
        if "by token" in batch.features:
            assert batch.token_noise is not None
            noises = [state.noise for state in states if state.method == "by token"]
            pairs = zip(noises, batch.token_noise, strict=True)
            batch.token_noise = torch.stack([noise.after_probes(values) for noise, values in pairs])
        if "by block" in batch.features:
            rows = zip(states, block_noise(batch, self.num_logits), strict=True)
            probed = [each.noise.after_probes(values) if each.method == "by block" else values for each, values in rows]
            batch.block_noise = torch.stack(probed)

    def _apply_token_masks(self, logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
        """Rule out the tokens that a row does not allow. The bits go to the device packed."""
        num_logits = logits.shape[1]
        bits = np.zeros((len(rows), -(-num_logits // 8)), np.uint8)
        for own_bits, row in zip(bits, rows, strict=True):
            if row.token_mask is None:
                own_bits[:] = 255
            else:
                own_bits[: len(row.token_mask)] = row.token_mask[: len(own_bits)]
        if logits.is_cpu:  # this is several times as fast there
            is_banned = torch.from_numpy(np.unpackbits(~bits, axis=1, count=num_logits, bitorder="little").view(bool))
        else:
            places = self._transfers.upload(_BIT_VALUES)
            is_banned = (self._transfers.upload(bits)[:, :, None] & places).flatten(1)[:, :num_logits] == 0
        return logits.masked_fill(is_banned, -torch.inf)


def features_of(rows: Sequence[SamplingRow]) -> frozenset[Feature]:
    """The parts of sampling that any of the rows uses."""
    features: frozenset[Feature] = frozenset().union(*{row.state.features for row in rows})
    if any(row.token_mask is not None for row in rows):
        return features | {"mask"}
    return features


def most_alternatives(rows: Sequence[SamplingRow]) -> int | None:
    """How many alternatives the logprobs of these rows need, or None if no row wants logprobs."""
    return max((row.num_alternatives for row in rows if row.num_alternatives is not None), default=None)


def _fixed_columns(states: list[SamplingState]) -> tuple[np.ndarray, np.ndarray]:
    """The two tables of `describe`, with the columns that stay the same from step to step."""
    with np.errstate(over="ignore"):  # a huge value becomes infinite, as it would in any op on float32
        floats = np.array([state.floats for state in states], dtype=np.float32).T
    ints = np.zeros((len(Ints._fields), len(states)), np.int64)
    ints[:2].T[:] = [state.ints for state in states]
    ints[4] = (np.cumsum([state.method == "by token" for state in states]) - 1).clip(min=0)
    return floats, ints


def _draws_of(rows: Sequence[SamplingRow], num_skipped: int = 0) -> list[Draw]:
    return [row.state.noise.draw(row.is_ahead + num_skipped) for row in rows if row.state.method == "by token"]


def _are_of_host(draws: list[Draw]) -> bool:
    return bool(draws) and all(draw.source.name == "host" for draw in draws)
