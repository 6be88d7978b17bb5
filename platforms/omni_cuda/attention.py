"""Attention for the text runners on CUDA: our Triton kernels for a paged cache, and FlashAttention for whole texts.

cuDNN is switched off. It builds a plan for each new shape, which takes longer than many steps, and a text model's
shapes never settle.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, ScoreChanges
from omni_core.sdk import PageBuffers, switched

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 256
_HEAD_SIZE_STEP = 8
_UNLIMITED = -1  # keys on one side of a query, for FlashAttention
ALL_KEYS = 2**30  # the same for the Triton kernels


class PagedBackend(AttentionBackend):
    """Plans every kind of batch for a kernel that reads a paged cache through four tables."""

    @abstractmethod
    def kernel(self, layer: AttentionLayer, tables: list[Tensor], max_queries: int) -> AttentionKernel:
        """`tables` are the four tensors of int32 that `ops.paged_attention` takes."""

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        query_starts = np.cumsum([0, *batch.query_lengths], dtype=np.int32)
        if batch.block_table is None:
            return self.plan_row_graph(layer, batch.upload(query_starts), max(batch.query_lengths))
        num_sequences, width = batch.block_table.shape
        tables = [
            query_starts,
            np.array(batch.key_lengths),
            np.arange(num_sequences) * width,
            batch.block_table.ravel(),
        ]
        on_device = batch.upload(np.concatenate(tables, dtype=np.int32)).split([len(table) for table in tables])
        return self.kernel(layer, list(on_device), max(batch.query_lengths)) if _is_served(layer) else None

    def plan_graph(self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int) -> AttentionKernel | None:
        query_starts = torch.arange(num_sequences + 1, dtype=torch.int32, device=buffers.pages.device)
        tables = [query_starts, buffers.key_lengths[:num_sequences], buffers.page_starts[:num_sequences], buffers.pages]
        return self.kernel(layer, tables, max_queries=1) if _is_served(layer) else None

    def plan_row_graph(self, layer: AttentionLayer, starts: Tensor, max_length: int) -> AttentionKernel | None:
        def attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device)  # each token is a page
            kernel = self.kernel(layer, [starts, starts.diff(), starts, pages], max(max_length, 2))  # 1 is decoding
            return kernel(query, *(each.to(layer.dtype).contiguous()[:, None] for each in (keys, values)))

        return attend if _is_served(layer) else None


def _is_served(layer: AttentionLayer) -> bool:
    return not layer.window.chunk and max(layer.head_size, layer.value_size) <= _MAX_HEAD_SIZE


class CudaAttention(PagedBackend):
    """CUDA's attention. It imports Triton at first use, so where that is missing, the start-up trial says so."""

    name = "CUDA's attention kernel"
    takes_score_changes = True

    def kernel(self, layer: AttentionLayer, tables: list[Tensor], max_queries: int) -> AttentionKernel:
        from omni_cuda.kernels import ops

        window = 0 if layer.window.before is None else layer.window.before + 1
        after = ALL_KEYS if layer.window.after is None else layer.window.after

        def attend(query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges | None = None) -> Tensor:
            softcap, sinks = changes or ScoreChanges()
            options = (max_queries, layer.scale, window, softcap or 0.0, sinks, after)
            return ops.paged_attention(query.to(layer.dtype), keys, values, *tables, *options)

        return attend

    def plan_row_graph(self, layer: AttentionLayer, starts: Tensor, max_length: int) -> AttentionKernel | None:
        return _flash_kernel(layer, starts, max_length) or super().plan_row_graph(layer, starts, max_length)

    def write(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        from omni_cuda.kernels import ops

        ops.write_cache_(cache, slots, rows)

    def context(self) -> AbstractContextManager[object]:
        return switched(_cudnn_attention, enabled=False)


def _flash_kernel(layer: AttentionLayer, starts: Tensor, longest: int) -> AttentionKernel | None:
    """torch's variable-length FlashAttention, which serves half precision."""
    size = layer.head_size
    has_usual_size = size == layer.value_size and size <= _MAX_HEAD_SIZE and size % _HEAD_SIZE_STEP == 0
    if not has_usual_size or layer.dtype not in _HALF_DTYPES or layer.window.chunk:
        return None

    window_size = tuple(_UNLIMITED if keys is None else keys for keys in (layer.window.before, layer.window.after))
    options: dict = {"scale": layer.scale, "window_size": window_size}
    repeats = layer.num_heads // layer.num_kv_heads
    if _takes_shared_keys(varlen.varlen_attn):
        # Many queries fill the GPU anyway, and one split keeps torch 2.14 from taking cuDNN.
        options |= {"enable_gqa": repeats > 1, "num_splits": 1}
        repeats = 1

    def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if repeats > 1:
            keys = keys.repeat_interleave(repeats, dim=1)
            values = values.repeat_interleave(repeats, dim=1)
        query, keys, values = (tensor.to(layer.dtype) for tensor in (query, keys, values))
        output = varlen.varlen_attn(query, keys, values, starts, starts, longest, longest, **options)
        assert isinstance(output, Tensor)
        return output

    return kernel


@cache
def _takes_shared_keys(function: Callable[..., object]) -> bool:
    """Whether this torch's FlashAttention takes fewer heads of keys than of queries, as it does from 2.13 on."""
    return {"enable_gqa", "num_splits"} <= inspect.signature(function).parameters.keys()


class _CudnnAttention:
    """torch's switch as an attribute, which is what `switched` sets."""

    @property
    def enabled(self) -> bool:
        return torch.backends.cuda.cudnn_sdp_enabled()

    @enabled.setter
    def enabled(self, value: bool) -> None:
        torch.backends.cuda.enable_cudnn_sdp(value)


_cudnn_attention = _CudnnAttention()
