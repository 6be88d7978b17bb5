"""A quantised weight in the layout of `csrc/quantized.c`, whose kernels read the codes without expanding them first."""

import ctypes
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.sdk import QuantizedFormat, QuantizedWeight, try_fast_path
from omni_cpu.kernels import compiler, self_test
from omni_cpu.kernels.native import NativeCall, panel_width

_GROUP_STEP = 32  # `STEP` in quantized.c
_MAX_INTEGER_INPUTS = 2**16  # a longer sum of byte products could overflow


class PackedQuantizedWeight(QuantizedWeight):
    """A quantised weight for the C kernels. Its `codes` and `scales` are words of 32 bits, in panels of outputs.

    The scales keep their dtype, so there are two to a word unless they are float32.
    """

    def untuned(self) -> QuantizedWeight:
        rows = [words.mT.flatten(-3, -2)[..., : self.shape[-2], :] for words in (self.codes, self._words)]
        return QuantizedWeight(*self._unpacked(*rows), self.format, self.shape, self.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        if self.dim() > 2:
            return self.untuned().rows(ids)
        if ids.numel() and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError("index out of range in self")
        panel, column = ids // panel_width(), ids % panel_width()
        return self.expand_codes(*self._unpacked(self.codes[panel, :, column], self._words[panel, :, column]))

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        outputs, inputs = self._sizes
        is_ordinary = type(x) is Tensor and x.is_cpu and x.numel() > 0 and x.shape[-1:] == (inputs,)
        if not is_ordinary or torch.is_autocast_enabled("cpu") or (bias is not None and bias.shape != (outputs,)):
            return super().linear(x, bias)

        library = self._library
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
        kernel = getattr(self._library, self._kernel_name)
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

    def _unpacked(self, code_words: Tensor, scale_words: Tensor) -> tuple[Tensor, Tensor]:
        scales = scale_words.contiguous().view(self.scales.dtype).unflatten(-1, (-1, 2))
        return code_words.contiguous().view(torch.int8), scales

    @property
    def _words(self) -> Tensor:
        return self.scales.view(torch.int32)

    @cached_property
    def _library(self) -> ctypes.CDLL:
        dtype = self.scales.dtype
        codes = (f"-DBITS={self.format.bits}", f"-DFLOAT_CODES={self.format.is_float:d}")
        scales = (f"-DSCALE_BITS={8 * dtype.itemsize}", f"-DHALF_SCALES={dtype is torch.float16:d}")
        return compiler.library("quantized.c", *codes, *scales)

    @cached_property
    def _kernel_name(self) -> str:
        """The fastest function of quantized.c that this processor has for the weight."""
        names = ["integer_linear"] * self.format.rounds_inputs + ["short_linear"]
        is_short = self._sizes[-1] <= _MAX_INTEGER_INPUTS
        return next((name for name in names if is_short and hasattr(self._library, name)), "linear")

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
        group = self._sizes[1] * self.scales.element_size() // 2 // self.scales.shape[1]
        return torch.tensor([*(part.data_ptr() for part in parts), group]), *parts


def pack(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight for the C kernels, or the weight itself if they cannot serve it."""
    if weight.group_size % _GROUP_STEP or not _works(weight.format, weight.scales.dtype):
        return weight
    return _pack(weight)


def _pack(weight: QuantizedWeight) -> PackedQuantizedWeight:
    def in_panels(values: Tensor) -> Tensor:
        words = F.pad(values.view(torch.int32), (0, 0, 0, -weight.shape[-2] % panel_width()))
        return words.unflatten(-2, (-1, panel_width())).mT.contiguous()

    scales = in_panels(weight.scales.flatten(-2)).view(weight.scales.dtype)
    return PackedQuantizedWeight(in_panels(weight.codes), scales, weight.format, weight.shape, weight.dtype)


def _works(format: QuantizedFormat, scale_dtype: torch.dtype) -> bool:
    name = f"{format.bits}-bit{' float' * format.is_float} weights{' and inputs' * format.rounds_inputs} in C"
    if scale_dtype is not torch.bfloat16:
        name += f", with scales of {scale_dtype}"
    return try_fast_path(name, partial(_try_kernel, format, scale_dtype), once=True)


def _try_kernel(format: QuantizedFormat, scale_dtype: torch.dtype) -> None:
    outputs, inputs = 70, 160
    scattered = torch.arange(outputs * inputs).square().cos().view(outputs, inputs)
    codes = (scattered[:, : inputs * format.bits // 8] * 127).to(torch.int8)
    scales = scattered[:, :10].unflatten(1, (5, 2)).to(scale_dtype)
    if format.rounds_inputs:
        scales = scales[:, :1] * torch.tensor([1, 0], dtype=scale_dtype)
    weight = QuantizedWeight(codes, scales.contiguous(), format, (outputs, inputs), torch.float32)
    for x in (scattered[:1], scattered[:7]):
        expected = weight.linear(x, scattered[:, 0])
        self_test.check_close(_pack(weight).linear(x, scattered[:, 0]), expected, 1e-4 * expected.abs().max().item())
