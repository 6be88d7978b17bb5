"""The context in which a model computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from omni_core.runner import RunnerSpec

if TYPE_CHECKING:
    import torch


@contextmanager
def compute_context(spec: RunnerSpec) -> Iterator[None]:
    """Turn gradients off, and enter the contexts of the spec's platform, transforms and probes.

    The worker does this around every call of a runner. These contexts belong to one thread. So a runner that computes
    on a thread of its own must call `Platform.set_device` there, and then enter this.
    """
    import torch

    with torch.no_grad(), spec.platform.context(), ExitStack() as contexts:
        for transform in spec.transforms:
            contexts.enter_context(transform.context())
        for probe in spec.probes:
            contexts.enter_context(probe.context())
        yield


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype to which this thread's autocast casts on a type of device, or None if it is off.

    torch's own functions raise for a device that has no autocast, such as `lazy`.
    """
    import torch

    try:
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    except RuntimeError:
        pass
    return None
