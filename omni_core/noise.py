"""Noise sources: where a request's random numbers come from."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from omni_core.errors import GenerationError

if TYPE_CHECKING:
    import torch

_HOST_SEEDS = 2**32  # torch's generator for the CPU uses only the low 32 bits of a seed


class NoiseSource(ABC):
    """One seeded stream of random numbers. It draws in float32, so a model's dtype does not change its noise."""

    name: str  # what a result reports as its `generator_device`

    @abstractmethod
    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        """The next standard normal values, in float32, on any device."""

    def normal_transposed(self, shape: tuple[int, ...]) -> torch.Tensor:
        """The same, as torch draws them for a tensor of this shape whose last two dimensions have been swapped."""
        return self.normal((*shape[:-2], shape[-1], shape[-2])).mT

    def exponential(self, count: int) -> torch.Tensor:
        """The next values of the exponential distribution of rate 1, in float32, on any device. Sampling uses them."""
        import torch

        return self.other(torch.Tensor.exponential_, torch.empty(count, dtype=torch.float32))

    def other(self, op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Make any other draw, such as a uniform one. `op` is the torch function, which takes a generator."""
        raise GenerationError(
            f"the noise stream {self.name!r} has no values of the kind that {op.__name__} draws; "
            "use generator_device='host' or 'device'"
        )

    def randn(
        self, shape: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> torch.Tensor:
        """The next standard normal values, cast to `dtype` and moved to `device`."""
        return self.normal(tuple(shape)).to(device=device, dtype=dtype)


class GeneratorNoise(NoiseSource):
    """The stream of a `torch.Generator`."""

    def __init__(self, name: str, seed: int, device: torch.device | str) -> None:
        import torch

        self.name = name
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        import torch

        return torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)

    def normal_transposed(self, shape: tuple[int, ...]) -> torch.Tensor:
        import torch

        # On the CPU, torch fills such a tensor by another algorithm.
        values = torch.empty(*shape[:-2], shape[-1], shape[-2], dtype=torch.float32, device=self._generator.device)
        return values.mT.normal_(generator=self._generator)

    def exponential(self, count: int) -> torch.Tensor:
        import torch

        values = torch.empty(count, dtype=torch.float32, device=self._generator.device)
        return self.other(torch.Tensor.exponential_, values)

    def other(self, op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        import torch
        from torch.utils._pytree import tree_map_only

        device = self._generator.device
        if "device" in kwargs:
            kwargs["device"] = device
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device).contiguous(), (args, kwargs))
        return op(*args, **kwargs, generator=self._generator)


class NoiseStream(ABC):
    """A family of `generator_device` values that work on every platform."""

    name: str  # the values that it takes, as shown in errors

    @abstractmethod
    def open(self, generator_device: str, seed: int) -> NoiseSource | None:
        """Return the source for a value of `generator_device`, or None if the value is not one of this family's."""


def fresh_seed() -> int:
    """A random seed that host noise uses whole."""
    return secrets.randbelow(_HOST_SEEDS)


def host_seed_warning(request: object) -> str | None:
    """What an output of host noise must say if its seed is too large, and so stands for another."""
    seed = getattr(request, "seed", None)
    is_greedy = getattr(request, "temperature", None) == 0
    if not isinstance(seed, int) or seed < _HOST_SEEDS or is_greedy:
        return None
    return (
        f"seed {seed} gives the same host noise as seed {seed % _HOST_SEEDS}, since torch keeps only 32 bits of it; "
        "generator_device 'portable' uses the whole seed"
    )
