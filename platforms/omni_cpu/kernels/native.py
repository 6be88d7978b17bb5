"""Our own kernels for linear layers and convolutions, which call `csrc/linear.c` and `csrc/winograd.c`.

They compute a panel of output channels at once: a few vectors of the processor, side by side. A packed weight has the
shape [panels, inputs, ..., panel width], so that a kernel reads it from start to end.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_cpu.kernels import compiler
from omni_cpu.kernels.base import Kernel

# Up to this many pixels in a batch, transforming the weights for large tiles costs more than it saves.
_MOST_PIXELS_FOR_SMALL_TILES = 128


class NativeCall(NamedTuple):
    """What a replayed step needs in order to call a linear layer's kernel from C."""

    function: Callable[..., object]  # it takes the arguments of `linear` in linear.c
    tensors: tuple[Tensor, ...]  # the first is the function's `weight`, and all must stay alive
    padded_outputs: int


@dataclass(frozen=True)
class NativeLinear(Kernel):
    """A linear layer.

    A float32 weight that came from a bfloat16 checkpoint is halved: it is packed as int16, without the lower 16 bits of
    each value, which are zero. The result is the same to the bit. A single row, whose time goes into reading the
    weights, takes half as long. A layer in bfloat16 is packed in the same way. It computes in float32, and rounds once.
    """

    outputs: int  # the packed weight may have more, because its last panel is filled up with zeros
    dtype: torch.dtype = torch.float32

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        weight = dense.contiguous()
        halves = weight.view(torch.int16)
        # The first rows settle it for most weights, which saves reading the rest.
        if self.dtype is torch.bfloat16:
            weight = halves
        elif not halves[:8, 0::2].any() and not halves[:, 0::2].any():
            weight = halves[:, 1::2]
        missing_outputs = -self.outputs % panel_width()
        if missing_outputs:
            weight = F.pad(weight, (0, 0, 0, missing_outputs))
        packed = to_panels(weight)
        if packed.dtype == torch.int16:
            return _interleave_vectors(packed)
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        if packed.dtype == torch.int16:
            packed = _separate_vectors(packed).view(torch.bfloat16)
        return from_panels(packed)[: self.outputs].to(self.dtype)

    def rows(self, packed: Tensor, ids: Tensor) -> Tensor:
        """Some rows of the dense weight, for an embedding that is tied to this layer. The ids must be in range."""
        panel = ids // panel_width()
        column = ids % panel_width()
        if packed.dtype != torch.int16:
            return packed[panel, :, column]
        # Find where `_interleave_vectors` has put the column.
        lanes = _lane_count()
        start_of_pair = column - column % (2 * lanes)
        lane = column % lanes
        vector_in_pair = column // lanes % 2
        halves = packed[panel, :, start_of_pair + lane * 2 + vector_in_pair]
        return halves.view(torch.bfloat16).to(self.dtype)

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype is torch.bfloat16:
            return NativeLinear.run(self, x.float(), packed, None if bias is None else bias.float()).bfloat16()
        panels, inputs, width = packed.shape
        padded_outputs = panels * width
        bias_address = None
        if bias is not None:
            if padded_outputs != self.outputs:
                bias = F.pad(bias, (0, padded_outputs - self.outputs))
            bias_address = bias.data_ptr()
        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], padded_outputs))
        rows = x.numel() // inputs
        threads = torch.get_num_threads()
        linear = linear_function(packed.dtype)
        linear(x.data_ptr(), packed.data_ptr(), bias_address, y.data_ptr(), rows, inputs, padded_outputs, threads)
        if padded_outputs == self.outputs:
            return y
        return y[..., : self.outputs].contiguous()


@dataclass(frozen=True)
class PointwiseConv(NativeLinear):
    """A 1x1 convolution, computed as a linear layer over the pixels. Its output is channels-last."""

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        return super().pack(dense.flatten(1), x)

    def unpack(self, packed: Tensor) -> Tensor:
        return super().unpack(packed)[..., None, None]

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        return super().run(pixels, packed, bias).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class WinogradConv(Kernel):
    """A 3x3 convolution of stride 1 and padding 1, by Winograd's method. Its output is channels-last."""

    def pack(self, dense: Tensor, x: Tensor) -> Tensor:
        return to_panels(dense)

    def unpack(self, packed: Tensor) -> Tensor:
        return from_panels(packed)

    def run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        count, inputs, height, width = x.shape
        outputs = packed.shape[0] * packed.shape[-1]
        if count * height * width > _MOST_PIXELS_FOR_SMALL_TILES:
            library = compiler.library("winograd.c", "-DTILE=4")
        else:
            library = compiler.library("winograd.c", "-DTILE=2")
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty((count, outputs, height, width), dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
        scratch = x.new_empty(compiler.call(library.scratch_size, inputs))
        compiler.call(library.conv3x3, x, packed, bias, y, scratch, count, height, width, inputs, outputs)
        return y


def to_panels(weight: Tensor) -> Tensor:
    """Turn [outputs, ...] into [panels, ..., panel width]."""
    return weight.unflatten(0, (-1, panel_width())).movedim(1, -1).contiguous()


def from_panels(packed: Tensor) -> Tensor:
    """Undo `to_panels`."""
    return packed.movedim(-1, 1).flatten(0, 1).contiguous()


def _interleave_vectors(halves: Tensor) -> Tensor:
    """Merge each two vectors of a halved panel, so that a 32-bit lane holds one weight of each."""
    return halves.unflatten(-1, (-1, 2, _lane_count())).transpose(-1, -2).flatten(2)


def _separate_vectors(packed: Tensor) -> Tensor:
    """Undo `_interleave_vectors`."""
    return packed.unflatten(-1, (-1, _lane_count(), 2)).transpose(-1, -2).flatten(2)


@cache
def panel_width() -> int:
    """How many output channels the kernels compute at once on this processor."""
    return compiler.library("linear.c").panel_width()


@cache
def _lane_count() -> int:
    """How many float32 values one vector of this processor holds."""
    return compiler.library("linear.c").lane_count()


@cache
def linear_function(packed_dtype: torch.dtype) -> Callable[..., None]:
    """The C function for full or halved weights. Its types are declared, which makes each of its many calls cheaper."""
    flags = []
    if packed_dtype == torch.int16:
        flags.append("-DHALVED")
    addresses = [ctypes.c_void_p] * 4  # x, weight, bias, y
    sizes = [ctypes.c_long] * 4  # rows, inputs, outputs, threads
    return compiler.typed_function(compiler.library("linear.c", *flags), "linear", addresses + sizes)
