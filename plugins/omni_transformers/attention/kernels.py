"""A platform's attention kernels, each as one op that a probe can check or replace."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import Platform
from omni_core.sdk import as_one_op


class Kernels(NamedTuple):
    packed: Callable[..., Tensor | None]
    cached: Callable[..., Tensor | None]


@lru_cache(maxsize=8)
def tuned_attention(platform: Platform) -> Kernels:
    return Kernels(
        as_one_op("packed_attention", platform.packed_attention, _packed),
        as_one_op("cached_attention", platform.cached_attention, _cached),
    )


def _each(queries: Any, keys: Tensor, values: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    parts = []
    for sequence in zip(queries, keys.split(list(lengths)), values.split(list(lengths)), strict=True):
        q, k, v = (tensor.transpose(0, 1) for tensor in sequence)
        parts.append(F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def _packed(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    return _each(query.split(list(lengths)), key, value, lengths, scale)


def _cached(query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    return _each(query.split(1), keys[slots], values[slots], lengths, scale)
