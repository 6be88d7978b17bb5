"""Lets a model compute on the CPU in a process that has imported torch_npu.

diffusers calls two of torch_npu's functions whenever that package is there, whatever the device of the tensor, and they
have no kernels for the CPU. For a host tensor, these replacements compute what diffusers does without torch_npu.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_Kernel = Callable[..., tuple["Tensor", "Tensor"]]


def by_name() -> dict[str, _Kernel]:
    """The replacements, by the names of torch_npu's ops. They are also parity's references for those ops."""
    return {"npu_geglu": _geglu, "npu_rms_norm": _rms_norm}


def install() -> None:
    """Replace the functions, if torch_npu has been imported. Doing this again changes nothing."""
    torch_npu = sys.modules.get("torch_npu")
    for name, host_kernel in by_name().items():
        original = getattr(torch_npu, name, None)
        if original is not None and not isinstance(original, _ByDevice):
            setattr(torch_npu, name, _ByDevice(original, host_kernel))


class _ByDevice:
    """Calls a function of torch_npu, unless the first argument is a host tensor."""

    def __init__(self, original: _Kernel, host_kernel: _Kernel) -> None:
        self._original = original
        self._host_kernel = host_kernel

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if args and args[0].is_cpu:
            return self._host_kernel(*args, **kwargs)
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The original is an op of torch, whose overloads, such as `default`, are its attributes."""
        return getattr(self._original, name)


def _geglu(x: Tensor, dim: int = -1, approximate: int = 1) -> tuple[Tensor, Tensor]:
    """GEGLU with the exact GELU, which diffusers takes on the CPU though it asks torch_npu for the tanh form."""
    from torch.nn import functional as F

    values, gate = x.chunk(2, dim)
    activation = F.gelu(gate)
    return values * activation, activation


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalise the last axis in float32, and scale it by `gamma` in that tensor's dtype."""
    inverse_rms = (x.float().pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse_rms).to(gamma.dtype) * gamma, inverse_rms
