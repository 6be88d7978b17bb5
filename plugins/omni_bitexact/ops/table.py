"""The table of ops. An op on floats that is in neither part of it is an error."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from omni_bitexact.narrow_weight import NarrowWeight
from omni_core import GenerationError

Definition = Callable[..., Any]
DefinitionT = TypeVar("DefinitionT", bound=Definition)
# By the name of the aten op. Each takes that op's arguments, and returns NotImplemented if torch's own may run.
DEFINITIONS: dict[str, Definition] = {}

_MOVING = """
    _reshape_alias _unsafe_view _unsafe_index alias as_strided cat clone constant_pad_nd copy detach diagonal
    embedding empty empty_like empty_strided expand eye fill flip full full_like gather im2col index index_copy
    index_fill index_select lift_fresh lift_fresh_copy masked_fill masked_scatter masked_select new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like permute pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d
    resize resize_as roll scalar_tensor select select_scatter set slice slice_scatter split split_with_sizes squeeze
    stack t take transpose tril triu unbind unfold unsafe_split unsqueeze view view_as_complex view_as_real where zero
    zeros zeros_like _conj upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _pin_memory is_pinned record_stream _local_scalar_dense
    _has_compatible_shallow_copy_type _assert_async
"""
_COMPARING = """
    abs all allclose amax amin aminmax any bucketize ceil clamp clamp_max clamp_min count_nonzero eq equal floor ge gt
    hardtanh isin isinf isnan isneginf isposinf le logical_and logical_not logical_or lt maximum minimum nan_to_num ne
    neg nonzero relu round searchsorted sgn sign signbit threshold trunc
"""
EXACT_OPS = frozenset((_MOVING + _COMPARING).split())


def defines(*names: str) -> Callable[[DefinitionT], DefinitionT]:
    """Register a function as the definition of these aten ops, and of their forms that write in place."""

    def register(definition: DefinitionT) -> DefinitionT:
        DEFINITIONS.update(dict.fromkeys(names, definition))
        return definition

    return register


def undefined(what: str) -> GenerationError:
    return GenerationError(f"bit_exact has no definition of {what}, so this model or request cannot use it")


def is_inexact(value: object) -> bool:
    """Whether it is a number or a tensor that arithmetic would round."""
    if isinstance(value, Tensor):
        return value.dtype.is_floating_point or value.dtype.is_complex
    return isinstance(value, float | complex)


def single(x: Any) -> Any:
    """A tensor as a plain one of float32. Anything else, such as None, stays as it is."""
    if type(x) is NarrowWeight:
        return x.stored.float()
    if not isinstance(x, Tensor) or x.dtype is torch.float32:
        return x
    if x.is_complex():
        raise undefined("this op on complex numbers")
    return x.float()


def like(result: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A result in half precision if that is asked for. float64 is computed and kept as float32."""
    if dtype is torch.float16 or dtype is torch.bfloat16:
        return result.to(dtype)
    return result


def host_values(x: Tensor) -> np.ndarray:
    """A tensor's values as an array. A definition must read them in no other way."""
    x = x.cpu()
    torch.equal(x, x)  # whoever records a decoding step sees only ops, and must learn that the host has looked
    return x.numpy()
