"""Turns the recorded calls of a step into instructions for `csrc/replay.c`, so that a run of them is one call of C.

Only ops with one correctly rounded answer are translated, and the tuned linear layers. So a replayed step has the bits
of the model's own pass. Sums and functions such as `exp` stay with torch, whose order and polynomials are its own.
"""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core.sdk import try_fast_path
from omni_cpu.kernels import compiler, self_test
from omni_cpu.kernels.quantized import PackedQuantizedWeight
from omni_cpu.replay.recorded_call import RecordedCall
from omni_cpu.tuned_weight import TunedWeight

aten = torch.ops.aten
_AXES = 5  # `AXES` in replay.c
_MOST_ELEMENTS = 2**17  # torch's threads are faster for a larger tensor


class _Opcode(IntEnum):
    """`enum opcode` in replay.c."""

    COPY = 0
    NEGATE = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    INVERSE_ROOT = 6
    WRITE_ROWS = 7
    LINEAR = 8


_UNARY_OPS = {
    aten.clone.default: _Opcode.COPY,
    aten._to_copy.default: _Opcode.COPY,
    aten.neg.default: _Opcode.NEGATE,
    aten.rsqrt.default: _Opcode.INVERSE_ROOT,
}
_BINARY_OPS = {
    aten.add.Tensor: _Opcode.ADD,
    aten.sub.Tensor: _Opcode.SUBTRACT,
    aten.mul.Tensor: _Opcode.MULTIPLY,
    aten.div.Tensor: _Opcode.DIVIDE,
}


class _Instruction(NamedTuple):
    words: list[int]  # a `struct instruction`
    tensors: tuple[Tensor | None, ...]  # those whose addresses it has, which must stay alive


def fuse(calls: Sequence[RecordedCall]) -> list[Callable[[], object]]:
    """Return functions that, called in order, do what these calls do, with the same bits and faster."""
    if not _works():
        return [call.run for call in calls]
    functions: list[Callable[[], object]] = []
    translations = [(call, _translate(call)) for call in calls]
    for is_translated, run_of_calls in groupby(translations, key=lambda pair: bool(pair[1])):
        if is_translated:
            functions.append(_Program([each for _, instructions in run_of_calls for each in instructions]))
        else:
            functions += [call.run for call, _ in run_of_calls]
    return functions


class _Program:
    """Instructions that run from one call."""

    def __init__(self, instructions: list[_Instruction]) -> None:
        self._instructions = instructions
        self._table = np.array([instruction.words for instruction in instructions], dtype=np.int64)
        self._arguments = (self._table.ctypes.data, len(instructions))
        self._function = _function()

    def __call__(self) -> None:
        if self._function(*self._arguments, torch.get_num_threads()):
            raise IndexError("index_copy_ got an index that is out of range")


def _translate(call: RecordedCall) -> list[_Instruction]:
    """The instructions that do what a call does, or none if it must stay with torch."""
    op, args = call.op, call.args
    if op is F.linear and not call.kwargs:
        return _linear(call.outputs[0], *args)
    if op is aten.index_copy_.default:
        return _write_rows(*args)
    if len(call.outputs) != 1 or call.kwargs.keys() - {"memory_format", "dtype", "device", "layout"}:
        return []
    [out] = call.outputs
    if op in _UNARY_OPS:
        return _elementwise(_UNARY_OPS[op], out, args[0], args[0])
    if op in _BINARY_OPS and len(args) == 2:
        return _elementwise(_BINARY_OPS[op], out, *args)
    if op is aten.pow.Tensor_Scalar and args[1] == 2:
        return _elementwise(_Opcode.MULTIPLY, out, args[0], args[0])
    if op is aten.cat.default:
        return _concatenation(out, *args)
    return []


def _elementwise(opcode: _Opcode, out: Tensor, a: Tensor, b: Tensor | float) -> list[_Instruction]:
    if out.dtype is torch.bfloat16 and not (isinstance(b, Tensor) and a.dim() and b.dim()):
        return []  # torch rounds a lone number for some ops, and not for others
    if isinstance(b, int | float):
        b = torch.tensor(b, dtype=torch.float64).float()
    if not _are_plain_floats(out, a, b) or out.dim() > _AXES or out.numel() > _MOST_ELEMENTS:
        return []
    shape = _padded(out.shape, 1)
    strides = [stride for tensor in (out, a, b) for stride in _broadcast_strides(tensor)]
    addresses = [tensor.data_ptr() for tensor in (out, a, b)]
    return [_Instruction([_first_word(opcode, out, a, b), *addresses, 0, 0, *shape, *strides], (out, a, b))]


def _first_word(opcode: _Opcode, *tensors: Tensor) -> int:
    """An instruction's `opcode` and its `halved`."""
    return opcode + sum(1 << (32 + index) for index, tensor in enumerate(tensors) if tensor.dtype is torch.bfloat16)


def _concatenation(out: Tensor, parts: Sequence[Tensor], axis: int = 0) -> list[_Instruction]:
    if any(part.dim() != out.dim() or not part.numel() for part in parts):
        return []
    targets = out.split([part.shape[axis] for part in parts], axis)
    copies = [_elementwise(_Opcode.COPY, target, part, part) for target, part in zip(targets, parts, strict=True)]
    return [instruction for [instruction] in copies] if all(copies) else []


def _write_rows(store: Tensor, axis: int, indices: Tensor, rows: Tensor) -> list[_Instruction]:
    has_plain_indices = indices.dtype == torch.int64 and indices.dim() == 1 and indices.is_contiguous()
    if axis != 0 or not has_plain_indices or not _are_plain_floats(store, rows) or not 2 <= rows.dim() <= _AXES:
        return []
    # The rows are the first axis, and the others are counted from the last.
    shape = [len(rows), *_padded(rows.shape[1:], 1)[1:]]
    store_strides = [store.stride(0), *_padded(store.stride()[1:], 0)[1:]]
    row_strides = [rows.stride(0), *_padded(rows.stride()[1:], 0)[1:]]
    addresses = [store.data_ptr(), rows.data_ptr(), rows.data_ptr(), indices.data_ptr()]
    words = [
        _first_word(_Opcode.WRITE_ROWS, store, rows, rows),
        *addresses,
        len(store),
        *shape,
        *store_strides,
        *row_strides,
        *row_strides,
    ]
    return [_Instruction(words, (store, indices, rows))]


def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[_Instruction]:
    native = weight.native_call() if isinstance(weight, TunedWeight | PackedQuantizedWeight) else None
    tensors = [out, x] if bias is None else [out, x, bias]
    if native is None or not _are_plain_floats(*tensors) or not all(tensor.is_contiguous() for tensor in tensors):
        return []
    if bias is not None and bias.shape != out.shape[-1:]:
        return []
    if native.padded_outputs != out.shape[-1] or any(tensor.dtype is torch.bfloat16 for tensor in tensors):
        return _linear_through_copies(out, x, weight, bias, native.padded_outputs)
    kernel = ctypes.cast(native.function, ctypes.c_void_p).value  # type: ignore[arg-type]
    assert kernel is not None
    bias_address = 0 if bias is None else bias.data_ptr()
    addresses = [out.data_ptr(), x.data_ptr(), native.tensors[0].data_ptr(), bias_address, kernel]
    sizes = [x.numel() // x.shape[-1], x.shape[-1], out.shape[-1]]
    unused = [0] * (4 * _AXES - len(sizes))
    return [_Instruction([_Opcode.LINEAR, *addresses, *sizes, *unused], (out, x, bias, *native.tensors))]


def _linear_through_copies(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, width: int
) -> list[_Instruction]:
    """The kernel reads and writes float32, and whole panels of outputs, which make `width` in all."""
    wide_out, wide_x = (
        each.new_empty(shape, dtype=torch.float32) for each, shape in ((out, (*out.shape[:-1], width)), (x, x.shape))
    )
    wide_bias = None if bias is None else wide_out.new_zeros(width)
    result = wide_out[..., : out.shape[-1]]
    parts = [_elementwise(_Opcode.COPY, wide_x, x, x)]
    if bias is not None and wide_bias is not None:
        parts.append(_elementwise(_Opcode.COPY, wide_bias[: len(bias)], bias, bias))
    parts += [_linear(wide_out, wide_x, weight, wide_bias), _elementwise(_Opcode.COPY, out, result, result)]
    return [instruction for part in parts for instruction in part] if all(parts) else []


def _are_plain_floats(*tensors: Tensor) -> bool:
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return False
    return all(
        tensor.dtype in (torch.float32, torch.bfloat16) and tensor.is_cpu and tensor.numel() for tensor in tensors
    )


def _broadcast_strides(tensor: Tensor) -> list[int]:
    return _padded([stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)], 0)


def _padded(values: Sequence[int], filler: int) -> list[int]:
    """Put the filler before the values, to make one for each axis."""
    return [filler] * (_AXES - len(values)) + list(values)


@cache
def _function() -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
    return signature(("run", compiler.library("replay.c", "-fno-math-errno")))


def _works() -> bool:
    return try_fast_path("fused small ops", _try_kernel, once=True)


def _try_kernel() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        a, b = torch.arange(2 * 3 * 37).square().cos().add(2).view(2, 3, 37).to(dtype)
        out = torch.empty_like(a)
        for op, opcode in (_UNARY_OPS | _BINARY_OPS).items():
            _Program(_elementwise(opcode, out, a, b[:, :1]))()
            self_test.check_close(out, op(a) if op in _UNARY_OPS else op(a, b[:, :1]), 8 * torch.finfo(dtype).eps)
