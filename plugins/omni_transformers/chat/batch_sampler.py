"""Chooses the next token of every reply in a batch, on the device and without waiting for it.

From the same noise, it chooses what transformers' `generate` does. That is the token whose probability divided by its
exponential noise is highest. With this method, rounding changes the choice only at a near-tie. One draw against the
running sum of the probabilities would choose another token whenever it fell among the unlikely ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import RunnerSpec
from omni_core.sdk import PortableNoise
from omni_transformers.chat.distribution import adjusted_scores, filtered_probs
from omni_transformers.chat.sampler import Sampler
from omni_transformers.chat.sampling_noise import BatchNoise
from omni_transformers.transfers import Transfers

_BLOCK = PortableNoise.tokens_per_block
_BIT_VALUES = np.array([1, 2, 4, 8, 16, 32, 64, 128], np.uint8)


class SampledRow(NamedTuple):
    """One reply that is about to get a token."""

    sampler: Sampler
    sequence: Sequence[int]
    num_alternatives: int | None  # None if it wants no logprobs
    allowed_tokens: np.ndarray | None = None  # a bit for each token, in bytes whose lowest bit comes first


class Choice(NamedTuple):
    """A token that was chosen, with the logprobs that its reply wants."""

    token: int
    logprob: float = 0
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest tokens with their logprobs, perhaps more than wanted


class BatchSampler:
    """The sampler of one runner. Call `sample`, download what it returns, and give that to `read_choices`."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int) -> None:
        self._transfers = transfers
        self._is_deterministic = spec.settings.deterministic
        self._noise = BatchNoise(spec, transfers, num_logits)

    def draw_ahead(self, samplers: list[Sampler]) -> None:
        self._noise.draw_ahead([sampler.noise for sampler in samplers if sampler.params.temperature])

    def sample(self, logits: Tensor, rows: list[SampledRow]) -> list[Tensor]:
        """Return tables on the device that have, between them, a line for each row."""
        if self._is_deterministic or not rows:  # the order of a sum may depend on the number of rows
            return [self._table(logits[index : index + 1], [row]) for index, row in enumerate(rows)]
        return [self._table(logits, rows)]

    @staticmethod
    def read_choices(tables: list[Tensor]) -> list[Choice]:
        choices = []
        for table in tables:
            for token, *others in table.tolist():
                if not others:
                    choices.append(Choice(int(token)))
                    continue
                logprob, *top = others
                count = len(top) // 2
                alternatives = list(zip(map(int, top[:count]), top[count:], strict=True))
                choices.append(Choice(int(token), logprob, alternatives))
        return choices

    def _table(self, logits: Tensor, rows: list[SampledRow]) -> Tensor:
        """Each line has the token or, if any row wants logprobs, a line of `logprob_table`."""
        tokens = self._choose(self._only_allowed(logits, rows), rows)[:, None]
        counts = [row.num_alternatives for row in rows if row.num_alternatives is not None]
        return logprob_table(logits, tokens, max(counts)) if counts else tokens

    def _only_allowed(self, logits: Tensor, rows: list[SampledRow]) -> Tensor:
        """Rule out the tokens that a row does not allow. The bits go to the device packed."""
        if all(row.allowed_tokens is None for row in rows):
            return logits
        num_logits = logits.shape[1]
        bits = np.zeros((len(rows), -(-num_logits // 8)), np.uint8)
        for own_bits, row in zip(bits, rows, strict=True):
            if row.allowed_tokens is None:
                own_bits[:] = 255
            else:
                own_bits[: len(row.allowed_tokens)] = row.allowed_tokens[: len(own_bits)]
        if logits.is_cpu:  # this is several times as fast there
            is_banned = torch.from_numpy(np.unpackbits(~bits, axis=1, count=num_logits, bitorder="little").view(bool))
        else:
            places = self._transfers.upload(_BIT_VALUES)
            is_banned = (self._transfers.upload(bits)[:, :, None] & places).flatten(1)[:, :num_logits] == 0
        return logits.masked_fill(is_banned, -torch.inf)

    def _choose(self, logits: Tensor, rows: list[SampledRow]) -> Tensor:
        samplers = [row.sampler for row in rows]
        sequences = [row.sequence for row in rows]
        scores = adjusted_scores(logits, samplers, sequences, self._transfers)

        indices_by_method: dict[str, list[int]] = {}
        for index, sampler in enumerate(samplers):
            indices_by_method.setdefault(sampler.method, []).append(index)
        if len(indices_by_method) == 1:
            tokens = self._choose_alike(scores, samplers, sequences)
        else:
            tokens = torch.zeros(len(rows), dtype=torch.int64, device=logits.device)
            for indices in indices_by_method.values():
                where = self._transfers.upload(np.array(indices, dtype=np.int64))
                own_samplers = [samplers[index] for index in indices]
                own_sequences = [sequences[index] for index in indices]
                chosen = self._choose_alike(scores.index_select(0, where), own_samplers, own_sequences)
                tokens = tokens.index_copy(0, where, chosen)

        if scores is not logits:
            has_overflowed = scores.amax(dim=-1) == -torch.inf  # an extreme penalty can do that to every token
            tokens = torch.where(has_overflowed, _argmax(logits), tokens)
        return tokens

    def _choose_alike(self, scores: Tensor, samplers: list[Sampler], sequences: list[Sequence[int]]) -> Tensor:
        """Choose for rows that all have the same method."""
        method = samplers[0].method
        if method == "greedy":
            return _argmax(scores)
        probs = filtered_probs(scores, samplers, sequences, self._transfers)
        noise = self._noise.take([sampler.noise for sampler in samplers])
        noise = noise.clamp_min(torch.finfo(torch.float32).tiny)
        if method == "by token":
            return _argmax(probs / noise)

        # A block is chosen first, and then one of its tokens. The distribution is the same, from far less noise.
        blocks = _in_blocks(probs, padding=0)
        block_noise, token_noise = noise.split([blocks.shape[1], _BLOCK], dim=1)
        block = (blocks.sum(-1) / block_noise).argmax(-1)
        return block * _BLOCK + (_block_of(blocks, block) / token_noise).argmax(-1)


def logprob_table(logits: Tensor, tokens: Tensor, num_alternatives: int) -> Tensor:
    """For a column of tokens, lines of: the token, its logprob, the likeliest tokens, and their logprobs."""
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(min(num_alternatives, logits.shape[1]))
    # float32 holds every token id exactly.
    return torch.cat([tokens.float(), logprobs.gather(1, tokens), top.indices.float(), top.values], dim=1)


def _argmax(values: Tensor) -> Tensor:
    """The index of each row's first maximum. torch's own is slow on a CPU, whereas its `amax` is fast."""
    if not values.is_cpu:
        return values.argmax(-1)
    blocks = _in_blocks(values, padding=-torch.inf)
    block = blocks.amax(-1).argmax(-1)
    return block * _BLOCK + _block_of(blocks, block).argmax(-1)


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    """Go from [rows, tokens] to [rows, blocks, tokens of a block]."""
    num_missing = -values.shape[1] % _BLOCK
    if num_missing:
        values = F.pad(values, (0, num_missing), value=padding)
    return values.unflatten(1, (-1, _BLOCK))


def _block_of(blocks: Tensor, block: Tensor) -> Tensor:
    """Take one block from each row."""
    return blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
