"""Expands FP8 weights whose size is no multiple of their blocks'.

transformers divides a weight evenly among its scales. In the format, every block has the size `weight_block_size`, and
only the last one is smaller.
"""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from omni_core.sdk import switched

_expand_whole_blocks = Fp8Dequantize._dequantize_one


def expanding_partial_blocks() -> AbstractContextManager[None]:
    """A context in which `from_pretrained` expands such weights rightly."""
    return switched(Fp8Dequantize, _dequantize_one=_expand)


def _expand(self: Fp8Dequantize, weight: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
    block = self.hf_quantizer.quantization_config.weight_block_size
    rows, columns = weight.shape[-2:]
    is_in_blocks = block and scales.shape[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if not is_in_blocks or weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):  # as with FP4 experts
        return _expand_whole_blocks(self, weight, scales, output_dtype)
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return _expand_whole_blocks(self, padded, scales, output_dtype)[..., :rows, :columns].contiguous()
