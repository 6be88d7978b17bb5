"""The context in which a model computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from omni_core.runner import RunnerSpec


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
