"""Attention by `csrc/attention.c`, for texts that lie end to end and for sequences in a paged KV cache.

The C code checks nothing. So a layer or a tensor that it cannot read is declined here, or copied first.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, AttentionWindow
from omni_core.sdk import try_fast_path
from omni_cpu.kernels import compiler, self_test

_MAX_HEAD_SIZE = 256  # `MAX_SIZE` in attention.c
_HEAD_SIZE_STEP = 4
_UNLIMITED = 2**30  # keys on one side of a query
_BIDIRECTIONAL = AttentionWindow(after=None)
_FLAGS = {torch.float32: (), torch.bfloat16: ("-DHALF_CACHE",)}  # by the dtype of the keys and values


class NativeAttention(AttentionBackend):
    """Attention in C, for prefill and decoding. It reads the KV cache's pages where they are."""

    name = "the CPU's attention kernel"

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        if not _serves(layer):
            return None
        if batch.block_table is None:
            return _Kernel(layer, batch.query_lengths, batch.key_lengths)
        page_starts = np.arange(len(batch.block_table)) * batch.block_table.shape[1]
        return _Kernel(layer, batch.query_lengths, batch.key_lengths, batch.block_table, page_starts, self.page_size)


def _serves(layer: AttentionLayer) -> bool:
    size = layer.head_size
    has_usual_size = size == layer.value_size and size <= _MAX_HEAD_SIZE and size % _HEAD_SIZE_STEP == 0
    return has_usual_size and layer.dtype in _FLAGS and layer.window.chunk is None and _works(layer.dtype)


class _Plan(ctypes.Structure):
    """`struct plan` in attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query_starts", "key_lengths", "pages", "page_starts")),
        *(
            (name, ctypes.c_long)
            for name in ("page_shift", "sequences", "heads", "kv_heads", "size", "before", "after")
        ),
        ("scale", ctypes.c_float),
    )


class _Kernel:
    """The kernel for one batch of sequences."""

    def __init__(
        self,
        layer: AttentionLayer,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        pages: np.ndarray | None = None,
        page_starts: np.ndarray | None = None,
        page_size: int = 1,
    ) -> None:
        # The plan has only the addresses of these arrays.
        self._arrays = [np.cumsum([0, *query_lengths], dtype=np.int64), np.array(key_lengths, dtype=np.int64)]
        if pages is not None:
            self._arrays += [np.ascontiguousarray(pages, np.int32), np.ascontiguousarray(page_starts, np.int64)]
        addresses: list[int | None] = [array.ctypes.data for array in self._arrays]
        if pages is None:
            addresses += [None, None]
        sizes = (page_size.bit_length() - 1, len(query_lengths), layer.num_heads, layer.num_kv_heads, layer.head_size)
        reach = [_UNLIMITED if keys is None else keys for keys in (layer.window.before, layer.window.after)]
        self._plan = _Plan(*addresses, *sizes, *reach, layer.scale)
        self._plan_address = ctypes.addressof(self._plan)
        self._head_strides = (layer.head_size, 1)
        self._dtype = layer.dtype
        self._function = _function(layer.dtype)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = self._readable(q, torch.float32), self._readable(k, self._dtype), self._readable(v, self._dtype)
        out = torch.empty(q.shape, dtype=torch.float32, device="cpu")
        addresses = (self._plan_address, q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr())
        self._function(*addresses, q.stride(0), k.stride(-3), v.stride(-3), torch.get_num_threads())
        return out if self._dtype is torch.float32 else out.to(self._dtype)

    def _readable(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype is dtype and tensor.stride()[-2:] == self._head_strides:
            return tensor
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


@cache
def _function(dtype: torch.dtype) -> Callable[..., None]:
    argument_types = [*[ctypes.c_void_p] * 5, *[ctypes.c_long] * 4]
    return compiler.typed_function(compiler.library("attention.c", *_FLAGS[dtype]), "attention", argument_types)


def _works(dtype: torch.dtype) -> bool:
    return try_fast_path(f"attention in C for {dtype}", partial(_try_kernels, dtype), once=True)


def _try_kernels(dtype: torch.dtype) -> None:
    tokens = 70
    inputs = torch.arange(3 * tokens * 2 * 16, dtype=torch.float64).square().cos().view(3, tokens, 2, 16).to(dtype)
    q, k, v = inputs.double().transpose(1, 2)
    expected = F.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(0, 1)
    q, k, v = inputs
    layer = AttentionLayer(2, 2, 16, 16, dtype, 1.0, _BIDIRECTIONAL)
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    self_test.check_close(_Kernel(layer, [tokens], [tokens])(q, k, v), expected, tolerance)
    self_test.check_close(_Kernel(layer, [1], [tokens])(q[-1:], k, v), expected[-1:], tolerance)
