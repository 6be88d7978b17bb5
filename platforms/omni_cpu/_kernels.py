"""The fast kernels and the choice between them. It rests on shapes, never on timing, so that runs repeat."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional as F

from omni_cpu import _process, _winograd

_onednn = torch.ops.mkldnn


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
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return _onednn._reorder_convolution_weight(dense, self.padding, self.stride, self.dilation, 1, x.shape)

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        geometry = (self.padding, self.stride, self.dilation, 1)
        return _onednn._convolution_pointwise.default(x, packed, bias, *geometry, "none", [], "")


@dataclass(frozen=True)
class WinogradConv(Kernel):
    def pack(self, dense: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return dense.permute(2, 3, 1, 0).contiguous()

    def run(self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return _winograd.conv3x3(x, packed, bias)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.permute(3, 2, 0, 1).contiguous()


_SAME_SIZE = PackedConv((1, 1), (1, 1), (1, 1))


def choose_linear(x: torch.Tensor, weight: torch.Tensor, **_: Any) -> Kernel | None:
    fits = x.dim() > 1 and x.shape[-1] == weight.shape[1]
    return PackedLinear() if fits and _works(PackedLinear, x.dtype) else None


def choose_conv(x: torch.Tensor, weight: torch.Tensor, groups: int, **geometry: Any) -> Kernel | None:
    if groups != 1 or x.dim() != 4 or x.shape[1] != weight.shape[1]:
        return None
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in geometry.values()):
        return None
    direct = PackedConv(**geometry)
    # The batch size has no say here, or the layout would change whenever a request came or went.
    roomy = min(weight.shape[:2]) >= 128 and x.shape[2] * x.shape[3] >= 256
    if roomy and direct == _SAME_SIZE and weight.shape[2:] == (3, 3) and _winograd_pays(x.dtype):
        return WinogradConv()
    return direct if _works(PackedConv, x.dtype) else None


@cache
def _winograd_pays(dtype: torch.dtype) -> bool:
    """It needs float32's digits, and MKL's matmul, which is slower than oneDNN's on other vendors' processors."""
    intel = _process.cpu_info("vendor_id") == "GenuineIntel" and torch.backends.mkl.is_available()
    return intel and dtype == torch.float32 and _works(WinogradConv, dtype)


@cache
def _works(kind: type[Kernel], dtype: torch.dtype) -> bool:
    """The oneDNN ops are private, and not every processor has every dtype: try each once, and check its answer."""
    kernel = _SAME_SIZE if kind is PackedConv else kind()
    stock: Callable[..., torch.Tensor] = F.linear if kind is PackedLinear else partial(F.conv2d, padding=1)
    shapes = [(5, 24), (40, 24), (40,)] if kind is PackedLinear else [(2, 8, 7, 9), (24, 8, 3, 3), (24,)]
    x, weight, bias = (torch.arange(torch.Size(shape).numel()).cos().view(shape).to(dtype) for shape in shapes)
    try:
        packed, expected = kernel.pack(weight, x), stock(x.double(), weight.double(), bias.double())
        tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * expected.abs().max().item()
        torch.testing.assert_close(kernel.run(x, packed, bias).double(), expected, rtol=0, atol=tolerance)
        torch.testing.assert_close(kernel.unpack(packed), weight, rtol=0, atol=0)
    except (RuntimeError, AttributeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        logging.getLogger("omni_cpu").warning("%s is off for %s, so torch's own runs: %s", kind.__name__, dtype, cause)
        return False
    return True
