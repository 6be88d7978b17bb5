"""Finds NaN and infinities in a denoiser's outputs, without waiting for the call that has just been queued."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import RunnerSpec
from omni_core.sdk import Transfers, not_finite


class _Pending(NamedTuple):
    step: int
    download: Callable[[], list[Tensor]]


class FiniteCheck:
    """Checks the outputs of one run. Each answer is read a step late, so the host is at most one step ahead."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._transfers = Transfers(spec)
        self._dtype = spec.settings.dtype
        self._is_prompt = spec.platform.is_host or bool(spec.probes)  # a probe should not see a step after the bad one
        self._pending: _Pending | None = None

    def add(self, tensors: list[Tensor], step: int) -> None:
        """Begin to check the output of a step. This raises if the output before it was not finite."""
        if not tensors:
            return
        is_finite = torch.stack([tensor.isfinite().all() for tensor in tensors])
        latest = _Pending(step, self._transfers.start_download([is_finite]))
        self.finish()
        self._pending = latest
        if self._is_prompt:
            self.finish()

    def finish(self) -> None:
        """Wait for the last answer, and raise if that output was not finite."""
        pending, self._pending = self._pending, None
        if pending and not all(pending.download()[0].tolist()):
            raise not_finite(f"the denoiser's output at step {pending.step}", self._dtype)
