"""Attention in float32, by `csrc/attention.c`: for an encoder's packed sequences, and for each reply's next token.

Tensors have the shape [tokens, heads, head size]. `Platform` describes the two functions. Each returns None for inputs
that its kernel does not serve, because the kernels themselves check nothing.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_cpu.kernels import compiler, self_test

_KernelName = Literal["packed", "cached"]
_MAX_HEAD_SIZE = 256  # `MAX_SIZE` in attention.c
# The head size must be a multiple of these.
_PACKED_HEAD_STEP = 4
_CACHED_HEAD_STEP = 16


def packed_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor | None:
    """Attention within each of several sequences that lie end to end, with no mask."""
    tokens = sum(lengths)
    if len(q) != tokens or len(k) != tokens or q.shape[2] % _PACKED_HEAD_STEP:
        return None
    if not _can_use_kernels(q, k, v):
        return None
    return _run("packed", q, k, v, None, lengths, scale)


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
) -> Tensor | None:
    """Attention of one query for each sequence, over the rows of the KV cache that `slots` lists."""
    if len(q) != len(lengths) or slots.shape != (sum(lengths),) or q.shape[2] % _CACHED_HEAD_STEP:
        return None
    if not (slots.is_cpu and slots.dtype == torch.int64 and slots.is_contiguous()):
        return None
    if not _can_use_kernels(q, k, v):
        return None
    return _run("cached", q, k, v, slots, lengths, scale)


def _can_use_kernels(q: Tensor, k: Tensor, v: Tensor) -> bool:
    _, heads, head_size = q.shape
    _, kv_heads, kv_head_size = k.shape
    if k.shape != v.shape or kv_head_size != head_size or head_size > _MAX_HEAD_SIZE or heads % kv_heads:
        return False
    for tensor in (q, k, v):
        has_contiguous_tokens = tensor.stride()[1:] == (head_size, 1)
        if not (has_contiguous_tokens and tensor.dtype == torch.float32 and tensor.is_cpu):
            return False
    return _works()


def _run(
    name: _KernelName, q: Tensor, k: Tensor, v: Tensor, slots: Tensor | None, lengths: Sequence[int], scale: float
) -> Tensor:
    out = q.new_empty(q.shape)
    slots_address = None if slots is None else slots.data_ptr()
    sequences = len(lengths)
    starts = (ctypes.c_long * (sequences + 1))(0, *accumulate(lengths))
    _, kv_heads, head_size = k.shape
    addresses = (q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), slots_address, starts)
    sizes = (sequences, q.shape[1], kv_heads, head_size)
    strides = (q.stride(0), k.stride(0), v.stride(0))
    _function(name)(*addresses, *sizes, *strides, scale, torch.get_num_threads())
    return out


@cache
def _function(name: _KernelName) -> Callable[..., None]:
    """One of the two C functions. Both take the `ARGUMENTS` of attention.c."""
    addresses = [ctypes.c_void_p] * 6
    sizes_and_strides = [ctypes.c_long] * 7
    argument_types = [*addresses, *sizes_and_strides, ctypes.c_float, ctypes.c_long]
    return compiler.typed_function(compiler.library("attention.c"), name, argument_types)


@cache
def _works() -> bool:
    return self_test.passes("the attention kernel", _try_kernels)


def _try_kernels() -> None:
    tokens = 70
    inputs = torch.arange(3 * tokens * 2 * 16, dtype=torch.float64).square().cos().view(3, tokens, 2, 16)
    q, k, v = inputs.transpose(1, 2)
    expected = F.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(0, 1)
    q, k, v = inputs.float()
    self_test.check_close(_run("packed", q, k, v, None, [tokens], 1.0), expected, 1e-5)
    self_test.check_close(_run("cached", q[:1], k, v, torch.arange(tokens), [tokens], 1.0), expected[:1], 1e-5)
