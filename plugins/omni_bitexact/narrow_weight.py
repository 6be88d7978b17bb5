"""Keeps a float32 weight in half precision, where that loses nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from omni_core.sdk import owned_parameters, replace_parameter

aten = torch.ops.aten
_FIRST_VALUES = 256  # they settle it for most weights


class NarrowWeight(Tensor):
    """It is float32 to the model. Any op that is not a view gets its values in float32."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> NarrowWeight:
        layout = {"strides": stored.stride(), "storage_offset": stored.storage_offset()}
        return Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device, **layout)  # type: ignore[arg-type]

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"NarrowWeight({self.stored!r})"

    def dequantize(self) -> Tensor:
        return self.stored.float()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, shape: Any, strides: Any) -> NarrowWeight:
        return NarrowWeight(inner["stored"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        weight = args[0]
        if type(weight) is cls:
            if op.is_view and op is not aten.view.dtype:
                return tree_map_only(Tensor, cls, op(weight.stored, *args[1:], **kwargs))
            if op is aten._to_copy.default and kwargs.get("dtype") in (None, torch.float32):
                return cls(op(weight.stored, **kwargs | {"dtype": weight.stored.dtype}))
            if op in (aten.embedding.default, aten.index_select.default, aten.index.Tensor):
                return op(weight.stored, *args[1:], **kwargs).float()
            if op._schema.is_mutable:
                raise RuntimeError(f"{op} cannot change a weight that bit_exact keeps in half precision")
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def narrow_weights(module: nn.Module) -> None:
    """Replace each matrix or filter whose values all fit in bfloat16, or in float16."""
    for weight, owners in owned_parameters(module):
        if type(weight) is not nn.Parameter or weight.dtype is not torch.float32 or weight.dim() < 2:
            continue
        for dtype in (torch.bfloat16, torch.float16):
            if _fits(weight.data.flatten()[:_FIRST_VALUES], dtype) and _fits(weight.data, dtype):
                replace_parameter(owners, NarrowWeight(weight.data.to(dtype)))
                break


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).float(), values)
