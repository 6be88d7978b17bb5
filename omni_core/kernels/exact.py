"""Faster ways for a platform to compute the arithmetic of `bit_exact`, which docs/bit-exact-definition.md defines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, fx

    from omni_core.kernels.attention import AttentionBackend


class ExactKernels:
    """Override the methods that you have kernels for. Each returns None for a call that it leaves to portable code.

    A kernel must give the definition's bits. It is tried on known answers at start-up, and is left out if it fails.
    With a `matmul`, passes are captured as graphs. So each kernel must be a torch op whose name begins with `exact_`
    or, on a host, a `NativeOp`.
    """

    def int8_matmul(self, a: Tensor, b: Tensor) -> Tensor | None:
        """`a @ b.T` in int32, for two matrices of int8."""
        return None

    def matmul(self, a: Tensor, b: Tensor) -> Tensor | None:
        """The defined product of [batch, rows, terms] and [batch, columns, terms]. `b` may be in half precision."""
        return None

    def convolution(self, x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor | None:
        """The defined convolution of one group, with no bias. The input is padded already."""
        return None

    def round_rows(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """Each row as the whole numbers that a product takes, in float32, and the unit of each, in a last axis of 1."""
        return None

    def sum_rows(self, x: Tensor) -> Tensor | None:
        """The defined sum of each row of a matrix."""
        return None

    def row_statistics(self, x: Tensor, epsilon: float, is_centered: bool) -> tuple[Tensor, Tensor] | None:
        """For a norm: the mean of each row of a matrix, and the reciprocal of its standard deviation.

        Without `is_centered`, the mean is taken to be zero, as in an RMS norm.
        """
        return None

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
    ) -> Tensor | None:
        """The defined attention over [batch, heads, tokens, size], where several heads of queries may share their keys.

        `bias` is an expanded view, of shape [batch, heads, queries, keys]. With `is_causal`, no query sees a later
        key than the one that has its own index.
        """
        return None

    def elementwise(self, graph: fx.Graph) -> Callable[..., Tensor | None] | None:
        """One kernel for a graph of IEEE ops on float32 and int32. It takes tensors, which broadcast, and numbers."""
        return None

    def attention_backend(self) -> AttentionBackend | None:
        """The defined attention for the text runners, over pages of the default size."""
        return None
