"""Tuned weights: a stand-in parameter that keeps its values in the layout that its kernel wants.

Modules keep their classes and names. Any use that its kernel does not serve turns the weight dense again
until the next forward pass, so saving, casting and editing it work as usual. One copy is held at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from omni_cpu import system
from omni_cpu.kernels import group_norm
from omni_cpu.kernels.native import Kernel, NativeLinear, Transposed, choose_conv, choose_linear

Holders = list[tuple[nn.Module, str]]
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
        self._inputs = dense.shape[1:]

    def dense(self) -> torch.Tensor:
        if self._kernel:
            with torch.inference_mode(False):  # a weight outlives the pass
                self._held = self._outline = self._kernel.unpack(self._held)
            self._kernel = None
        return self._held

    def _run(self, kernel: Kernel, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if kernel is not self._kernel and kernel != self._kernel:
            dense = self.dense()
            with torch.inference_mode(False):
                outline = dense.new_empty(()).expand(dense.shape)
                self._held, self._kernel, self._outline = kernel.pack(dense, x), kernel, outline
            del dense
            system.return_freed_memory()  # or the holes that packing leaves add up to half the model
        return kernel.run(x, self._held, bias)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is F.linear and not kwargs and type(weight := args[1]) is cls and len(args) == 3 and args[2] is None:
            x, kernel = args[0], weight._kernel  # a language model comes here hundreds of times a token
            if type(kernel) is NativeLinear and _is_ordinary(x, torch.float32) and x.shape[-1:] == weight._inputs:
                return kernel.run(x, weight._held, None)
        kwargs = kwargs or {}
        if op in _METADATA:
            return op(args[0]._outline, *args[1:], **kwargs)
        if (op is F.linear or op is F.conv2d) and len(args) > 1 and type(weight := args[1]) is cls:
            x, bias = args[0], args[2] if len(args) > 2 else None
            if not kwargs and (kernel := _choose(op, x, weight._outline, bias, args[3:])):
                return weight._run(kernel, x, bias)
        elif op is F.group_norm and type(kwargs.get("weight")) is cls:
            weight = kwargs["weight"]
            if _is_ordinary(args[0], weight._outline.dtype):
                return group_norm.group_norm(*args, **{**kwargs, "weight": weight.dense()})
        elif op is torch.addmm and len(args) == 3 and type(weight := args[2]) is cls and not kwargs:
            if args[1].dim() == 2 and (kernel := _choose(F.linear, args[1], weight._outline.T, args[0], ())):
                return weight._run(Transposed(kernel), args[1], args[0])
        elif op is F.embedding and type(weight := args[1]) is cls and type(kernel := weight._kernel) is NativeLinear:
            ids = args[0]
            if kwargs.get("max_norm") is None and bool(((ids >= 0) & (ids < kernel.outputs)).all()):
                return kernel.rows(weight._held, ids)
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


def _is_ordinary(x: Any, dtype: torch.dtype) -> bool:
    if type(x) is not torch.Tensor or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype is dtype and x.layout is torch.strided and x.numel() > 0


def _choose(op: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: Any) -> Kernel | None:
    """None for any call that is out of the ordinary: the C kernels check nothing, and torch has the better errors."""
    shape, dtype = weight.shape, weight.dtype
    if not (weight.is_cpu and _is_ordinary(x, dtype)):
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
    group_norm.guard_norms_without_weights(root)
    checkpoints = system.checkpoint_mappings()
    for weight, holders in _holders(root):
        if type(weight) is not nn.Parameter or not weight.is_cpu:
            continue
        if weight.is_contiguous() and any(weight.data_ptr() in mapping for mapping in checkpoints):
            # Else the mapped file would stay resident beside the packed weights.
            mapped, weight.data = weight.data, weight.data.clone()
            system.drop_pages(mapped.data_ptr(), mapped.nbytes)
        if _is_tunable(weight, holders):
            _replace(holders, TunedWeight(weight.data))


def untune(root: nn.Module) -> None:
    group_norm.remove_guards(root)
    for weight, holders in _holders(root):
        if isinstance(weight, TunedWeight):
            _replace(holders, nn.Parameter(weight.dense(), requires_grad=False))


def _holders(root: nn.Module) -> Iterator[tuple[torch.Tensor, Holders]]:
    """Each weight once, with the modules that share it."""
    found: dict[int, Holders] = {}
    for module in root.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                found.setdefault(id(weight), []).append((module, name))
    for holders in found.values():
        yield getattr(*holders[0]), holders


def _replace(holders: Holders, weight: Any) -> None:
    for module, name in holders:
        module._parameters[name] = weight


def _is_tunable(weight: torch.Tensor, holders: Holders) -> bool:
    if any(name != "weight" for _, name in holders):
        return False
    layers = [module for module, _ in holders if not isinstance(module, nn.Embedding)]
    if len(holders) > 1:  # only the C kernel's layout serves an embedding too
        is_head = len(layers) == 1 and isinstance(layers[0], nn.Linear)
        return is_head and isinstance(choose_linear(weight.shape, weight.dtype), NativeLinear)
    kinds = (nn.Linear, nn.Conv2d, nn.GroupNorm)
    return any(isinstance(layer, kinds) or type(layer).__name__ == "Conv1D" for layer in layers)
