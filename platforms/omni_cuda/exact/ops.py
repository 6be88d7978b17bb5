"""The exact kernels as torch ops, so that whoever watches a pass sees which tensors they read.

`ExactKernels` describes their arguments. Importing this module raises `ImportError` where Triton is not installed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_cuda.attention import ALL_KEYS
from omni_cuda.exact import attention, elementwise, products, rows

_define = torch.library.custom_op
matmul = _define("omni_cuda::exact_matmul", products.matmul, mutates_args=())
convolution = _define("omni_cuda::exact_convolution", products.convolution, mutates_args=())
sum_rows = _define("omni_cuda::exact_sum_rows", rows.sum_rows, mutates_args=())
row_statistics = _define("omni_cuda::exact_row_statistics", rows.row_statistics, mutates_args=())


@_define("omni_cuda::exact_round_rows", mutates_args=())
def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    integers, units = rows.round_rows(x.reshape(-1, x.shape[-1]), 1, x.shape[-1])
    return integers.view(x.shape), units.view(*x.shape[:-1], 1)


@_define("omni_cuda::exact_elementwise", mutates_args=())
def apply(function: int, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> Tensor:
    """A function that `elementwise.register` has numbered. Where a tensor is None, the input is that number."""
    values = [number if tensor is None else tensor for tensor, number in zip(tensors, numbers, strict=True)]
    return elementwise.apply(function, values)


@_define("omni_cuda::exact_attention", mutates_args=())
def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    bias = None if bias is None else bias.transpose(1, 2)
    return attention.attend(query, key, value, scale, (ALL_KEYS, 0 if is_causal else ALL_KEYS), bias).transpose(1, 2)


@_define("omni_cuda::exact_paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Sequence[Tensor],
    max_queries: int,
    scale: float,
    before: int,
    after: int,
) -> Tensor:
    """The tensors are those of `omni_cuda::paged_attention`."""
    pages = attention.Pages._make([*tables, max_queries])
    return attention.attend(query[None], keys, values, scale, (before, after), pages=pages)[0]
