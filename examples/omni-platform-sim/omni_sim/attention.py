"""The device's kernel for a reply's next token. Like a vendor's, it reads the pages of the KV cache where they are."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, ScoreChanges
from omni_core.sdk import PageBuffers


class PagedAttention(AttentionBackend):
    """It serves single queries and graphs. The rest is left to plain torch, so that the tests cover that too."""

    name = "sim's paged attention"
    takes_score_changes = True

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        if batch.block_table is None or max(batch.query_lengths) > 1 or layer.window.chunk:
            return None
        num_sequences, width = batch.block_table.shape
        arrays = (batch.key_lengths, np.arange(num_sequences) * width, batch.block_table.ravel())
        return partial(_attend, layer, [batch.upload(np.array(array, dtype=np.int32)) for array in arrays])

    def plan_graph(self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int) -> AttentionKernel | None:
        if layer.window.chunk:
            return None
        tables = [buffers.key_lengths[:num_sequences], buffers.page_starts[:num_sequences], buffers.pages]
        return partial(_attend, layer, tables)

    def plan_row_graph(self, layer: AttentionLayer, starts: Tensor, max_length: int) -> AttentionKernel | None:
        if layer.window.chunk:
            return None
        options = (max_length, layer.scale, layer.window.before, layer.window.after)
        return lambda query, keys, values: torch.ops.sim.row_attention(query, keys, values, starts, *options)


def _attend(
    layer: AttentionLayer,
    tables: list[Tensor],
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    changes: ScoreChanges | None = None,
) -> Tensor:
    options = (layer.scale, layer.window.before, *(changes or ScoreChanges()))
    return torch.ops.sim.paged_attention(query.to(keys.dtype), keys, values, *tables, *options)
