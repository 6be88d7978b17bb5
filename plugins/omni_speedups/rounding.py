"""Rounds a float weight to the nearest codes."""

import torch
from torch import Tensor

from omni_core.sdk import QuantizedFormat, QuantizedWeight

GROUP = 32  # inputs that share a scale and an offset
_ROWS_AT_ONCE = 1024  # so that a large weight needs little memory beside itself


def quantize(weight: Tensor, format: QuantizedFormat) -> QuantizedWeight:
    """Round a weight to a format. The size of its last axis must be a multiple of `GROUP`."""
    round_rows = _round_to_float8 if format.is_float else _round_whole_rows if format.rounds_inputs else _round_groups
    parts = [round_rows(rows.float(), format.bits) for rows in weight.detach().flatten(0, -2).split(_ROWS_AT_ONCE)]
    codes, scales = (torch.cat(pieces).unflatten(0, weight.shape[:-1]) for pieces in zip(*parts, strict=True))
    return QuantizedWeight(codes, scales, format, weight.shape, weight.dtype)


def _round_whole_rows(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    scale = _stored_scale(rows.abs().amax(-1, keepdim=True) / 127)
    codes = (rows / scale).round().clamp(-127, 127).to(torch.int8)
    return codes, torch.stack([scale, torch.zeros_like(scale)], dim=-1).bfloat16()


def _round_to_float8(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    scale = _stored_scale(rows.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max)
    codes = (rows / scale).to(torch.float8_e4m3fn).view(torch.int8)
    return codes, torch.stack([scale, torch.zeros_like(scale)], dim=-1).bfloat16()


def _round_groups(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    groups = rows.unflatten(-1, (-1, GROUP))
    lowest = groups.amin(-1, keepdim=True)
    half = 2 ** (bits - 1)
    scale = _stored_scale((groups.amax(-1, keepdim=True) - lowest) / (2 * half - 1))
    offset = (lowest + half * scale).bfloat16().float()
    codes = ((groups - offset) / scale).round().clamp(-half, half - 1).flatten(-2).to(torch.int8)
    if bits == 4:
        codes = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
    return codes, torch.cat([scale, offset], dim=-1).bfloat16()


def _stored_scale(scale: Tensor) -> Tensor:
    """The scale as bfloat16 will hold it, rounded up so that the codes still reach every value."""
    return (scale.clamp_min(1e-30) * (1 + 2**-8)).bfloat16().float()
