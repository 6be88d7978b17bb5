"""Faults of kinds that real devices have had. The setting `sim_faults` switches them on, to try out parity.

Each function here replaces the kernel of one op, and takes that op's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from omni_core.sdk import COLLECTIVES

Kernels = dict[OpOverload, Callable[..., object]]

aten = torch.ops.aten
_all_reduce, _all_gather = COLLECTIVES
_attention = aten.scaled_dot_product_attention.default
_convolution = aten.convolution.default
_group_norm = aten.native_group_norm.default
_layer_norm = aten.native_layer_norm.default
_linear = aten.linear.default
_silu = aten.silu.default

_BITS_THAT_TF32_DROPS = 13
_BITS_THAT_BFLOAT16_DROPS = 16
_WRONG_EPS = 1e-2


def sound_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> Tensor:
    """The convolution without a fault. It sums in float32, as many processors are very slow at half precision."""
    if x.element_size() != 2 or x.dtype != weight.dtype:
        return _convolution(x, weight, bias, *options)
    return _convolution(x.float(), weight.float(), None if bias is None else bias.float(), *options).to(x.dtype)


def _drop_low_bits(x: Tensor, count: int) -> Tensor:
    """Set the lowest bits of each value's float32 form to zero."""
    bits = x.float().contiguous().view(torch.int32)
    return (bits >> count << count).view(torch.float32).to(x.dtype)


# Too little precision or range


def _tf32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer keeps only 10 bits of each input's mantissa."""
    return _linear(_drop_low_bits(x, _BITS_THAT_TF32_DROPS), _drop_low_bits(weight, _BITS_THAT_TF32_DROPS), bias)


def _bf16_positions(x: Tensor) -> Tensor:
    """A cosine rounds its angle to bfloat16, which spoils the embeddings of positions and timesteps."""
    return x.bfloat16().to(x.dtype).cos()


def _overflow(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer passes its result through float16 at a large scale, so that values from 4 up are infinite."""
    scale = 2**14
    scaled = _linear(x, weight, bias) * scale
    return scaled.half().to(x.dtype) / scale


def _saturation(*args: Any) -> Tensor:
    """A convolution clips its result."""
    return sound_convolution(*args).clamp(-4, 4)


def _bf16_accumulator(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer keeps its running sum in bfloat16."""
    total = torch.zeros((), dtype=torch.bfloat16)
    for x_part, weight_part in zip(x.split(8, -1), weight.split(8, -1), strict=True):
        total = total + _linear(x_part, weight_part).bfloat16()
    if bias is None:
        return total.to(x.dtype)
    return total.to(x.dtype) + bias


def _truncation(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer in bfloat16 rounds its result towards zero, and not to the nearest."""
    if bias is not None:
        bias = bias.float()
    result = _linear(x.float(), weight.float(), bias)
    if x.dtype == torch.bfloat16:
        result = _drop_low_bits(result, _BITS_THAT_BFLOAT16_DROPS)
    return result.to(x.dtype)


# Arguments that are misread


def _visible_keys(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """Attention's mask as flags that are true where a query may see a key, or None if there is no mask."""
    if is_causal:
        return torch.ones(q.shape[-2], k.shape[-2]).tril() > 0
    if mask is None or mask.dtype == torch.bool:
        return mask
    return mask == 0


def _mask_inverted(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Attention sees exactly the keys that it should not."""
    visible = _visible_keys(q, k, mask, is_causal)
    if visible is not None:
        visible = ~visible
    return _attention(q, k, v, visible, dropout, **options)


def _mask_ignored(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Attention sees every key."""
    return _attention(q, k, v, None, dropout, **options)


def _scale_omitted(*args: object, **options: object) -> Tensor:
    """Attention does not scale its scores."""
    options["scale"] = 1.0
    return _attention(*args, **options)


def _layer_norm_eps(*args: object) -> tuple[Tensor, ...]:
    """Layer norm uses a fixed eps in place of its last argument."""
    return _layer_norm(*args[:-1], _WRONG_EPS)


def _group_norm_eps(*args: object) -> tuple[Tensor, ...]:
    """Group norm uses a fixed eps in place of its last argument."""
    return _group_norm(*args[:-1], _WRONG_EPS)


# Memory that is mishandled


def _strides_ignored(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer reads its input in the order of memory, as if it were contiguous."""
    strides = x.stride()
    axes_by_stride = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    in_memory_order = x.permute(axes_by_stride).reshape(x.shape)
    return _linear(in_memory_order, weight, bias)


def _last_tile(*args: Any) -> Tensor:
    """A convolution leaves the last corner of a large picture unwritten."""
    result = sound_convolution(*args)
    if result.shape[-1] >= 16:
        result[..., -2:, -2:] = 0
    return result


def _short_topk(*args: Any) -> tuple[Tensor, Tensor]:
    """topk fills in only its first 16 places."""
    values, indices = aten.topk.default(*args)
    values[..., 16:] = 0
    indices[..., 16:] = 0
    return values, indices


def _cumsum_in_tiles(x: Tensor, dim: int, **options: Any) -> Tensor:
    """A running sum of floats starts again in each tile of 8."""
    tiles = x.split(8, dim) if x.is_floating_point() else [x]
    return torch.cat([aten.cumsum.default(tile, dim, **options) for tile in tiles], dim)


def _input_overwritten(x: Tensor) -> Tensor:
    """SiLU gives the right result, and also writes it over its input."""
    x.copy_(_silu(x))
    return x.clone()


# Collectives


def _bf16_all_reduce(x: Tensor) -> Tensor:
    """A sum over the ranks sends its values as bfloat16."""
    return _all_reduce(x.bfloat16().to(x.dtype))


def _short_all_gather(x: Tensor) -> Tensor:
    """A large gather leaves the last values of the last rank unwritten."""
    result = _all_gather(x)
    if x.numel() >= 64:
        result.view(-1)[-8:] = 0
    return result


FAULTS: dict[str, Kernels] = {
    "tf32": {_linear: _tf32},
    "bf16_positions": {aten.cos.default: _bf16_positions},
    "overflow": {_linear: _overflow},
    "saturation": {_convolution: _saturation},
    "mask_inverted": {_attention: _mask_inverted},
    "mask_ignored": {_attention: _mask_ignored},
    "scale_omitted": {_attention: _scale_omitted},
    "layer_norm_eps": {_layer_norm: _layer_norm_eps},
    "group_norm_eps": {_group_norm: _group_norm_eps},
    "strides_ignored": {_linear: _strides_ignored},
    "last_tile": {_convolution: _last_tile},
    "bf16_accumulator": {_linear: _bf16_accumulator},
    "truncation": {_linear: _truncation},
    "input_overwritten": {_silu: _input_overwritten},
    "short_topk": {aten.topk.default: _short_topk},
    "cumsum_in_tiles": {aten.cumsum.default: _cumsum_in_tiles},
    "bf16_all_reduce": {_all_reduce: _bf16_all_reduce},
    "short_all_gather": {_all_gather: _short_all_gather},
}
