"""The host's exponential noise, by `csrc/exponential.c`. Sampling draws a value for every token of the vocabulary."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from omni_core import GeneratorNoise
from omni_cpu.kernels import compiler, self_test

_WORDS = 624
# The start of what `torch.Generator.get_state` returns. `left` is one more than the words that are still to be taken.
_TORCH_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)])


class TunedHostNoise(GeneratorNoise):
    """torch's generator for the CPU, with the same exponential values in a tenth of the time."""

    def __init__(self, seed: int) -> None:
        super().__init__("host", seed, "cpu")

    def exponential(self, count: int) -> Tensor:
        values = _draw(self._generator, count) if _works() else None
        if values is None:
            return super().exponential(count)
        return values


def _draw(generator: torch.Generator, count: int) -> Tensor | None:
    """Advance the generator as `exponential_` would. Decline if another kind of draw has split a pair of words."""
    state_bytes = generator.get_state()
    [state] = state_bytes.numpy()[: _TORCH_STATE.itemsize].view(_TORCH_STATE)
    num_used = _WORDS + 1 - int(state["left"])
    if num_used % 2:
        return None
    words = state["words"].astype(np.uint32)
    values = np.empty(count, dtype=np.float32)
    num_used = _function()(words.ctypes.data, num_used, values.ctypes.data, count)
    state["words"] = words
    state["left"] = _WORDS + 1 - num_used
    state["next"] = num_used
    generator.set_state(state_bytes)
    return torch.from_numpy(values)


@cache
def _function() -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_long)
    return signature(("exponential", compiler.library("exponential.c", "-O3")))


@cache
def _works() -> bool:
    return self_test.passes("the kernel for sampling noise", _try_kernel)


def _try_kernel() -> None:
    ours = torch.Generator().manual_seed(1)
    torchs = torch.Generator().manual_seed(1)
    for count in (5, 1000):
        values = _draw(ours, count)
        expected = torch.empty(count, dtype=torch.float32, device="cpu").exponential_(generator=torchs)
        if values is None or not torch.equal(values, expected) or not torch.equal(ours.get_state(), torchs.get_state()):
            raise RuntimeError("its values are not those of this version of torch")
