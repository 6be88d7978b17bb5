"""The fast kernels and the choice between them. It rests on shapes, never on timing, so that runs repeat."""

import ctypes
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch
from torch.nn import functional as F

from omni_cpu.kernels import compiler

_onednn = torch.ops.mkldnn
Pair = tuple[int, ...]


class Kernel(ABC):
    @abstractmethod
    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.to_dense().contiguous()


@dataclass(frozen=True)
class PackedLinear(Kernel):
    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        # Given one row as the hint, oneDNN would keep the plain layout.
        return _onednn._reorder_linear_weight(dense.contiguous(), 64)

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return _onednn._linear_pointwise.default(x, packed, bias, "none", [], "")


@dataclass(frozen=True)
class PackedConv(Kernel):
    padding: Pair
    stride: Pair
    dilation: Pair

    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return _onednn._reorder_convolution_weight(dense, self.padding, self.stride, self.dilation, 1, x.shape)

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        geometry = (self.padding, self.stride, self.dilation, 1)
        return _onednn._convolution_pointwise.default(x, packed, bias, *geometry, "none", [], "")


class _Panels(Kernel):
    """The C kernels' layout: output channels in panels as wide as they compute at once, and innermost."""

    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return dense.unflatten(0, (-1, _panel_width())).movedim(1, -1).contiguous()

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.movedim(-1, 1).flatten(0, 1).contiguous()


@dataclass(frozen=True)
class NativeLinear(_Panels):
    """Float32 weights that came from a bfloat16 checkpoint are kept without their lower halves, which are zero.

    The result is the same to the bit, and a single row, whose time goes into reading weights, takes half as long.
    """

    outputs: int  # the last panel is filled up with zeros

    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        dense = dense.contiguous()
        halves = dense.view(torch.int16)
        halved = not halves[:8, ::2].any() and not halves[:, ::2].any()
        stored = halves[:, 1::2] if halved else dense
        if spare := -self.outputs % _panel_width():
            stored = F.pad(stored, (0, 0, 0, spare))
        packed = super().pack(stored, x)
        return packed.unflatten(-1, (-1, 2, _lane_count())).transpose(-1, -2).flatten(2) if halved else packed

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if packed.dtype == torch.int16:
            packed = packed.unflatten(-1, (-1, _lane_count(), 2)).transpose(-1, -2).flatten(2).view(torch.bfloat16)
        return super().unpack(packed)[: self.outputs].float()

    def rows(self, packed: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """What an embedding that is tied to this layer looks up."""
        panel, column = ids // _panel_width(), ids % _panel_width()
        if packed.dtype != torch.int16:
            return packed[panel, :, column]
        lanes = _lane_count()
        column = column - column % (2 * lanes) + column % lanes * 2 + column // lanes % 2
        return packed[panel, :, column].view(torch.bfloat16).float()

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        panels, inputs, width = packed.shape
        outputs = panels * width
        if bias is not None and outputs != self.outputs:
            bias = F.pad(bias, (0, outputs - self.outputs))
        x, y = x.contiguous(), x.new_empty(x.shape[:-1] + (outputs,))  # noqa: RUF005
        addresses = (x.data_ptr(), packed.data_ptr(), None if bias is None else bias.data_ptr(), y.data_ptr())
        _linear(packed.dtype)(*addresses, x.numel() // inputs, inputs, outputs, torch.get_num_threads())
        return y if outputs == self.outputs else y[..., : self.outputs].contiguous()


@dataclass(frozen=True)
class PointwiseConv(NativeLinear):
    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return super().pack(dense.flatten(1), x)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return super().unpack(packed)[..., None, None]

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return super().run(x.permute(0, 2, 3, 1), packed, bias).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Transposed(Kernel):
    """For GPT-2's linear layers, whose weights are stored inputs first."""

    linear: Kernel

    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return self.linear.pack(dense.T, x)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return self.linear.unpack(packed).T.contiguous()

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.linear.run(x, packed, bias)


@dataclass(frozen=True)
class WinogradConv(_Panels):
    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        count, inputs, height, width = x.shape
        outputs = packed.shape[0] * packed.shape[-1]
        # With few pixels, transforming the weights for large tiles costs more than it saves.
        library = compiler.library("winograd.c", f"-DTILE={4 if count * height * width > 128 else 2}")
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty((count, outputs, height, width), dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
        scratch = x.new_empty(compiler.call(library.scratch_size, inputs))
        compiler.call(library.conv3x3, x, packed, bias, y, scratch, count, height, width, inputs, outputs)
        return y


@cache
def _panel_width() -> int:
    return compiler.library("linear.c").panel_width()


@cache
def _lane_count() -> int:
    return compiler.library("linear.c").lane_count()


@cache
def _linear(stored: torch.dtype) -> Callable[..., None]:
    """With its argument types declared, as it is called hundreds of times a token."""
    library = compiler.library("linear.c", "-DHALVED") if stored == torch.int16 else compiler.library("linear.c")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_long] * 4)(("linear", library))


@lru_cache(maxsize=1024)
def choose_linear(shape: torch.Size, dtype: torch.dtype) -> Kernel | None:
    if dtype == torch.float32 and (shape[0] % 64 == 0 or shape[0] > 4096) and _works(NativeLinear(64), dtype, ()):
        return NativeLinear(shape[0])
    return PackedLinear() if _works(PackedLinear(), dtype, ()) else None


@lru_cache(maxsize=1024)
def choose_conv(shape: torch.Size, dtype: torch.dtype, stride: Pair, padding: Pair, dilation: Pair) -> Kernel | None:
    if dtype == torch.float32 and shape[0] % 64 == 0 and stride == dilation == (1, 1):
        if (shape[2:], padding) == ((1, 1), (0, 0)) and _works(PointwiseConv(64), dtype, (1, 1)):
            return PointwiseConv(shape[0])
        if (shape[2:], padding, shape[1] % 32) == ((3, 3), (1, 1), 0) and _works(WinogradConv(), dtype, (3, 3)):
            return WinogradConv()
    return PackedConv(padding, stride, dilation) if _works(PackedConv(*[(1, 1)] * 3), dtype, (3, 3)) else None


@cache
def _works(kernel: Kernel, dtype: torch.dtype, window: tuple[int, ...]) -> bool:
    """There may be no compiler, oneDNN's ops are private, and not every processor has every dtype: try it once."""
    stock: Callable[..., torch.Tensor] = partial(F.conv2d, padding=window[0] // 2) if window else F.linear
    shapes = [(3, 32, 7, 9) if window else (7, 32), (64, 32, *window), (64,)]
    x, full, bias = (torch.arange(math.prod(shape)).square().cos().view(shape).to(dtype) for shape in shapes)
    try:
        for rows, weight in ((x, full), (x[:1], full.bfloat16().to(dtype))):
            packed, expected = kernel.pack(weight, rows), stock(rows.double(), weight.double(), bias.double())
            tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * expected.abs().max()
            if not (kernel.run(rows, packed, bias) - expected).abs().max() <= tolerance:
                raise RuntimeError("it gives a wrong result")
            if not torch.equal(kernel.unpack(packed), weight):
                raise RuntimeError("its weights do not come back")
    except (RuntimeError, AttributeError, OSError) as error:
        name, cause = type(kernel).__name__, str(error).partition("\n")[0]
        logging.getLogger("omni_cpu").warning("%s is off for %s, so a slower kernel runs: %s", name, dtype, cause)
        return False
    return True
