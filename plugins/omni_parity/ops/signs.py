"""A fixed pattern of signs that looks random, and is the same on every machine."""

import numpy as np
import torch

from omni_parity.ops.backend import to_device

_MIN_COUNT = 2**16
_cache: dict[torch.device, torch.Tensor] = {}  # the longest pattern that each device has needed


def fixed_signs(count: int, device: torch.device, start: int = 0) -> torch.Tensor:
    """Some values of the pattern, each 1.0 or -1.0. Do not write to the result, which is shared."""
    end = start + count
    if device not in _cache or len(_cache[device]) < end:
        signs = _hashed_signs(max(end + end // 4, _MIN_COUNT))
        # A tensor that is made in inference mode could not be used outside it.
        with torch.inference_mode(False):
            _cache[device] = to_device(torch.from_numpy(signs), device)
    return _cache[device][start:end]


def _hashed_signs(count: int) -> np.ndarray:
    """The top bit of SplitMix64 of each index. Recordings depend on these values, so no library's generator is used."""
    bits = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(63)).astype(np.float32) * 2 - 1
