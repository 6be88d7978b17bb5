"""Pinned host memory, and copies that run beside the computation. Both are strict, so that a misuse shows."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from omni_core import SideStream
from omni_sim import counting, driver
from omni_sim.tensors import to_host

_GARBAGE_BYTE = 0xFF  # it makes NaN in every floating-point dtype, and -1 in a signed integer


def pin(tensor: Tensor) -> Tensor:
    """A copy of a host tensor whose storage is marked as pinned. A tensor that is pinned already is not copied."""
    if not tensor.is_cpu:
        raise RuntimeError(f"SIM-E202 only a host tensor can be pinned, and this one is on {tensor.device}")
    if is_pinned(tensor):
        return tensor
    pinned = tensor.clone()
    pinned.untyped_storage().is_pinned_for_sim = True  # type: ignore[attr-defined]
    return pinned


def is_pinned(tensor: Tensor) -> bool:
    """Whether a tensor is one that `pin` made, or a view of one."""
    return hasattr(tensor.untyped_storage(), "is_pinned_for_sim")


class SimSideStream(SideStream):
    """Makes each copy as late as a real device may: its memory is taken at once, and filled only at the wait.

    So a copy that is used too early holds garbage, and a source that is changed too early gives a wrong copy.
    """

    def __init__(self, index: int) -> None:
        self._device = torch.device("sim", index)

    def start_copy(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        sources = [tensor.detach() for tensor in tensors]  # a parameter's `data` may be replaced before the wait
        copies = [self._allocate(source) for source in sources]

        @cache
        def wait() -> list[Tensor]:
            driver.check_not_lost(self._device.index)
            for copy, source in zip(copies, sources, strict=True):
                to_host(copy).copy_(source)
            return copies

        return wait

    def _allocate(self, source: Tensor) -> Tensor:
        if not source.is_cpu:
            raise RuntimeError(f"SIM-E202 a side stream copies from the host, and this tensor is on {source.device}")
        copy = torch.empty_like(source, device=self._device)
        to_host(copy).untyped_storage().fill_(_GARBAGE_BYTE)  # type: ignore[attr-defined]
        counting.count_copy_to_device(copy, pinned=is_pinned(source), blocking=False, on_side_stream=True)
        return copy
