"""The `portable` noise stream: a hash of the seed and a counter, which any device computes with integer ops.

Draw number `d` of a seed has two 32-bit keys, the BLAKE2b hash of "SEED D". Word `i` of that draw is
`mix(mix(i ^ first key) ^ second key)`. A word's upper 23 bits `b` stand for the uniform value `(b + 0.5) / 2**23`.
Results depend on this definition, so it never changes.
"""

import hashlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.noise import NoiseSource

_WORD_MASK = 2**32 - 1
# The constants of a mixer that Chris Wellons' hash-prospector found. Each is below 2**31, so no product leaves int64.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


class PortableNoise(NoiseSource):
    """One seed's stream. Its integers are the same on every device, and its values the same up to rounding."""

    name = "portable"
    # To sample a token, one draw has a value for each such block of the vocabulary, and then for each token of a block.
    tokens_per_block = 256

    def __init__(self, seed: int, device: torch.device) -> None:
        self._hash_of_seed = hashlib.blake2b(f"{seed} ".encode(), digest_size=8)
        self._device = device
        self._num_draws = 0

    def next_keys(self) -> tuple[int, int]:
        """Use up one draw, and return its keys. `uniform_rows` computes the draws of many sources at once."""
        hasher = self._hash_of_seed.copy()
        hasher.update(b"%d" % self._num_draws)
        self._num_draws += 1
        return struct.unpack("<II", hasher.digest())

    @staticmethod
    def uniform_rows(keys: Tensor, count: int) -> Tensor:
        """For each row of two keys in int64, the first `count` values of that draw. They lie strictly within 0 to 1."""
        if keys.is_cpu:  # NumPy has words of 32 bits, with which this is several times as fast
            bits = _uniform_bits(np.arange(count, dtype=np.uint32), keys.numpy().astype(np.uint32))
            bits = torch.from_numpy(bits.view(np.int32))
        else:
            bits = _uniform_bits(torch.arange(count, device=keys.device), keys)
        return (bits.float() + 0.5) * 2.0**-23

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        """Turn each two neighbouring uniform values into one normal value, by the Box-Muller transform."""
        pairs = self._uniform(2 * math.prod(shape)).view(-1, 2)
        radius = (-2 * pairs[:, 0].log()).sqrt()
        return (radius * (2 * math.pi * pairs[:, 1]).cos()).view(shape)

    def exponential(self, count: int) -> Tensor:
        return -self._uniform(count).log()

    def other(self, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if op is not torch.rand:
            return super().other(op, *args, **kwargs)
        shape = torch.empty(*args, **{**kwargs, "device": "meta"}).shape
        return self._uniform(shape.numel()).view(shape)

    def _uniform(self, count: int) -> Tensor:
        keys = torch.tensor([self.next_keys()], device="cpu").to(self._device)
        return self.uniform_rows(keys, count)[0]


def _uniform_bits(counters: Any, keys: Any) -> Any:
    """The upper 23 bits of each row's words. The arguments are tensors of int64, or arrays of uint32."""
    return _mix(_mix(counters ^ keys[:, :1]) ^ keys[:, 1:]) >> 9


def _mix(words: Any) -> Any:
    """A one-to-one scrambling of 32-bit words."""
    words = ((words ^ (words >> 16)) * _MULTIPLIERS[0]) & _WORD_MASK
    words = ((words ^ (words >> 15)) * _MULTIPLIERS[1]) & _WORD_MASK
    return words ^ (words >> 15)
