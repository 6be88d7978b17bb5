"""The interface of a kernel for a linear layer or a convolution."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

Pair = tuple[int, ...]  # a stride, padding or dilation: for the height, and for the width


class Kernel(ABC):
    """Computes a layer from a packed weight: one that is rearranged into the layout that the kernel reads fastest.

    Subclasses are frozen dataclasses. Two kernels that are equal can use the same packed weight.
    """

    @abstractmethod
    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        """Rearrange a weight for this kernel. `x` is a typical input, whose shape may guide the layout."""

    @abstractmethod
    def unpack(self, packed: Tensor) -> Tensor:
        """The weight that `pack` was given, to the bit."""

    @abstractmethod
    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output. The caller has checked the shapes, dtypes and devices."""


@dataclass(frozen=True)
class Transposed(Kernel):
    """Adapts a linear kernel to a weight that is stored inputs first, as GPT-2's are."""

    linear: Kernel

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        return self.linear.pack(dense.T, x)

    def unpack(self, packed: Tensor) -> Tensor:
        return self.linear.unpack(packed).T.contiguous()

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return self.linear.run(x, packed, bias)
