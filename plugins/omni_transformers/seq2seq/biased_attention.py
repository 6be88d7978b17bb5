"""Paged attention whose scores have a bias for the distance between two tokens, as T5's have. No kernel takes that."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import AttentionBatch, AttentionKernel, AttentionLayer
from omni_core.sdk import TrialError
from omni_transformers.attention.backends import Backends


class DistanceBias(NamedTuple):
    """It is given to a kernel in the place of `ScoreChanges`."""

    table: Tensor  # [heads, distances]
    is_empty: bool = False

    @classmethod
    def of(cls, attention: Any, max_length: int) -> "DistanceBias | None":
        """The bias of a layer's attention, or None if it uses that of the layer before."""
        if not hasattr(attention, "has_relative_attention_bias"):
            raise TrialError("its attention has a bias of its own")
        if not attention.has_relative_attention_bias:
            return None
        return cls(attention.compute_bias(1, max_length, past_seen_tokens=max_length - 1)[0, :, 0].flip(-1))


class BiasedBackends(Backends):
    """The platform's attention or, for a layer that has a `DistanceBias`, plain torch."""

    def plan(self, layer: AttentionLayer, batch: AttentionBatch, has_changes: bool = False) -> AttentionKernel:
        if not has_changes:
            return super().plan(layer, batch)
        assert batch.block_table is not None
        lengths = np.array(batch.key_lengths)[:, None]
        # A slot past a sequence's end may hold NaN, so its last key is read in that place, and is masked.
        places = np.minimum(np.arange(lengths.max()), lengths - 1)
        pages = np.take_along_axis(batch.block_table, places // self.page_size, axis=1).astype(np.int64)
        slots = batch.upload((pages * self.page_size + places % self.page_size).ravel())
        distances = batch.upload((lengths - 1 - places).ravel())
        is_past_end = batch.upload(np.arange(lengths.max()) >= lengths)[:, None, None]
        masks: dict[int, Tensor] = {}  # most such models have one table for all layers

        def attend(query: Tensor, keys: Tensor, values: Tensor, bias: DistanceBias) -> Tensor:
            if id(bias.table) not in masks:
                by_row = bias.table.index_select(1, distances).unflatten(1, places.shape).transpose(0, 1)
                masks[id(bias.table)] = by_row[:, :, None].masked_fill(is_past_end, -torch.inf).contiguous()
            past = [
                each.flatten(0, 1).index_select(0, slots).unflatten(0, places.shape).transpose(1, 2)
                for each in (keys, values)
            ]
            return F.scaled_dot_product_attention(
                query[:, :, None], past[0], past[1], masks[id(bias.table)], scale=layer.scale
            )[:, :, 0]

        return attend
