"""Finds out whether a denoiser draws random numbers, so that one that does not can run outside any job's noise scope.

A torch function mode stops a pass at its first draw, before it takes a number from the host program's generator. The
mode slows every op, so a denoiser is trusted after one clean pass, for as long as the global generators stand still.
Once they have moved, through a late draw or through another thread's, every pass is watched.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from omni_core import RunnerSpec
from omni_core.sdk import compiled_modules, global_rng_state, may_draw

T = TypeVar("T")


class _WouldDraw(BaseException):
    """Ends a pass, past the model's `except Exception` clauses."""


class _StopAtDraw(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if may_draw(op, args, kwargs):
            raise _WouldDraw
        return op(*args, **kwargs)


class DrawWatch:
    """Runs the passes that do not belong to one job's noise."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._is_trusted: dict[nn.Module, bool] = {}  # by denoiser; one that has not run yet is absent

    def unless_random(self, denoiser: nn.Module, forward: Callable[[], T]) -> T | None:
        """The result of `forward`, or None if it draws random numbers, since those must come from each job's seed."""
        if denoiser not in self._is_trusted and compiled_modules(denoiser):
            self._is_trusted[denoiser] = True  # under the mode, it would be compiled a second time
        if self._is_trusted.get(denoiser):
            before = self._global_state()
            result = forward()
            if all(map(torch.equal, before, self._global_state())):
                return result
            self._is_trusted[denoiser] = False
        try:
            with _StopAtDraw():
                result = forward()
        except _WouldDraw:
            self._is_trusted[denoiser] = False
            return None
        if result is not None:  # a join that is refused has made no pass
            self._is_trusted.setdefault(denoiser, True)
        return result

    def _global_state(self) -> list[torch.Tensor]:
        return global_rng_state(self._spec.platform, self._spec.device_index)
