"""The profile that gives the device the limits of an Ascend 910B. The setting `sim_profile` switches it on."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._ops import OpOverload

from omni_sim import counting, driver

aten = torch.ops.aten

_DOUBLE_DTYPES = (torch.float64, torch.complex128)
_FLUSHED_DTYPES = (torch.float32, torch.bfloat16)  # float16's subnormals are normal in float32, where it is computed
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
# The ops that compute, besides those that torch tags as pointwise. An op that only moves values keeps their bits.
_ARITHMETIC_OPS = {
    *(aten.addmm, aten.baddbmm, aten.bmm, aten.convolution, aten.linear, aten.mm, aten.scaled_dot_product_attention),
    *(aten._softmax, aten.cumsum, aten.mean, aten.native_group_norm, aten.native_layer_norm, aten.prod, aten.sum),
}
_LARGEST_FUSED_HEAD = 512

is_enabled = False


def enable(enabled: bool) -> None:
    """Switch the profile on or off, for the whole process."""
    global is_enabled
    if enabled != is_enabled:
        _tell_diffusers(lacks_float64=enabled)
    is_enabled = enabled


def _tell_diffusers(lacks_float64: bool) -> None:
    """diffusers avoids float64 on the devices that it lists by name. It lists "npu", and cannot know of "sim"."""
    try:
        from diffusers.utils.torch_utils import _DTYPE_UNSUPPORTED_DEVICES as devices_without
    except ImportError:
        return
    if lacks_float64:
        devices_without[torch.float64] |= {"sim"}
    else:
        devices_without[torch.float64] -= {"sim"}


def finish_result(op: OpOverload, result: Tensor) -> None:
    """Refuse a result in float64, and set subnormal values to zero, in place.

    torch-npu turns a cast to float64 into one to float32, with one warning for the whole process, and only some of its
    kernels take float64. An error finds both.
    """
    if result.dtype in _DOUBLE_DTYPES:
        raise RuntimeError(f"SIM-E300 {op} makes a tensor of {result.dtype}, which this device does not have")
    if result.dtype in _FLUSHED_DTYPES and _is_arithmetic(op):
        result.mul_(result.abs() >= _SMALLEST_NORMAL)  # this keeps NaN, and the sign of a zero


def _is_arithmetic(op: OpOverload) -> bool:
    is_pointwise = torch.Tag.pointwise in op.tags and op.overloadpacket is not aten.clone
    return is_pointwise or op.overloadpacket in _ARITHMETIC_OPS


def attention_workspace(
    index: int, query: Tensor, key: Tensor, mask: Tensor | None = None
) -> AbstractContextManager[None]:
    """Count a call of attention. If Ascend would not fuse it, its float32 scores take the device's memory meanwhile."""
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError(f"SIM-E301 attention's mask is {mask.dtype}, and must be bool or {query.dtype}")
    has_bool_mask_or_none = mask is None or mask.dtype == torch.bool
    is_fused = has_bool_mask_or_none and query.dim() == 4 and query.shape[-1] <= _LARGEST_FUSED_HEAD
    counting.count_attention(is_fused)
    if is_fused:
        return nullcontext()
    num_scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return driver.workspace(index, num_scores * torch.float32.itemsize)
