"""The `portable` noise stream: a hash of the seed and a counter, which any device computes with integer ops.

Draw number `d` of a seed has two 32-bit keys, the BLAKE2b hash of "SEED D". Word `i` of that draw is
`mix(mix(i ^ first key) ^ second key)`. A word's upper 23 bits `b` stand for the uniform value `(b + 0.5) / 2**23`.
Results depend on this definition, so it never changes.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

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
        self._seed = seed
        self._device = device
        self._num_draws = 0

    def next_keys(self) -> tuple[int, int]:
        """Use up one draw, and return its keys. `uniform_rows` computes the draws of many sources at once."""
        digest = hashlib.blake2b(f"{self._seed} {self._num_draws}".encode(), digest_size=8).digest()
        self._num_draws += 1
        return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")

    @staticmethod
    def uniform_rows(keys: Tensor, count: int) -> Tensor:
        """For each row of two keys in int64, the first `count` values of that draw. They lie strictly within 0 to 1."""
        counters = torch.arange(count, device=keys.device)
        words = _mix(_mix(counters ^ keys[:, :1]) ^ keys[:, 1:])
        return ((words >> 9).float() + 0.5) * 2.0**-23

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


def _mix(words: Tensor) -> Tensor:
    """A one-to-one scrambling of 32-bit words, which are held in int64."""
    words = ((words ^ (words >> 16)) * _MULTIPLIERS[0]) & _WORD_MASK
    words = ((words ^ (words >> 15)) * _MULTIPLIERS[1]) & _WORD_MASK
    return words ^ (words >> 15)
