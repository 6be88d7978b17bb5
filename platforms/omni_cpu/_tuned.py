"""Tuned weights: a stand-in parameter that keeps its values in the layout that its kernel wants.

Modules keep their classes and names. Any use other than `linear` or `conv2d` turns the weight dense again
until the next forward pass, so saving, casting and editing it work as usual. One copy is held at a time.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from omni_cpu._kernels import Kernel, choose_conv, choose_linear

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point")),
}
_CONV_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class TunedWeight(torch.Tensor):
    _is_param = True

    def __new__(cls, dense: torch.Tensor) -> "TunedWeight":
        return torch.Tensor._make_wrapper_subclass(cls, dense.shape, dtype=dense.dtype, device=dense.device)

    def __init__(self, dense: torch.Tensor) -> None:
        self._values = dense
        self._kernel: Kernel | None = None  # whose layout `_values` is in
        self._outline = dense  # has the dense shape and dtype

    def dense(self) -> torch.Tensor:
        if self._kernel:
            self._values = self._outline = self._kernel.unpack(self._values)
            self._kernel = None
        return self._values

    def _run(self, kernel: Kernel, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if kernel != self._kernel:
            dense = self.dense()
            outline = dense.new_empty(()).expand(dense.shape)
            self._values, self._kernel, self._outline = kernel.pack(dense, x), kernel, outline
        return kernel.run(x, self._values, bias)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _METADATA:
            return op(args[0]._outline, *args[1:], **kwargs)
        if op in (F.linear, F.conv2d) and len(args) > 1 and isinstance(weight := args[1], cls):
            x, options = args[0], {**_CONV_DEFAULTS, **dict(zip(_CONV_DEFAULTS, args[2:], strict=False)), **kwargs}
            bias = options.pop("bias")
            if _is_plain_call(x, weight._outline, bias):
                choose = choose_linear if op is F.linear else choose_conv
                if kernel := choose(x, weight._outline, **options):
                    return weight._run(kernel, x, bias)
        return cls.__torch_dispatch__(op, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        dense_args, dense_kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        result = op(*dense_args, **dense_kwargs)
        return args[0] if args and result is dense_args[0] else result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.dense().clone(), requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.dense(), requires_grad=False).__reduce_ex__(protocol)


def _is_plain_call(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        type(x) is torch.Tensor
        and x.is_cpu
        and x.numel() > 0
        and x.dtype == weight.dtype
        and (bias is None or bias.dtype == x.dtype)
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
    )


def tune(root: nn.Module) -> None:
    uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))
    for module in root.modules():
        for name, weight in module._parameters.items():
            if type(weight) is not nn.Parameter or not weight.is_cpu:
                continue
            if name == "weight" and isinstance(module, nn.Linear | nn.Conv2d) and uses[id(weight)] == 1:
                module._parameters[name] = TunedWeight(weight.data)  # type: ignore[assignment]
            else:
                # One small tensor that is left in the checkpoint's memory map keeps the whole file resident.
                weight.data = weight.data.clone()


def untune(root: nn.Module) -> None:
    for module in root.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, TunedWeight):
                module._parameters[name] = nn.Parameter(weight.dense(), requires_grad=False)
