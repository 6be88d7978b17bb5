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

from omni_cpu import _process
from omni_cpu._kernels import Kernel, choose_conv, choose_linear

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point")),
}


class TunedWeight(torch.Tensor):
    _is_param = True

    def __new__(cls, dense: torch.Tensor) -> "TunedWeight":
        return torch.Tensor._make_wrapper_subclass(cls, dense.shape, dtype=dense.dtype, device=dense.device)

    def __init__(self, dense: torch.Tensor) -> None:
        self._held = dense
        self._kernel: Kernel | None = None  # whose layout `_held` is in
        self._outline = dense  # has the dense shape and dtype

    def dense(self) -> torch.Tensor:
        if self._kernel:
            self._held = self._outline = self._kernel.unpack(self._held)
            self._kernel = None
        return self._held

    def _run(self, kernel: Kernel, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if kernel != self._kernel:
            dense = self.dense()
            outline = dense.new_empty(()).expand(dense.shape)
            self._held, self._kernel, self._outline = kernel.pack(dense, x), kernel, outline
            del dense
            _process.return_freed_memory()  # or the holes that packing leaves add up to half the model
        return kernel.run(x, self._held, bias)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _METADATA:
            return op(args[0]._outline, *args[1:], **kwargs)
        if op in (F.linear, F.conv2d) and len(args) > 1 and isinstance(weight := args[1], cls):
            x, bias = args[0], args[2] if len(args) > 2 else None
            if not kwargs and (kernel := _choose(op, x, weight._outline, bias, args[3:])):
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


def _choose(op: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: Any) -> Kernel | None:
    """None for any call that is out of the ordinary: the C kernels check nothing, and torch has the better errors."""
    if type(x) is not torch.Tensor or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    shape, dtype = weight.shape, weight.dtype
    if not (x.is_cpu and weight.is_cpu and x.numel() and x.dtype == dtype and x.layout == torch.strided):
        return None
    if bias is not None and not (
        bias.is_cpu and bias.dtype == dtype and (bias.shape, bias.stride()) == (shape[:1], (1,))
    ):
        return None
    if op is F.linear:
        return choose_linear(shape, dtype) if x.dim() > 1 and x.shape[-1:] == shape[1:] else None
    as_a_module_calls_it = [type(option) for option in options] == [tuple, tuple, tuple, int] and options[3] == 1
    fits = x.dim() == len(shape) == 4 and x.shape[1] == shape[1]
    return choose_conv(shape, dtype, *options[:3]) if as_a_module_calls_it and fits else None


def tune(root: nn.Module) -> None:
    uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))
    checkpoints = _process.checkpoint_mappings()
    for module in root.modules():
        for name, weight in module._parameters.items():
            if type(weight) is not nn.Parameter or not weight.is_cpu:
                continue
            if weight.is_contiguous() and any(weight.data_ptr() in mapping for mapping in checkpoints):
                # Else the mapped file would stay resident beside the packed weights.
                mapped, weight.data = weight.data, weight.data.clone()
                _process.drop_pages(mapped.data_ptr(), mapped.nbytes)
            if name == "weight" and isinstance(module, nn.Linear | nn.Conv2d) and uses[id(weight)] == 1:
                module._parameters[name] = TunedWeight(weight.data)  # type: ignore[assignment]


def untune(root: nn.Module) -> None:
    for module in root.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, TunedWeight):
                module._parameters[name] = nn.Parameter(weight.dense(), requires_grad=False)
