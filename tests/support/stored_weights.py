"""Random quantised weights of the forms that checkpoints have."""

import torch

from omni_core.sdk import QuantizedFormat, QuantizedWeight

# The format, the inputs that share a scale, and the scales' dtype.
STORED = {
    "awq": (QuantizedFormat(4), 128, torch.float32),
    "q8_0": (QuantizedFormat(8), 32, torch.float16),
    "fp8": (QuantizedFormat(8, is_float=True), 128, torch.float32),
    "mxfp4": (QuantizedFormat(4, is_float=True), 32, torch.bfloat16),
}


def random_weight(name, shape):
    """Its codes take every value, and some of its scales are subnormal in float16."""
    torch.manual_seed(0)
    format, group, dtype = STORED[name]
    codes = torch.randint(-128, 128, (*shape[:-1], shape[-1] * format.bits // 8), dtype=torch.int8)
    scales = torch.randn(*shape[:-1], shape[-1] // group, 2) ** 5 / 2 ** (format.bits + 4)
    if format.is_float:
        scales[..., 1] = 0
    return QuantizedWeight(codes, scales.to(dtype), format, shape, torch.float32)
