"""The form in which a quantised weight passes from a transform to a platform.

A weight is divided into groups of neighbouring inputs. Each value is `code * scale + offset`, with a small signed
integer or float for the code, and the scale and the offset of its group. Any device can compute that. A platform's
`tune` may replace the weight with a subclass that has a faster `linear`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from omni_core.kernels import float8

aten = torch.ops.aten
_INPUT_STEPS = 255  # between the smallest and the largest value of a rounded row of inputs
# A product with no kernel turns a weight into floats in so many parts, unless those would be smaller than this.
_NUM_PARTS = 8
_SMALLEST_PART = 2**20
_may_round_inputs = ContextVar("may_round_inputs", default=True)


class QuantizedFormat(NamedTuple):
    """How the codes of a `QuantizedWeight` are to be read and used."""

    bits: int  # 8, or 4 for two codes in a byte, with the first in the lower half
    # Whether a linear layer also rounds each row of its input to 8 bits, so that 8-bit kernels can compute it.
    # Such a weight has 8 bits, one group for each output, and offsets of zero.
    rounds_inputs: bool = False
    # Whether the codes, and any rounded inputs, are floats: E4M3 in 8 bits, and E2M1 in 4. The offsets are then zero.
    is_float: bool = False


class QuantizedWeight(Tensor):
    """Stands in for a float weight whose last axis is its inputs. An op that it does not know gets the float values."""

    codes: Tensor  # int8, [..., outputs, inputs * bits / 8]
    scales: Tensor  # [..., outputs, groups, 2]: the scale and the offset, in bfloat16 or as a checkpoint needs
    format: QuantizedFormat

    def __new__(cls, codes: Tensor, scales: Tensor, format: QuantizedFormat, shape: Any, dtype: torch.dtype) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, format: QuantizedFormat, shape: Any, dtype: torch.dtype) -> None:
        self.codes = codes
        self.scales = scales
        self.format = format

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.format})"

    @cached_property
    def experts(self) -> list[QuantizedWeight]:
        """The matrices of a weight that has three axes."""
        pairs = zip(self.codes, self.scales, strict=True)
        return [type(self)(codes, scales, self.format, self.shape[1:], self.dtype) for codes, scales in pairs]

    @property
    def group_size(self) -> int:
        """How many inputs share a scale, in the layout that this class describes."""
        return self.shape[-1] // self.scales.shape[-2]

    # A subclass that has its own layout overrides these four.

    def untuned(self) -> QuantizedWeight:
        """The same weight in the layout that this class describes."""
        return self

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.untuned()
        x = self.round_inputs(x)
        height = max(_SMALLEST_PART // self.shape[-1], -(-len(self) // _NUM_PARTS))
        parts = []
        for start in range(0, len(self), height):
            outputs = slice(start, start + height)
            values = self.expand_codes(weight.codes[outputs], weight.scales[outputs])
            parts.append(F.linear(x, values, None if bias is None else bias[outputs]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        """The float values of some outputs, as an embedding reads them."""
        return self.expand_codes(self.codes[ids], self.scales[ids])

    def dequantize(self) -> Tensor:
        weight = self.untuned()
        return self.expand_codes(weight.codes, weight.scales)

    def expand_codes(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The float values of any rows of the codes, given the same rows of the scales."""
        if self.format.bits == 4:
            codes = torch.stack([(codes << 4) >> 4, codes >> 4], dim=-1).flatten(-2)
        if self.format.is_float:
            codes = float8.values_of(codes) if self.format.bits == 8 else float8.values_of_float4(codes)
        groups = codes.unflatten(-1, (scales.shape[-2], -1)).float()
        scales = scales.float()
        return (groups * scales[..., :1] + scales[..., 1:]).flatten(-2).to(self.dtype)

    # Rounding a linear layer's inputs

    @property
    def input_precision(self) -> torch.dtype | None:
        """If this weight's products round their inputs: the dtype by which a trial judges what follows from that."""
        return torch.bfloat16 if self.format.rounds_inputs else None

    @property
    def is_rounding_inputs(self) -> bool:
        return self.input_precision is not None and (torch.compiler.is_compiling() or _may_round_inputs.get())

    def round_inputs(self, x: Tensor) -> Tensor:
        """The values that a linear layer with this weight really multiplies by it."""
        if not self.is_rounding_inputs:
            return x
        if self.format.is_float:
            scale = self.float8_scales(x)
            return (float8.nearest(x.float() * scale.reciprocal()) * scale).to(x.dtype)
        codes, step, lowest = self.input_codes(x)
        return (codes * step + lowest).to(x.dtype)

    @staticmethod
    def float8_scales(x: Tensor) -> Tensor:
        """The float32 that each row is divided by, so that its largest value is the largest float8."""
        return x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) * (1 / float8.LARGEST)

    @staticmethod
    def input_codes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Codes from 0 to 255 in float32, and each row's step and lowest value. No row depends on another."""
        x = x.float()
        lowest = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - lowest).clamp_min(1e-30) / _INPUT_STEPS
        return ((x - lowest) * step.reciprocal()).round(), step, lowest

    @staticmethod
    def precision_of(module: torch.nn.Module, dtype: torch.dtype) -> torch.dtype:
        """The dtype by which a trial judges a module in `dtype`. Rounded inputs magnify any small difference."""
        rounded = [weight.input_precision for weight in module.parameters() if isinstance(weight, QuantizedWeight)]
        return max([dtype, *filter(None, rounded)], key=lambda each: torch.finfo(each).eps)

    @staticmethod
    @contextmanager
    def without_input_rounding() -> Iterator[None]:
        """Turn off the rounding of inputs, which would magnify the tiny differences between two ways in a trial."""
        token = _may_round_inputs.set(False)
        try:
            yield
        finally:
            _may_round_inputs.reset(token)

    # What torch asks of a tensor that wraps others

    def __tensor_flatten__(self) -> tuple[list[str], tuple[QuantizedFormat, torch.dtype]]:
        return ["codes", "scales"], (self.format, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> Self:
        format, dtype = context
        return cls(inner["codes"], inner["scales"], format, shape, dtype)

    @classmethod
    def __torch_function__(cls, op: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is F.linear and len(args) >= 2 and isinstance(args[1], QuantizedWeight):
            return args[1].linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if op is F.embedding and isinstance(args[1], QuantizedWeight) and kwargs.get("max_norm") is None:
            return args[1].rows(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        weight = args[0]
        if isinstance(weight, QuantizedWeight):
            if op in (aten.detach.default, aten.alias.default):
                return cls(weight.codes, weight.scales, weight.format, weight.shape, weight.dtype)
            if op is aten._to_copy.default:
                return weight._converted(kwargs.get("device"), kwargs.get("dtype"), kwargs.get("non_blocking", False))
            if op is aten.select.int and args[1] == 0 and weight.dim() > 2:  # one of a layer's experts
                return cls(weight.codes[args[2]], weight.scales[args[2]], weight.format, weight.shape[1:], weight.dtype)
            if op is aten.index_select.default and args[1] == 0:
                return weight.rows(args[2])
            if op._schema.is_mutable:
                raise RuntimeError(f"{op} cannot change a quantised weight; exempt its module from quantisation")
        args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
        return op(*args, **kwargs)

    def _converted(self, device: torch.device | None, dtype: torch.dtype | None, non_blocking: bool) -> QuantizedWeight:
        weight = self.untuned()
        codes, scales = (part.to(device=device, non_blocking=non_blocking) for part in (weight.codes, weight.scales))
        return type(weight)(codes, scales, self.format, self.shape, dtype or self.dtype)
