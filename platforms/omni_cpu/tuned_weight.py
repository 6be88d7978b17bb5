"""A stand-in for a layer's weight, which keeps its values in the layout that a fast kernel reads.

Layers call torch as usual, and the weight intercepts the calls that have a kernel. Any other use turns it dense again
until the next forward pass, so saving, casting and editing it work. Only one copy of the values is held at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from omni_cpu import system
from omni_cpu.kernels.base import Kernel, Transposed
from omni_cpu.kernels.choice import choose_conv, choose_linear
from omni_cpu.kernels.group_norm import group_norm
from omni_cpu.kernels.native import NativeCall, NativeLinear, linear_function

# These ops read no values, so a packed weight answers them without unpacking.
_METADATA_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_meta", "is_cpu")
_METADATA_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")
_METADATA_OPS = {getattr(Tensor, name).__get__ for name in _METADATA_PROPERTIES}
_METADATA_OPS |= {getattr(Tensor, name) for name in _METADATA_METHODS}


class TunedWeight(Tensor):
    """A weight that is packed for a kernel the first time that its layer runs."""

    _is_param = True  # makes it an instance of `nn.Parameter`

    def __new__(cls, dense: Tensor) -> TunedWeight:
        return Tensor._make_wrapper_subclass(cls, dense.shape, dtype=dense.dtype, device=dense.device)

    def __init__(self, dense: Tensor) -> None:
        self._stored = dense  # the values, dense or packed
        self._kernel: Kernel | None = None  # the kernel that they are packed for, if they are
        self._metadata = dense  # a plain tensor of the dense shape and dtype, whose values mean nothing
        self._input_shape = dense.shape[1:]
        self._has_been_packed = False
        # Each weight asks for itself, so that the trials show in the record of every engine.
        self._choose_linear = cache(choose_linear)
        self._choose_conv = cache(choose_conv)

    def dense(self) -> Tensor:
        """The weight as a plain tensor. This unpacks it, until a kernel next needs it."""
        if self._kernel:
            with torch.inference_mode(False):  # a weight outlives the forward pass
                self._stored = self._kernel.unpack(self._stored)
            self._metadata = self._stored
            self._kernel = None
        return self._stored

    def native_call(self) -> NativeCall | None:
        """How a replayed step calls the kernel from C, if the weight is packed for the C kernel of a linear layer."""
        if type(self._kernel) is not NativeLinear:
            return None
        num_panels, _, panel_width = self._stored.shape
        return NativeCall(linear_function(self._stored.dtype), (self._stored,), num_panels * panel_width)

    def _run(self, kernel: Kernel, x: Tensor, bias: Tensor | None) -> Tensor:
        if kernel is not self._kernel and kernel != self._kernel:  # the first test is only the quicker one
            self._pack(kernel, x)
            if not self._has_been_packed:
                system.return_freed_memory()  # or the holes that packing leaves add up to half the model
            self._has_been_packed = True
        return kernel.run(x, self._stored, bias)

    def _pack(self, kernel: Kernel, x: Tensor) -> None:
        dense = self.dense()
        with torch.inference_mode(False):
            metadata = dense.new_empty(()).expand(dense.shape)
            packed = kernel.pack(dense, x)
        self._stored = packed
        self._kernel = kernel
        self._metadata = metadata

    @classmethod
    def __torch_function__(
        cls, op: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        """Run a torch function that has a tuned weight among its arguments: by a kernel, or else on dense weights."""
        # A shortcut for a linear layer that has no bias and is packed already. A language model takes it hundreds of
        # times for each token.
        if op is F.linear and not kwargs and len(args) == 3 and args[2] is None:
            x, weight, _ = args
            if (
                type(weight) is cls
                and type(weight._kernel) is NativeLinear
                and _is_ordinary(x, weight._kernel.dtype)
                and x.shape[-1:] == weight._input_shape
            ):
                return weight._kernel.run(x, weight._stored, None)

        kwargs = kwargs or {}
        result = None
        if op is F.linear and not kwargs:
            result = _try_linear(*args)
        elif op is F.conv2d and not kwargs:
            result = _try_conv2d(*args)
        elif op in _METADATA_OPS:
            return op(args[0]._metadata, *args[1:], **kwargs)
        elif op is F.group_norm:
            result = _try_group_norm(*args, **kwargs)
        elif op is torch.addmm and len(args) == 3 and not kwargs:
            result = _try_addmm(*args)
        elif op is F.embedding and kwargs.get("max_norm") is None:
            result = _try_rows(args[1], args[0])
        elif op is Tensor.index_select and not kwargs:
            result = _try_index_select(*args)
        if result is not None:
            return result
        return cls.__torch_dispatch__(op, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        """Run an op with a dense tensor in place of each tuned weight."""
        dense_args, dense_kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        result = op(*dense_args, **dense_kwargs)
        if args and result is dense_args[0]:  # an op in place returns the tensor that it was given
            return args[0]
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        """A copy is a plain parameter."""
        return nn.Parameter(self.dense().clone(), requires_grad=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """The weight is pickled as a plain parameter."""
        return nn.Parameter(self.dense(), requires_grad=False).__reduce_ex__(protocol)


# Each `_try_` function takes the arguments of a torch function. It returns None for a call that is out of the ordinary,
# which then goes to torch: the C kernels check nothing, and torch has the better error messages.


def _try_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if type(weight) is not TunedWeight:
        return None
    kernel = _linear_kernel(x, weight, weight._metadata, bias)
    if kernel is None:
        return None
    return weight._run(kernel, x, bias)


def _try_addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    """GPT-2's linear layers call `addmm`, with a weight that is stored inputs first."""
    if type(weight) is not TunedWeight or x.dim() != 2:
        return None
    kernel = _linear_kernel(x, weight, weight._metadata.T, bias)
    if kernel is None:
        return None
    return weight._run(Transposed(kernel), x, bias)


def _try_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor | None:
    if type(weight) is not TunedWeight or not _can_use_kernel(x, weight._metadata, bias):
        return None
    if tuple(map(type, options)) != (tuple, tuple, tuple, int):  # this is how `nn.Conv2d` passes them
        return None
    stride, padding, dilation, groups = options
    shape = weight._metadata.shape
    if groups != 1 or x.dim() != 4 or len(shape) != 4 or x.shape[1] != shape[1]:
        return None
    kernel = weight._choose_conv(shape, x.dtype, stride, padding, dilation)
    if kernel is None:
        return None
    return weight._run(kernel, x, bias)


def _try_group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    if type(weight) is not TunedWeight or not _is_ordinary(x, weight._metadata.dtype):
        return None
    return group_norm(x, num_groups, weight.dense(), bias, eps)


def _try_index_select(weight: Tensor, axis: int, indices: Tensor) -> Tensor | None:
    if axis != 0 or indices.dim() != 1 or indices.dtype is not torch.int64:
        return None
    return _try_rows(weight, indices)


def _try_rows(weight: Tensor, ids: Tensor) -> Tensor | None:
    """Read rows of a packed weight, as an embedding does that is tied to a language model's head."""
    if type(weight) is not TunedWeight or type(weight._kernel) is not NativeLinear:
        return None
    is_in_range = (ids >= 0) & (ids < weight._kernel.outputs)
    if not is_in_range.all():
        return None
    return weight._kernel.rows(weight._stored, ids)


def _linear_kernel(x: Tensor, weight: TunedWeight, metadata: Tensor, bias: Tensor | None) -> Kernel | None:
    """The kernel for a linear layer, or None. `metadata` has the weight's shape with the outputs first."""
    shape = metadata.shape
    if _can_use_kernel(x, metadata, bias) and x.dim() > 1 and x.shape[-1:] == shape[1:]:
        return weight._choose_linear(shape, metadata.dtype)
    return None


def _can_use_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the tensors are on the host and of one dtype, and any bias is a plain vector of the right length."""
    dtype = weight.dtype
    if not weight.is_cpu or not _is_ordinary(x, dtype):
        return False
    if bias is None:
        return True
    return bias.is_cpu and bias.dtype is dtype and bias.shape == weight.shape[:1] and bias.stride() == (1,)


def _is_ordinary(x: object, dtype: torch.dtype) -> bool:
    """Whether an input is a plain host tensor of this dtype that is not empty, with autograd and autocast off."""
    if type(x) is not Tensor or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype is dtype and x.layout is torch.strided and x.numel() > 0
