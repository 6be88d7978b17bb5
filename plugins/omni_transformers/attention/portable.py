"""Attention in plain torch, for any device.

Sequences of like shape share a call, and a long one is divided into blocks of queries, so memory grows only in
proportion to its length. A call has a causal flag, a bool mask or neither, because devices fuse no other kind.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import AttentionBatch, AttentionLayer, ScoreChanges
from omni_core.sdk import as_one_op
from omni_transformers.attention.windows import CAUSAL, is_visible, visible_keys

_MAX_SCORES = 2**26  # of one call, as a device that does not fuse it holds them all
_MAX_GATHERED_TOKENS = 16384  # bounds the copy that several sequences gather from the cache together

# `bit_exact` knows this op by its name. In a plain product, later tokens would share a scale with earlier ones.
_weigh_values = as_one_op("weigh_values", torch.matmul, torch.matmul)
_NO_CHANGES = ScoreChanges()


class _Sequence(NamedTuple):
    index_in_batch: int
    first_query: int  # its place among the batch's queries
    num_queries: int
    first_position: int  # of its first key
    length: int  # the position after its last key

    @property
    def num_keys(self) -> int:
        return self.length - self.first_position


@dataclass
class _Group:
    """Neighbouring sequences with equally many queries. Their keys are padded to the longest."""

    sequences: list[_Sequence]
    slots: Tensor | None = None  # where their keys are in the cache, if there is one
    positions: Tensor | None = None  # of the first key and of the first query of each
    masks: dict[range, Tensor] = field(default_factory=dict)  # by the block of queries, for the next layer to use

    @property
    def num_keys(self) -> int:
        return max(sequence.num_keys for sequence in self.sequences)


class PortableAttention:
    """The plan of one batch for one kind of layer. Call it as a backend's kernel is called."""

    def __init__(self, layer: AttentionLayer, batch: AttentionBatch, page_size: int) -> None:
        self._layer = layer
        self._batch = batch
        self._groups: list[_Group] = []
        first_queries = accumulate(batch.query_lengths, initial=0)
        lengths = zip(first_queries, batch.query_lengths, batch.first_positions, batch.key_lengths, strict=False)
        for index, (first_query, num_queries, first_position, num_keys) in enumerate(lengths):
            sequence = _Sequence(index, first_query, num_queries, first_position, first_position + num_keys)
            if self._groups and self._may_join(sequence, self._groups[-1]):
                self._groups[-1].sequences.append(sequence)
            else:
                self._groups.append(_Group([sequence]))
        if batch.block_table is not None:
            for group in self._groups:
                group.slots = batch.upload(_padded_slots(group, batch.block_table, page_size))

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges = _NO_CHANGES) -> Tensor:
        outputs = [self._attend(group, query, keys, values, changes) for group in self._groups]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _may_join(self, sequence: _Sequence, group: _Group) -> bool:
        first = group.sequences[0]
        size = len(group.sequences) + 1
        if sequence.num_queries != first.num_queries:
            return False
        if sequence.num_queries > 1:
            num_scores = size * self._layer.num_heads * first.num_queries * first.num_keys
            return sequence[2:] == first[2:] and num_scores <= _MAX_SCORES
        # Padding pays only where the pasts are of about one length.
        longest = max(sequence.num_keys, group.num_keys)
        shortest = min(sequence.num_keys, first.num_keys)
        return longest <= shortest * 1.25 + 32 and longest * size <= _MAX_GATHERED_TOKENS

    def _attend(self, group: _Group, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges) -> Tensor:
        """Return a group's part of the output, which is computed a block of queries at a time."""
        first = group.sequences[0]
        count = len(group.sequences)
        rows = slice(first.first_query, first.first_query + count * first.num_queries)
        query = _by_sequence(query[rows], count)
        if group.slots is None:
            keys = _by_sequence(keys[rows], count)
            values = _by_sequence(values[rows], count)
        else:
            keys = _by_sequence(keys.flatten(0, 1).index_select(0, group.slots), count)
            values = _by_sequence(values.flatten(0, 1).index_select(0, group.slots), count)

        block_size = max(_MAX_SCORES // (count * self._layer.num_heads * group.num_keys), 1)
        outputs = []
        for start in range(0, first.num_queries, block_size):
            block = range(start, min(start + block_size, first.num_queries))
            outputs.append(self._attend_block(group, block, query, keys, values, changes))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
        return output.transpose(1, 2).flatten(0, 1)

    def _attend_block(
        self, group: _Group, block: range, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
    ) -> Tensor:
        """Attend with some of each sequence's queries. Tensors have the shape [sequences, heads, tokens, head size]."""
        layer = self._layer
        key_range, needs_mask = self._keys_of(group, block)
        query = query[:, :, block.start : block.stop]
        keys = keys[:, :, key_range.start : key_range.stop]
        values = values[:, :, key_range.start : key_range.stop]
        if not changes.is_empty:
            mask = self._mask(group, block, key_range) if needs_mask else None
            return unfused_attention(query, keys, values, mask, layer.scale, changes)

        if len(block) == 1:
            # Heads that share their keys are passed as several queries of one head, so that the keys are read once.
            query = query.reshape(len(query), layer.num_kv_heads, -1, layer.head_size)
            mask = None
            if needs_mask:  # Ascend does not broadcast a mask over the queries
                mask = self._mask(group, block, key_range).expand(-1, -1, query.shape[2], -1)
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale)
            return output.reshape(len(query), layer.num_heads, 1, -1)

        is_causal = layer.window == CAUSAL and len(block) == len(key_range)
        mask = self._mask(group, block, key_range) if needs_mask and not is_causal else None
        has_groups = layer.num_heads != layer.num_kv_heads
        return F.scaled_dot_product_attention(
            query, keys, values, mask, is_causal=is_causal, scale=layer.scale, enable_gqa=has_groups
        )

    def _keys_of(self, group: _Group, block: range) -> tuple[range, bool]:
        """The range of a group's keys that any query of a block sees, and whether some query sees only part of it."""
        ranges = set()
        for sequence in group.sequences:
            for query in (block[0], block[-1]):
                position = sequence.length - sequence.num_queries + query
                seen = visible_keys(self._layer.window, position, sequence.length)
                ranges.add((seen.start - sequence.first_position, seen.stop - sequence.first_position))
        starts, stops = zip(*ranges, strict=True)
        return range(min(starts), max(stops)), len(ranges) > 1

    def _mask(self, group: _Group, block: range, key_range: range) -> Tensor:
        """A mask of shape [sequences, 1, queries, keys], which is True where a query sees a key."""
        if block in group.masks:
            return group.masks[block]
        if group.positions is None:
            firsts = [(each.first_position, each.length - each.num_queries) for each in group.sequences]
            group.positions = self._batch.upload(np.array(firsts, dtype=np.int64))
        device = group.positions.device
        key_positions = group.positions[:, :1] + torch.arange(key_range.start, key_range.stop, device=device)
        query_positions = group.positions[:, 1:] + torch.arange(block.start, block.stop, device=device)
        # Padding follows a decoding sequence's only query, so the window hides it.
        mask = is_visible(self._layer.window, query_positions[:, None, :, None], key_positions[:, None, None, :])
        if len(block) == group.sequences[0].num_queries:  # the masks of many blocks would add up to a whole matrix
            group.masks[block] = mask
        return mask


def slots_of(pages: np.ndarray, indices: np.ndarray, page_size: int) -> np.ndarray:
    """Where the tokens with these indices are in the cache, if a sequence's tokens fill these pages in order."""
    return pages[indices // page_size].astype(np.int64) * page_size + indices % page_size


def _padded_slots(group: _Group, block_table: np.ndarray, page_size: int) -> np.ndarray:
    # A shorter sequence repeats its own last slot. Another slot could hold NaN, which no mask hides.
    indices = np.arange(group.num_keys)
    slots = [
        slots_of(block_table[sequence.index_in_batch], indices.clip(max=sequence.num_keys - 1), page_size)
        for sequence in group.sequences
    ]
    return np.concatenate(slots)


def _by_sequence(tensor: Tensor, count: int) -> Tensor:
    """Go from [tokens, heads, head size] to [sequences, heads, tokens, head size]."""
    return tensor.unflatten(0, (count, -1)).transpose(1, 2)


def unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, changes: ScoreChanges
) -> Tensor:
    """Compute attention step by step, which a soft cap or sinks need."""
    num_sequences, num_heads, num_queries, _ = query.shape
    num_keys = key.shape[2]
    key = key.repeat_interleave(num_heads // key.shape[1], dim=1)
    value = value.repeat_interleave(num_heads // value.shape[1], dim=1)

    scores = query @ key.transpose(2, 3) * scale
    if changes.softcap is not None:
        scores = (scores / changes.softcap).tanh() * changes.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if changes.sinks is not None:
        sinks = changes.sinks.view(1, -1, 1, 1).expand(num_sequences, -1, num_queries, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., :num_keys]
    return _weigh_values(weights.to(value.dtype), value)
