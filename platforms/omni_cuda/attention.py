"""Attention for the text runners on CUDA: torch's variable-length FlashAttention, and no cuDNN.

cuDNN builds a plan for each new shape, which takes longer than many steps, and a text model's shapes never settle.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, switched

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 256
_HEAD_SIZE_STEP = 8
_UNLIMITED = -1  # keys on one side of a query


class FlashAttention(AttentionBackend):
    """It serves half precision. Pages need torch 2.13, and so do heads that share their keys."""

    name = "FlashAttention"

    def __init__(self, reads_pages: bool) -> None:
        """`reads_pages` is False where it never will, so that the cache keeps the small pages that waste less."""
        if reads_pages and _has_pages(varlen.varlen_attn):
            self.page_size = 256  # FlashAttention 2 takes only multiples of this

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        size = layer.head_size
        has_usual_size = size == layer.value_size and size <= _MAX_HEAD_SIZE and size % _HEAD_SIZE_STEP == 0
        if not has_usual_size or layer.dtype not in _HALF_DTYPES or layer.window.chunk:
            return None
        has_pages = _has_pages(varlen.varlen_attn)
        if batch.block_table is not None and self.page_size % 256:
            return None

        max_queries = max(batch.query_lengths)
        max_keys = max(batch.key_lengths)
        query_starts = batch.upload(np.cumsum([0, *batch.query_lengths], dtype=np.int32))
        key_starts = batch.upload(np.cumsum([0, *batch.key_lengths], dtype=np.int32))
        window_size = tuple(_UNLIMITED if keys is None else keys for keys in (layer.window.before, layer.window.after))
        options: dict = {"scale": layer.scale, "window_size": window_size}
        if has_pages:
            options["enable_gqa"] = layer.num_heads != layer.num_kv_heads
        if has_pages and max_queries > 1:
            options["num_splits"] = 1  # many queries fill the GPU anyway, and this keeps torch 2.14 from taking cuDNN
        if batch.block_table is not None:
            options["block_table"] = batch.upload(batch.block_table)
            options["seqused_k"] = batch.upload(np.array(batch.key_lengths, dtype=np.int32))
        repeats = 1 if has_pages else layer.num_heads // layer.num_kv_heads

        def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if repeats > 1:
                keys = keys.repeat_interleave(repeats, dim=1)
                values = values.repeat_interleave(repeats, dim=1)
            query, keys, values = (tensor.to(layer.dtype) for tensor in (query, keys, values))
            output = varlen.varlen_attn(query, keys, values, query_starts, key_starts, max_queries, max_keys, **options)
            assert isinstance(output, Tensor)
            return output

        return kernel

    def context(self) -> AbstractContextManager[object]:
        return switched(_cudnn_attention, enabled=False)


@cache
def _has_pages(function: Callable[..., object]) -> bool:
    return "block_table" in inspect.signature(function).parameters


class _CudnnAttention:
    """torch's switch as an attribute, which is what `switched` sets."""

    @property
    def enabled(self) -> bool:
        return torch.backends.cuda.cudnn_sdp_enabled()

    @enabled.setter
    def enabled(self, value: bool) -> None:
        torch.backends.cuda.enable_cudnn_sdp(value)


_cudnn_attention = _CudnnAttention()
