"""The float8 format E4M3 in plain ops, for devices that lack the dtype. It has 4 bits of exponent and 3 of fraction."""

import torch
from torch import Tensor

LARGEST = 448.0
_SMALLEST_NORMAL = 2.0**-6


def values_of(codes: Tensor) -> Tensor:
    """The float32 values of codes that are held in int8."""
    # Shifted, a code is the float16 of a 256th of its value, once the copy of its sign is cleared.
    return ((codes.to(torch.int16) << 7) & ~0x4000).view(torch.float16).float() * 256


def values_of_float4(codes: Tensor) -> Tensor:
    """The same for codes of E2M1, whose signs have been extended. Each is the float8 of a 64th of its value."""
    return values_of((codes << 2) & ~0x60) * 64


def nearest(x: Tensor) -> Tensor:
    """Round values of float32, which are at most `LARGEST` in size, as a cast to float8 does."""
    step = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min(_SMALLEST_NORMAL) / 8
    return (x / step).round() * step
