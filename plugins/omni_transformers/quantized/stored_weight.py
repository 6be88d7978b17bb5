"""A quantised weight on its way from a checkpoint into a model.

transformers stacks, joins and reorders a checkpoint's tensors to suit the model. Whatever only moves whole rows is done
to the codes and the scales. Any other op gets the float values, so that weight ends up expanded.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from omni_core.sdk import QuantizedFormat, QuantizedWeight

aten = torch.ops.aten
_JOINS = (aten.cat.default, aten.stack.default)
_ALONG_ONE_AXIS = (aten.slice.Tensor, aten.select.int, aten.unsqueeze.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class StoredWeight(QuantizedWeight):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        moved = None if kwargs else _move_rows(op, *args)
        return super().__torch_dispatch__(op, types, args, kwargs) if moved is None else moved


def stored_weight(codes: Tensor, scales: Tensor, offsets: Tensor | None, format: QuantizedFormat) -> StoredWeight:
    """`codes` are int8, one to a value. `scales` and `offsets` are [..., outputs, groups]."""
    if format.bits == 4:
        codes = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return from_bytes(codes, scales, offsets, format)


def from_bytes(codes: Tensor, scales: Tensor, offsets: Tensor | None, format: QuantizedFormat) -> StoredWeight:
    """The same for codes that are packed as `QuantizedWeight` has them."""
    if offsets is None or not offsets.any():
        offsets = torch.zeros_like(scales)
    return _assemble(codes.view(torch.int8), torch.stack([scales, offsets], dim=-1), format, torch.float32)


def scales_by_row(scales: Tensor, shape: tuple[int, ...], block: tuple[int, ...] | None) -> Tensor:
    """Repeat the scales of a weight's blocks for each of its rows. The last block of an axis may be smaller."""
    *leading, rows, columns = shape
    scales = scales.reshape(*leading, -1, 1) if scales.dim() < len(shape) else scales
    grid = scales.shape[-2:]
    if not block or grid != (-(-rows // block[0]), -(-columns // block[1])):
        block = (rows // grid[0], columns // grid[1])
    group = columns if grid[1] == 1 else gcd(block[1], columns)
    return scales[..., torch.arange(rows) // block[0], :][..., torch.arange(0, columns, group) // block[1]]


def _assemble(codes: Tensor, scales: Tensor, format: QuantizedFormat, dtype: torch.dtype) -> StoredWeight:
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // format.bits)
    return StoredWeight(codes.contiguous(), scales.contiguous(), format, shape, dtype)


def _move_rows(op: Any, source: Any, *others: Any) -> StoredWeight | None:
    weights = source if op in _JOINS else [source]
    if not all(isinstance(weight, StoredWeight) for weight in weights):
        return None
    first = weights[0]
    if op in _JOINS or op in _ALONG_ONE_AXIS:
        num_axes = first.dim() + (op in (aten.stack.default, aten.unsqueeze.default))
        axis = (others[0] if others else 0) % num_axes
        if axis == num_axes - 1 or len({(weight.format, weight.group_size) for weight in weights}) > 1:
            return None
        if op is aten.select.int and num_axes == 2:
            return None
        parts = [[weight.codes for weight in weights], [weight.scales for weight in weights]]
        codes, scales = (op(each if op in _JOINS else each[0], axis, *others[1:]) for each in parts)
    elif op is aten.index.Tensor and len(others[0]) == 1:
        codes, scales = op(first.codes, *others), op(first.scales, *others)
    elif op in _RESHAPES and others[0][-1] == first.shape[-1] and len(others[0]) > 1:
        codes = first.codes.view(*others[0][:-1], first.codes.shape[-1])
        scales = first.scales.view(*others[0][:-1], *first.scales.shape[-2:])
    else:
        return None
    return _assemble(codes, scales, first.format, first.dtype)
