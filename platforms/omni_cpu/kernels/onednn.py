"""oneDNN's kernels with prepacked weights, for the shapes and dtypes that the C kernels do not serve."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omni_cpu.kernels.base import Kernel, Pair

# These ops are private to torch. Their last three arguments name an activation to fuse, and none is used here.
_onednn = torch.ops.mkldnn
_ROWS_HINT = 64  # told to expect one row, oneDNN would keep the plain layout


class _OneDnnKernel(Kernel):
    def unpack(self, packed: Tensor) -> Tensor:
        return packed.to_dense().contiguous()


@dataclass(frozen=True)
class PackedLinear(_OneDnnKernel):
    """A linear layer of any shape."""

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        return _onednn._reorder_linear_weight(dense.contiguous(), _ROWS_HINT)

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return _onednn._linear_pointwise.default(x, packed, bias, "none", [], "")


@dataclass(frozen=True)
class PackedConv(_OneDnnKernel):
    """A 2-D convolution of one group. Its output is channels-last."""

    padding: Pair
    stride: Pair
    dilation: Pair

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        groups = 1
        return _onednn._reorder_convolution_weight(dense, self.padding, self.stride, self.dilation, groups, x.shape)

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        groups = 1
        x = x.contiguous(memory_format=torch.channels_last)
        return _onednn._convolution_pointwise.default(
            x, packed, bias, self.padding, self.stride, self.dilation, groups, "none", [], ""
        )
