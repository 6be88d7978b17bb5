"""Attention for the text runners on Ascend: CANN's fused kernel for inference, which reads a paged cache in place."""

from functools import cache
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, AttentionWindow

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_CAUSAL = AttentionWindow()
_BIDIRECTIONAL = AttentionWindow(after=None)
_MAX_HEAD_SIZE = 512
_TND_HEAD_SIZES = (64, 128, 192)  # those of the layout for sequences that lie end to end
_MASK_SIZE = 2048  # the kernel takes one causal mask of this size for sequences of any length
_RIGHT_DOWN_CAUSAL = 3  # the `sparse_mode` in which the last query belongs to the last key


class FusedInferAttention(AttentionBackend):
    """Ascend's fused attention, for half precision in layers that have no sliding window.

    It does not offer what the kernel is known to refuse, because a refusal can stop the device's task queue.
    """

    name = "npu_fused_infer_attention_score"
    page_size = 128

    def __init__(self) -> None:
        self._mask: Tensor | None = None

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        is_usual = layer.dtype in _HALF_DTYPES and layer.head_size == layer.value_size <= _MAX_HEAD_SIZE
        if not is_usual or layer.window not in (_CAUSAL, _BIDIRECTIONAL):
            return None
        # Single queries take the layout that every version of CANN serves from pages.
        is_decoding = batch.block_table is not None and max(batch.query_lengths) == 1
        if not is_decoding and layer.head_size not in _TND_HEAD_SIZES:
            return None
        if batch.block_table is None:
            return self._plan_call(layer, batch, is_decoding)

        @cache
        def plan_calls(pool_pages: int) -> tuple[list[AttentionKernel], list[int]]:
            parts = _split_to_fit(batch, self.page_size, pool_pages)
            return [self._plan_call(layer, part, is_decoding) for part in parts], [sum(p.query_lengths) for p in parts]

        def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            calls, num_queries = plan_calls(len(keys))
            if len(calls) == 1:
                return calls[0](query, keys, values)
            queries = query.split(num_queries)
            return torch.cat([call(part, keys, values) for call, part in zip(calls, queries, strict=True)])

        return kernel

    def _plan_call(self, layer: AttentionLayer, batch: AttentionBatch, is_decoding: bool) -> AttentionKernel:
        """A kernel that serves the whole batch with one call of CANN."""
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
        """The mask that the kernel takes, in which True stands for hidden. It is sent to the device once."""
        if self._mask is None:
            self._mask = batch.upload(~np.tri(_MASK_SIZE, dtype=bool))
        return self._mask


def _split_to_fit(batch: AttentionBatch, page_size: int, pool_pages: int) -> list[AttentionBatch]:
    """Split a paged batch into runs of sequences that together name no more pages than the cache has.

    CANN requires that, and counts a page that several sequences share once for each of them.
    """
    assert batch.block_table is not None
    starts = [0]
    num_pages = 0
    for index, length in enumerate(batch.key_lengths):
        own_pages = ceil(length / page_size)
        num_pages += own_pages
        if num_pages > pool_pages:
            starts.append(index)
            num_pages = own_pages
    parts = []
    for start, stop in pairwise([*starts, len(batch.key_lengths)]):
        run = slice(start, stop)
        lengths = (batch.query_lengths[run], batch.key_lengths[run], batch.first_positions[run])
        parts.append(AttentionBatch(*lengths, batch.block_table[run], batch.upload))
    return parts
