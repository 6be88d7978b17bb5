"""Attention in float32: for the packed sequences of an encoder, and for the next token of each reply."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_cpu.kernels import compiler

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6, *[ctypes.c_long] * 7, ctypes.c_float, ctypes.c_long)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor | None:
    fits = len(q) == len(k) == sum(lengths) and q.shape[2] % 4 == 0
    return _run("packed", q, k, v, None, lengths, scale) if fits and _serves(q, k, v) else None


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
) -> Tensor | None:
    fits = len(q) == len(lengths) and slots.shape == (sum(lengths),) and q.shape[2] % 16 == 0
    readable = slots.is_cpu and slots.dtype == torch.int64 and slots.is_contiguous()
    return _run("cached", q, k, v, slots, lengths, scale) if fits and readable and _serves(q, k, v) else None


def _serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    size = q.shape[2]
    alike = k.shape == v.shape and k.shape[2] == size <= 256 and q.shape[1] % k.shape[1] == 0
    plain = all(x.dtype == torch.float32 and x.is_cpu and x.stride()[1:] == (size, 1) for x in (q, k, v))
    return alike and plain and _works()


@cache
def _kernel(name: str) -> Callable[..., None]:
    return _SIGNATURE((name, compiler.library("attention.c")))


def _run(
    name: str, q: Tensor, k: Tensor, v: Tensor, slots: Tensor | None, lengths: Sequence[int], scale: float
) -> Tensor:
    out, starts = q.new_empty(q.shape), (ctypes.c_long * (len(lengths) + 1))(0, *accumulate(lengths))
    addresses = (q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), None if slots is None else slots.data_ptr())
    sizes = (len(lengths), q.shape[1], *k.shape[1:], q.stride(0), k.stride(0), v.stride(0))
    _kernel(name)(*addresses, starts, *sizes, scale, torch.get_num_threads())
    return out


@cache
def _works() -> bool:
    inputs = torch.arange(3 * 70 * 2 * 16, dtype=torch.float64).square().cos().view(3, 70, 2, 16)
    q, k, v = inputs.transpose(1, 2)
    expected = F.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(0, 1)
    q, k, v = inputs.float()
    try:
        results = (_run("packed", q, k, v, None, [70], 1.0), _run("cached", q[:1], k, v, torch.arange(70), [70], 1.0))
        if not all((result - expected[: len(result)]).abs().max() <= 1e-5 for result in results):
            raise RuntimeError("they give a wrong result")
    except (RuntimeError, OSError) as error:
        logging.getLogger("omni_cpu").warning("the attention kernels are off, so a slower one runs: %s", error)
        return False
    return True
