"""Which of several ways to the same bits the current thread takes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from omni_core.sdk import ExactKernels

IntegerProduct = Literal["float64", "int8", "float32"]  # the kind of matmul that exact products are made of


@dataclass
class KernelChoice:
    """The ways that have passed their trials on one type of device."""

    device_type: str = "cpu"
    integer_product: IntegerProduct = "float64"
    kernels: ExactKernels = field(default_factory=ExactKernels)
    trusted: set[str] = field(default_factory=set)  # the names of those methods of `kernels` that may be used
    # The fused kernel of each elementwise function that has been used, or None if it has none.
    fused: dict[object, Callable[..., Tensor | None] | None] = field(default_factory=dict)


PLAIN_HOST = KernelChoice()


class _Current(threading.local):
    choice = PLAIN_HOST


current = _Current()


def choice_for(tensor: Tensor) -> KernelChoice:
    """A model on an accelerator also computes a little on the host, such as its scheduler's constants."""
    choice = current.choice
    if tensor.is_cpu and choice.device_type != "cpu":
        return PLAIN_HOST
    return choice
