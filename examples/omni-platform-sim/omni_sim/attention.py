"""The device's kernel for a reply's next token. Like a vendor's, it reads the pages of the KV cache where they are."""

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer


class PagedAttention(AttentionBackend):
    """It serves single queries. Prompts are left to the runner's plain torch, so that the tests cover that too."""

    name = "sim's paged attention"

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        if batch.block_table is None or max(batch.query_lengths) > 1 or layer.window.chunk:
            return None
        block_table = batch.upload(batch.block_table)
        key_lengths = batch.upload(np.array(batch.key_lengths, dtype=np.int32))

        def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            op = torch.ops.sim.paged_attention
            return op(query.to(keys.dtype), keys, values, block_table, key_lengths, layer.scale, layer.window.before)

        return kernel
