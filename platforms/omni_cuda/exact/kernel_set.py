"""Offers the Triton kernels to `bit_exact`. They are imported at first use, so without Triton each trial says so."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from omni_core import AttentionBackend, AttentionKernel, AttentionLayer
from omni_core.sdk import ExactKernels
from omni_cuda.attention import ALL_KEYS, PagedBackend

_MAX_TERMS = 2**16  # a longer sum of products of digits could overflow int32
_MAX_HEAD_SIZE = 512
_MAX_GRID = 65535  # programs along a grid's second or third axis
_FEWEST_ROWS = 17  # that `torch._int_mm` takes on CUDA
_SIZE_STEP = 8  # its other sizes must be multiples of this


def _ops() -> Any:
    return import_module("omni_cuda.exact.ops")


class CudaExactKernels(ExactKernels):
    """Products and attention on the int8 tensor cores, and fused sums, norms and elementwise functions."""

    def int8_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        missing_terms = -a.shape[1] % _SIZE_STEP
        padded_a = F.pad(a, (0, missing_terms, 0, max(_FEWEST_ROWS - len(a), 0)))
        padded_b = F.pad(b, (0, missing_terms, 0, -len(b) % _SIZE_STEP))
        return torch._int_mm(padded_a, padded_b.t())[: len(a), : len(b)]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor | None:
        return _ops().matmul(a, b) if a.shape[2] <= _MAX_TERMS and len(a) <= _MAX_GRID else None

    def convolution(self, x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor | None:
        return (
            _ops().convolution(x, weight, stride, dilation) if x.numel() and weight[0].numel() <= _MAX_TERMS else None
        )

    def round_rows(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        return _ops().round_rows(x) if x.numel() else None

    def sum_rows(self, x: Tensor) -> Tensor:
        return _ops().sum_rows(x)

    def row_statistics(self, x: Tensor, epsilon: float, is_centered: bool) -> tuple[Tensor, Tensor]:
        return _ops().row_statistics(x, epsilon, is_centered)

    def elementwise(self, graph: fx.Graph) -> Callable[..., Tensor]:
        function = _ops().elementwise.register(graph)

        def kernel(*values: Tensor | float) -> Tensor:
            tensors = [value if isinstance(value, Tensor) else None for value in values]
            numbers = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
            return _ops().apply(function, tensors, numbers)

        return kernel

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
    ) -> Tensor | None:
        if max(key.shape[3], value.shape[3]) > _MAX_HEAD_SIZE or max(key.shape[:2]) > _MAX_GRID:
            return None
        return _ops().dense_attention(query, key, value, bias, is_causal, scale)

    def attention_backend(self) -> AttentionBackend:
        return ExactAttention()


class ExactAttention(PagedBackend):
    """The defined attention for prompts, decoding steps and encoders."""

    name = "CUDA's exact attention kernel"

    def kernel(self, layer: AttentionLayer, tables: list[Tensor], max_queries: int) -> AttentionKernel:
        reach = [ALL_KEYS if keys is None else keys for keys in (layer.window.before, layer.window.after)]

        def attend(*tensors: Tensor) -> Tensor:
            widened = [each.float() for each in tensors]
            return _ops().paged_attention(*widened, tables, max_queries, layer.scale, *reach).to(layer.dtype)

        return attend
