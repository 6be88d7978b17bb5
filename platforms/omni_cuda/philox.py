"""Computes on the host what `torch.randn` gives on a GPU.

The GPU starts a wave of threads: one for each value, up to as many as it can hold. In each pass, every thread turns
one block of the Philox4x32-10 generator into four normal values, and writes them a wave apart. So the output, seen as
[pass][lane][thread] with four lanes, is filled in order.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from omni_core import GenerationError, NoiseSource
from omni_cuda.cards import THREADS_PER_BLOCK, Card

# The constants of Philox4x32-10.
_ROUNDS = 10
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

_LOW_32_BITS = 0xFFFFFFFF
_LANES = 4
_THREADS_AT_ONCE = 16384  # few enough for their state to stay in the processor's cache


class PhiloxNoise(NoiseSource):
    """The normal values that one model of GPU draws from a seed."""

    def __init__(self, card: Card, seed: int) -> None:
        self.name = card.stream_name
        self._seed = seed
        self._largest_wave = card.multiprocessors * card.threads_per_multiprocessor
        self._passes_done = 0  # a quarter of the offset of the GPU's generator

    def randn(
        self, shape: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> torch.Tensor:
        dtype = dtype or torch.float32
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise self._not_emulated(f"{dtype}, which a GPU draws in another way")
        if math.prod(shape) * dtype.itemsize > 2**31:
            raise self._not_emulated("a tensor of more than 2 GiB, which a GPU draws in pieces")
        return super().randn(shape, dtype, device)

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        flat = values.view(-1).numpy()
        if not flat.size:
            return values
        blocks = math.ceil(flat.size / THREADS_PER_BLOCK)
        wave = min(blocks * THREADS_PER_BLOCK, self._largest_wave)
        for start in range(0, flat.size, _LANES * wave):
            self._fill_pass(flat[start:], wave)
            self._passes_done += 1
        return values

    def _fill_pass(self, out: np.ndarray, wave: int) -> None:
        """Write the values of one pass to the start of `out`. In the last pass, some lanes may be short or empty."""
        lanes = [out[lane * wave : (lane + 1) * wave] for lane in range(_LANES)]
        for first in range(0, len(lanes[0]), _THREADS_AT_ONCE):
            parts = [lane[first : first + _THREADS_AT_ONCE] for lane in lanes]
            threads = np.arange(first, first + len(parts[0]), dtype=np.uint64)
            words = philox(self._seed, self._passes_done, threads)
            _box_muller(words[0], words[1], sines=parts[0], cosines=parts[1])
            _box_muller(words[2], words[3], sines=parts[2], cosines=parts[3])

    def _not_emulated(self, what: str) -> GenerationError:
        return GenerationError(f"the noise stream {self.name!r} does not cover {what}; use generator_device='host'")


def philox(key: int, position: int, threads: np.ndarray) -> list[np.ndarray]:
    """The four 32-bit words of each thread's Philox block. The counter is the position and the thread's number.

    Each word is held in 64 bits, which leaves room for the upper half of a product.
    """
    c0 = np.full_like(threads, position & _LOW_32_BITS)
    c1 = np.full_like(threads, position >> 32)
    c2 = threads & _LOW_32_BITS
    c3 = threads >> 32
    for round_number in range(_ROUNDS):
        key_low = (key + round_number * _KEY_STEPS[0]) & _LOW_32_BITS
        key_high = ((key >> 32) + round_number * _KEY_STEPS[1]) & _LOW_32_BITS
        c0 *= _MULTIPLIERS[0]
        c2 *= _MULTIPLIERS[1]
        c1 ^= c2 >> 32
        c1 ^= key_low
        c3 ^= c0 >> 32
        c3 ^= key_high
        c0 &= _LOW_32_BITS
        c2 &= _LOW_32_BITS
        c0, c1, c2, c3 = c1, c2, c3, c0  # a round ends by rotating the words
    return [c0, c1, c2, c3]


def _box_muller(first_words: np.ndarray, second_words: np.ndarray, sines: np.ndarray, cosines: np.ndarray) -> None:
    """Fill `sines` and `cosines` with normal values, one of each from a pair of words. `cosines` may be the shorter."""
    radius = np.sqrt(-2 * np.log(_to_uniform(first_words[: len(sines)])))
    angle = 2 * math.pi * _to_uniform(second_words[: len(sines)])
    np.multiply(radius, np.sin(angle), out=sines)
    np.multiply(radius[: len(cosines)], np.cos(angle[: len(cosines)]), out=cosines)


def _to_uniform(words: np.ndarray) -> np.ndarray:
    """Float32 values in (0, 1], rounded as on the GPU."""
    return words.view(np.int64).astype(np.float32) * 2.0**-32 + 2.0**-33
