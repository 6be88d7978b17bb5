"""The attention of `bit_exact` for each reply's next token, by `csrc/exact_attention.c`."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer
from omni_cpu.kernels import compiler

_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_MOST_VALUES_IN_GROUP = 8192  # the kernel keeps the heads that share their keys on its stack


class ExactAttention(AttentionBackend):
    """Attention for decoding steps in the bit-exact mode. Prefill uses the portable code, which is as fast there."""

    name = "the CPU's exact attention kernel"

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        is_decoding = batch.block_table is not None and max(batch.query_lengths) == 1
        group_values = layer.num_heads // layer.num_kv_heads * max(layer.head_size, layer.value_size)
        is_served = layer.dtype is torch.float32 and layer.window.chunk is None
        if is_decoding and is_served and group_values <= _MOST_VALUES_IN_GROUP:
            return _Kernel(layer, batch, self.page_size)
        return None


class _Plan(ctypes.Structure):
    """`struct plan` in exact_attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("pages", "starts", "stops")),
        *((name, ctypes.c_long) for name in ("table_width", "page_size", "sequences")),
        *((name, ctypes.c_long) for name in ("heads", "kv_heads", "size", "value_size")),
        ("scale", ctypes.c_float),
    )


class _Kernel:
    """The kernel for one batch of sequences."""

    def __init__(self, layer: AttentionLayer, batch: AttentionBatch, page_size: int) -> None:
        pages = np.ascontiguousarray(batch.block_table, np.int32)
        stops = np.array(batch.key_lengths, np.int64)
        starts = np.zeros_like(stops)
        if layer.window.before is not None:
            starts = (stops - 1 - layer.window.before).clip(min=0)
        self._arrays = (pages, starts, stops)  # the plan has only their addresses
        addresses = [array.ctypes.data for array in self._arrays]
        heads = (layer.num_heads, layer.num_kv_heads, layer.head_size, layer.value_size)
        self._plan = _Plan(*addresses, pages.shape[1], page_size, len(stops), *heads, layer.scale)
        self._shape = (len(stops), layer.num_heads, layer.value_size)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # the modes would only slow these
            tensors = [tensor.float().contiguous() for tensor in (query, keys, values)]
            out = tensors[0].new_empty(self._shape)
            addresses = [tensor.data_ptr() for tensor in (*tensors, out)]
        if _function()(ctypes.addressof(self._plan), *addresses, torch.get_num_threads()):
            raise MemoryError("the attention kernel could not get its scratch memory")
        return out


@cache
def _function() -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 6)
    return signature(("attend", compiler.library("exact_attention.c", *_FLAGS)))
