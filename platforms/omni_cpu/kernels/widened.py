"""A convolution for processors without half-precision instructions, where torch's own is 40 times slower."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from omni_cpu.kernels.base import Kernel, Pair


@dataclass(frozen=True)
class WidenedConv(Kernel):
    """A 2-D convolution of one group. It keeps its weight in half precision, computes in float32, and rounds once."""

    padding: Pair
    stride: Pair
    dilation: Pair

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        return dense

    def unpack(self, packed: Tensor) -> Tensor:
        return packed

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        wide_bias = None if bias is None else bias.float()
        return F.conv2d(x.float(), packed.float(), wide_bias, self.stride, self.padding, self.dilation).to(x.dtype)
