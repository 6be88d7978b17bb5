"""Attention for the text runners on Ascend: CANN's fused kernel for inference, which reads a paged cache in place."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, AttentionWindow

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_CAUSAL = AttentionWindow()
_BIDIRECTIONAL = AttentionWindow(after=None)
_MASK_SIZE = 2048  # the kernel takes one causal mask of this size for sequences of any length
_RIGHT_DOWN_CAUSAL = 3  # the `sparse_mode` in which the last query belongs to the last key


class FusedInferAttention(AttentionBackend):
    """It serves half precision, in layers that have no sliding window."""

    name = "npu_fused_infer_attention_score"
    page_size = 128

    def __init__(self) -> None:
        self._mask: Tensor | None = None

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        is_usual = layer.dtype in _HALF_DTYPES and layer.head_size == layer.value_size
        if not is_usual or layer.window not in (_CAUSAL, _BIDIRECTIONAL):
            return None
        options: dict[str, Any] = {
            "num_heads": layer.num_heads,
            "num_key_value_heads": layer.num_kv_heads,
            "scale": layer.scale,
        }
        is_paged = batch.block_table is not None
        if batch.block_table is not None:
            options["block_table"] = batch.upload(batch.block_table)
            options["block_size"] = self.page_size
            options["actual_seq_lengths_kv"] = batch.key_lengths
        else:
            options["actual_seq_lengths_kv"] = list(accumulate(batch.key_lengths))

        # Single queries take the layout that every version of CANN serves from pages.
        is_decoding = is_paged and max(batch.query_lengths) == 1
        options["input_layout"] = "BSH" if is_decoding else "TND"
        if not is_decoding:
            options["actual_seq_lengths"] = list(accumulate(batch.query_lengths))
        if not is_decoding and layer.window == _CAUSAL:
            options["atten_mask"] = self._causal_mask(batch)
            options["sparse_mode"] = _RIGHT_DOWN_CAUSAL

        def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            shape = query.shape
            query, keys, values = (tensor.to(layer.dtype).contiguous() for tensor in (query, keys, values))
            if is_paged:
                keys, values = keys.flatten(2), values.flatten(2)
            if is_decoding:
                query = query.view(len(query), 1, -1)
            output, _ = torch.ops.npu.npu_fused_infer_attention_score(query, keys, values, **options)
            return output.view(shape)

        return kernel

    def _causal_mask(self, batch: AttentionBatch) -> Tensor:
        """True stands for hidden. It is sent to the device once."""
        if self._mask is None:
            self._mask = batch.upload(~np.tri(_MASK_SIZE, dtype=bool))
        return self._mask
