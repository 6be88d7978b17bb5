"""Faults of kinds that real devices have had. The setting `sim_faults` switches them on, to try out parity."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Kernels = dict[Any, Callable[..., Any]]
_attention, _linear = aten.scaled_dot_product_attention.default, aten.linear.default
_layer_norm, _group_norm = aten.native_layer_norm.default, aten.native_group_norm.default


def _cut(x: Tensor | None, dropped_bits: int) -> Any:
    if x is None:
        return None
    return (x.float().contiguous().view(torch.int32) >> dropped_bits << dropped_bits).view(torch.float32).to(x.dtype)


def _tf32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear(_cut(x, 13), _cut(weight, 13), bias)


def _truncation(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    exact = _linear(x.float(), weight.float(), None if bias is None else bias.float())
    return _cut(exact, 16 if x.dtype == torch.bfloat16 else 0).to(x.dtype)


def _bf16_accumulator(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    total = torch.zeros((), dtype=torch.bfloat16)
    for part, weights in zip(x.split(8, -1), weight.split(8, -1), strict=True):
        total = total + _linear(part, weights).bfloat16()
    return total.to(x.dtype) + (0 if bias is None else bias)


def _strides_ignored(x: Tensor, *rest: Any) -> Tensor:
    in_memory_order = x.permute(sorted(range(x.dim()), key=lambda axis: -x.stride()[axis]))
    return _linear(in_memory_order.reshape(x.shape), *rest)


def _last_tile(*arguments: Any) -> Tensor:
    result = aten.convolution.default(*arguments)
    if result.shape[-1] >= 16:
        result[..., -2:, -2:] = 0
    return result


def _input_overwritten(x: Tensor) -> Tensor:
    return x.copy_(aten.silu.default(x)).clone()


def _masked(change: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor]:
    """`change` gets the mask as flags: true where a query may see a key."""

    def attention(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **rest: Any
    ) -> Tensor:
        mask = torch.ones(q.shape[-2], k.shape[-2]).tril() > 0 if causal else mask
        flags = mask if mask is None or mask.dtype == torch.bool else mask == 0
        return _attention(q, k, v, None if flags is None else change(flags), p, **rest)

    return attention


FAULTS: dict[str, Kernels] = {
    "tf32": {_linear: _tf32},
    "bf16_positions": {aten.cos.default: lambda x: x.bfloat16().to(x.dtype).cos()},
    "overflow": {_linear: lambda *a: (_linear(*a) * 2**14).half().to(a[0].dtype) / 2**14},
    "saturation": {aten.convolution.default: lambda *a: aten.convolution.default(*a).clamp(-4, 4)},
    "mask_inverted": {_attention: _masked(lambda mask: ~mask)},
    "mask_ignored": {_attention: _masked(lambda mask: None)},
    "scale_omitted": {_attention: lambda *a, **options: _attention(*a, **{**options, "scale": 1.0})},
    "layer_norm_eps": {_layer_norm: lambda *a: _layer_norm(*a[:-1], 1e-2)},
    "group_norm_eps": {_group_norm: lambda *a: _group_norm(*a[:-1], 1e-2)},
    "strides_ignored": {_linear: _strides_ignored},
    "last_tile": {aten.convolution.default: _last_tile},
    "bf16_accumulator": {_linear: _bf16_accumulator},
    "truncation": {_linear: _truncation},
    "input_overwritten": {aten.silu.default: _input_overwritten},
}
