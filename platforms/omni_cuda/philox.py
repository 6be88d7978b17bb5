"""What `torch.randn` gives on a GPU, computed on the host.

The GPU starts a wave of threads. In each pass, a thread turns one Philox4x32-10 block into four normal values and
writes them a wave apart. So the output, seen as [pass][lane][thread], is filled in order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from omni_core import GenerationError, NoiseSource
from omni_cuda.streams import BLOCK

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_THREADS_AT_ONCE = 16384  # their state stays in the cache


class PhiloxNoise(NoiseSource):
    def __init__(self, name: str, seed: int, capacity: int) -> None:
        self.name, self._seed, self._capacity = name, seed, capacity
        self._passes = 0  # so far: a quarter of the GPU generator's offset

    def randn(self, shape: Sequence[int], dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
        dtype = dtype or torch.float32
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise self._not_emulated(f"{dtype}, which a GPU draws in another way")
        if math.prod(shape) * dtype.itemsize > 2**31:
            raise self._not_emulated("a tensor of more than 2 GiB, which a GPU draws in pieces")
        return super().randn(shape, dtype, device)

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        flat = values.view(-1).numpy()
        wave = min(self._capacity, math.ceil(flat.size / BLOCK) * BLOCK)
        for start in range(0, flat.size, 4 * wave or 1):
            lanes = [flat[start + lane * wave :][:wave] for lane in range(4)]  # the last ones may be short, or empty
            for first in range(0, len(lanes[0]), _THREADS_AT_ONCE):
                parts = [lane[first : first + _THREADS_AT_ONCE] for lane in lanes]
                words = philox(self._seed, self._passes, np.arange(first, first + len(parts[0]), dtype=np.uint64))
                _box_muller(*words[:2], *parts[:2])
                _box_muller(*words[2:], *parts[2:])
            self._passes += 1
        return values

    def _not_emulated(self, what: str) -> GenerationError:
        return GenerationError(f"the noise stream {self.name!r} does not cover {what}; use generator_device='host'")


def philox(key: int, position: int, threads: np.ndarray) -> list[np.ndarray]:
    """The four 32-bit words of each thread's block, held in 64 bits. The counter is (position, thread)."""
    c0, c1 = (np.full_like(threads, half) for half in (position & _WORD, position >> 32))
    c2, c3 = threads & _WORD, threads >> 32
    for turn in range(10):
        c0 *= _MULTIPLIERS[0]
        c2 *= _MULTIPLIERS[1]
        c1 ^= c2 >> 32
        c1 ^= (key + turn * _KEY_STEPS[0]) & _WORD
        c3 ^= c0 >> 32
        c3 ^= ((key >> 32) + turn * _KEY_STEPS[1]) & _WORD
        c0 &= _WORD
        c2 &= _WORD
        c0, c1, c2, c3 = c1, c2, c3, c0
    return [c0, c1, c2, c3]


def _box_muller(x: np.ndarray, y: np.ndarray, sines: np.ndarray, cosines: np.ndarray) -> None:
    u, v = (word[: len(sines)].view(np.int64).astype(np.float32) * 2.0**-32 + 2.0**-33 for word in (x, y))
    radius, angle = np.sqrt(-2 * np.log(u)), 2 * math.pi * v
    np.multiply(radius, np.sin(angle), out=sines)
    np.multiply(radius[: len(cosines)], np.cos(angle[: len(cosines)]), out=cosines)
