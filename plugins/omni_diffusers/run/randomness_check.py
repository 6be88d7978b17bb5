"""Finds out whether a denoiser draws random numbers, so that one that does not can run outside any job's noise scope.

A watched pass runs in a throwaway noise scope, so that it takes no number from the host program's generators. A scope
slows every op, so a denoiser is trusted after one clean pass, for as long as the state of the global generators stays
the same. Once it has changed, through a later draw or another thread's, every pass is watched.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from omni_core import RunnerSpec
from omni_core.sdk import NoiseScope, compiled_modules, global_rng_state
from omni_diffusers.batching.join_check import record_joining

T = TypeVar("T")


class RandomnessCheck:
    """Runs forward passes outside any job's noise scope, and notices if they draw random numbers."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._is_trusted: dict[nn.Module, bool] = {}  # by denoiser; one that has not run yet is absent

    def unless_random(self, denoiser: nn.Module, forward: Callable[[], T]) -> T | None:
        """The result of `forward`, or None if it draws random numbers, since those must come from each job's seed."""
        if denoiser not in self._is_trusted and compiled_modules(denoiser):
            self._is_trusted[denoiser] = True  # in a scope, it would be compiled a second time
        if self._is_trusted.get(denoiser):
            before = self._global_state()
            result = forward()
            if all(map(torch.equal, before, self._global_state())):
                return result
            self._is_trusted[denoiser] = False
        result, has_drawn = self._watched(forward)
        if has_drawn:
            record_joining("the denoiser draws random numbers")
            self._is_trusted[denoiser] = False
            return None
        if result is not None:  # a join that is refused has made no pass
            self._is_trusted.setdefault(denoiser, True)
        return result

    def _watched(self, forward: Callable[[], T]) -> tuple[T, bool]:
        """The result of `forward`, and whether it has drawn."""
        draws = []

        def note_draw(values: torch.Tensor) -> torch.Tensor:
            draws.append(values.shape)
            return values

        platform = self._spec.platform
        scope = NoiseScope(platform.host_noise(0), 0, platform, self._spec.device_index, note_draw)
        with scope:
            result = forward()
        return result, bool(draws or scope.untracked_sources)

    def _global_state(self) -> list[torch.Tensor]:
        return global_rng_state(self._spec.platform, self._spec.device_index)
