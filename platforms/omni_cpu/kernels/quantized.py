"""A quantised weight in the layout of `csrc/quantized.c`, whose kernels read the codes without expanding them first."""

import ctypes
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.sdk import QuantizedFormat, QuantizedWeight, try_fast_path
from omni_cpu.kernels import compiler, self_test
from omni_cpu.kernels.native import NativeCall, from_panels, panel_width, to_panels

_GROUP_STEP = 32  # `STEP` in quantized.c
_MAX_INTEGER_INPUTS = 2**16  # a longer sum of byte products could overflow


class PackedQuantizedWeight(QuantizedWeight):
    """A quantised weight for the C kernels. Its `codes` and `scales` are words of 32 bits, in panels of outputs."""

    def untuned(self) -> QuantizedWeight:
        codes, scales = _unpacked(*(from_panels(words)[: len(self)] for words in (self.codes, self.scales)))
        return QuantizedWeight(codes, scales, self.format, self.shape, self.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        if ids.numel() and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError("index out of range in self")
        panel, column = ids // panel_width(), ids % panel_width()
        return self.expand_codes(*_unpacked(self.codes[panel, :, column], self.scales[panel, :, column]))

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        outputs, inputs = self._sizes
        is_ordinary = type(x) is Tensor and x.is_cpu and x.numel() > 0 and x.shape[-1:] == (inputs,)
        if not is_ordinary or torch.is_autocast_enabled("cpu") or (bias is not None and bias.shape != (outputs,)):
            return super().linear(x, bias)

        library = _library(self.format.bits)
        kernel = self._kernel_name if self.is_rounding_inputs else "linear"
        rows = (self.round_inputs(x) if kernel == "linear" else x).float().contiguous()
        num_rows = x.numel() // inputs
        padded_outputs = len(self.codes) * panel_width()
        if bias is not None:
            bias = F.pad(bias.float(), (0, padded_outputs - outputs))
        y = rows.new_empty((*x.shape[:-1], padded_outputs))
        description, *_ = self._description
        if kernel == "integer_linear":
            scratch = rows.new_empty(num_rows * (inputs + 8), dtype=torch.uint8)
            compiler.call(library.integer_linear, rows, description, bias, y, scratch, num_rows, inputs, padded_outputs)
        else:
            compiler.call(getattr(library, kernel), rows, description, bias, y, num_rows, inputs, padded_outputs)
        return y[..., :outputs].contiguous().to(x.dtype)

    def native_call(self) -> NativeCall | None:
        """How a replayed step calls the kernel from C."""
        if self.format.rounds_inputs:
            return None
        kernel = getattr(_library(self.format.bits), self._kernel_name)
        return NativeCall(kernel, self._description, len(self.codes) * panel_width())

    @property
    def input_precision(self) -> torch.dtype | None:
        return super().input_precision or (torch.float16 if self._kernel_name == "short_linear" else None)

    def round_inputs(self, x: Tensor) -> Tensor:
        """Where the format leaves the inputs alone, `short_linear` rounds each group of them to 16 bits."""
        if self.format.rounds_inputs or not self.is_rounding_inputs:
            return super().round_inputs(x)
        groups = x.float().unflatten(-1, (-1, _GROUP_STEP))
        unit = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 32767
        return ((groups / unit).round() * unit).flatten(-2).to(x.dtype)

    @cached_property
    def _kernel_name(self) -> str:
        """The fastest function of quantized.c that this processor has for the weight."""
        names = ["integer_linear"] * self.format.rounds_inputs + ["short_linear"]
        is_short = self._sizes[1] <= _MAX_INTEGER_INPUTS
        return next((name for name in names if is_short and hasattr(_library(self.format.bits), name)), "linear")

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.shape)

    @cached_property
    def _description(self) -> tuple[Tensor, ...]:
        """A `struct weight`, and then the tensors whose addresses it has."""
        sums = torch.zeros(0)
        if self.format.rounds_inputs:
            sums = self.codes.view(torch.int8).unflatten(-1, (-1, 4)).sum((1, 3)).float()
        parts = (self.codes, self.scales, sums)
        group = self._sizes[1] // self.scales.shape[1]
        return torch.tensor([*(part.data_ptr() for part in parts), group]), *parts


def pack(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight for the C kernels, or the weight itself if they cannot serve it."""
    group = weight.shape[-1] // weight.scales.shape[-2]
    if weight.dim() != 2 or weight.format.is_float or group % _GROUP_STEP or not _works(weight.format):
        return weight
    return _pack(weight)


def _pack(weight: QuantizedWeight) -> PackedQuantizedWeight:
    missing_outputs = -len(weight) % panel_width()
    words = (weight.codes.view(torch.int32), weight.scales.view(torch.int32)[..., 0])
    codes, scales = (to_panels(F.pad(part, (0, 0, 0, missing_outputs))) for part in words)
    return PackedQuantizedWeight(codes, scales, weight.format, weight.shape, weight.dtype)


def _unpacked(code_words: Tensor, scale_words: Tensor) -> tuple[Tensor, Tensor]:
    scales = scale_words.contiguous().view(torch.bfloat16).unflatten(-1, (-1, 2))
    return code_words.contiguous().view(torch.int8), scales


def _library(bits: int) -> ctypes.CDLL:
    return compiler.library("quantized.c", f"-DBITS={bits}")


def _works(format: QuantizedFormat) -> bool:
    name = f"{format.bits}-bit weights{' and inputs' * format.rounds_inputs} in C"
    return try_fast_path(name, partial(_try_kernel, format), once=True)


def _try_kernel(format: QuantizedFormat) -> None:
    outputs, inputs = 70, 160
    scattered = torch.arange(outputs * inputs).square().cos().view(outputs, inputs)
    codes = (scattered[:, : inputs * format.bits // 8] * 127).to(torch.int8)
    scales = scattered[:, :10].unflatten(1, (5, 2)).bfloat16()
    if format.rounds_inputs:
        scales = scales[:, :1] * torch.tensor([1, 0], dtype=torch.bfloat16)
    weight = QuantizedWeight(codes, scales.contiguous(), format, (outputs, inputs), torch.float32)
    for x in (scattered[:1], scattered[:7]):
        expected = weight.linear(x, scattered[:, 0])
        self_test.check_close(_pack(weight).linear(x, scattered[:, 0]), expected, 1e-4 * expected.abs().max().item())
