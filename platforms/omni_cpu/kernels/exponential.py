"""The host's exponential noise, by `csrc/exponential.c`. Sampling draws a value for every token of the vocabulary."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core import GeneratorNoise
from omni_core.sdk import TrialError, try_fast_path
from omni_cpu.kernels import compiler

_WORDS = 624
# The start of what `torch.Generator.get_state` returns. `left` is one more than the words that are still to be taken.
_TORCH_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)])


class TunedHostNoise(GeneratorNoise):
    """torch's generator for the CPU, with the same exponential values in a tenth of the time."""

    def __init__(self, seed: int) -> None:
        super().__init__("host", seed, "cpu")
        self._twister: _Twister | None = None  # it has the generator's state for as long as only the kernel draws

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        self._give_state_back()
        return super().normal(shape)

    def other(self, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._give_state_back()
        return super().other(op, *args, **kwargs)

    def exponential(self, count: int) -> Tensor:
        if self._twister is None:
            self._twister = _Twister(self._generator)
        if self._twister.has_split_pair or not _works():
            return super().exponential(count)
        return self._twister.draw(count)

    def _give_state_back(self) -> None:
        if self._twister:
            self._twister.store()
            self._twister = None


class _Twister:
    """The state of a generator, in the form that the kernel advances."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._state_bytes = generator.get_state()
        [self._state] = self._state_bytes.numpy()[: _TORCH_STATE.itemsize].view(_TORCH_STATE)
        self._words = self._state["words"].astype(np.uint32)
        self._address = self._words.ctypes.data
        self._num_used = _WORDS + 1 - int(self._state["left"])
        self.has_split_pair = self._num_used % 2 == 1  # by another kind of draw; the kernel takes words in pairs

    def draw(self, count: int) -> Tensor:
        """Return the values that `exponential_` would."""
        values = torch.from_numpy(np.empty(count, dtype=np.float32))
        self._num_used = _function()(self._address, self._num_used, values.data_ptr(), count)
        return values

    def store(self) -> None:
        """Put the state back into the generator."""
        self._state["words"] = self._words
        self._state["left"] = _WORDS + 1 - self._num_used
        self._state["next"] = self._num_used
        self._generator.set_state(self._state_bytes)


@cache
def _function() -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_long)
    return signature(("exponential", compiler.library("exponential.c", "-O3")))


def _works() -> bool:
    return try_fast_path("sampling noise in C", _try_kernel, once=True)


def _try_kernel() -> None:
    ours = torch.Generator().manual_seed(1)
    torchs = torch.Generator().manual_seed(1)
    for count in (5, 1000):
        twister = _Twister(ours)
        values = twister.draw(count)
        twister.store()
        expected = torch.empty(count, dtype=torch.float32, device="cpu").exponential_(generator=torchs)
        if not torch.equal(values, expected) or not torch.equal(ours.get_state(), torchs.get_state()):
            raise TrialError("its values are not those of this version of torch")
