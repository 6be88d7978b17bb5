"""The functions that compute attention: a platform's tuned kernels, and plain torch for any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import Platform
from omni_core.sdk import PLATFORM_OPS, as_one_op


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention, besides the mask."""

    scale: float | None  # None is the usual one over the square root of the head size
    softcap: float | None  # a bound on the scores, as in Gemma 2
    sinks: Tensor | None  # a further score for each head, which takes weight away from the keys, as in GPT-OSS

    @property
    def is_standard(self) -> bool:
        """Whether a fused kernel can compute it."""
        return self.softcap is None and self.sinks is None


class TunedKernels:
    """A platform's attention kernels, each wrapped as one op that a probe can check or replace.

    They take the arguments of the `Platform` methods of the same names, and return None if there is no such kernel.
    """

    def __init__(self, platform: Platform) -> None:
        packed_name, cached_name = PLATFORM_OPS
        self.packed_attention = as_one_op(packed_name, platform.packed_attention, _reference_packed_attention)
        self.cached_attention = as_one_op(cached_name, platform.cached_attention, _reference_cached_attention)


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Compute attention on tensors of shape [sequences, heads, tokens, head size]. The mask is added to the scores."""
    if not options.is_standard:
        return _unfused_attention(query, key, value, mask, options)
    num_sequences, num_heads, num_queries, head_size = query.shape
    num_kv_heads = key.shape[1]
    if num_queries > 1:
        has_groups = num_heads != num_kv_heads
        return F.scaled_dot_product_attention(query, key, value, mask, scale=options.scale, enable_gqa=has_groups)
    # Heads that share their keys are passed as several queries of one head, so that the keys are read only once.
    grouped_query = query.reshape(num_sequences, num_kv_heads, -1, head_size)
    output = F.scaled_dot_product_attention(grouped_query, key, value, mask, scale=options.scale)
    return output.reshape(num_sequences, num_heads, 1, -1)


def _unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Compute attention step by step, which a soft cap or sinks need."""
    num_sequences, num_heads, num_queries, head_size = query.shape
    num_keys = key.shape[2]
    key = key.repeat_interleave(num_heads // key.shape[1], dim=1)
    value = value.repeat_interleave(num_heads // value.shape[1], dim=1)

    scores = query @ key.transpose(2, 3) * (options.scale or head_size**-0.5)
    if options.softcap is not None:
        scores = (scores / options.softcap).tanh() * options.softcap
    if mask is not None:
        scores = scores + mask
    if options.sinks is not None:
        sinks = options.sinks.view(1, -1, 1, 1).expand(num_sequences, -1, num_queries, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., :num_keys]
    return weights.to(value.dtype) @ value


def _reference_packed_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
) -> Tensor:
    """Compute in plain torch what `Platform.packed_attention` does."""
    return _attend_one_by_one(query.split(list(lengths)), key, value, lengths, scale)


def _reference_cached_attention(
    query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
) -> Tensor:
    """Compute in plain torch what `Platform.cached_attention` does."""
    return _attend_one_by_one(query.split(1), keys[slots], values[slots], lengths, scale)


def _attend_one_by_one(
    queries: Sequence[Tensor], keys: Tensor, values: Tensor, lengths: Sequence[int], scale: float
) -> Tensor:
    """Let each sequence's queries attend to its own keys, which lie end to end and have these lengths."""
    outputs = []
    for query, key, value in zip(queries, keys.split(list(lengths)), values.split(list(lengths)), strict=True):
        output = F.scaled_dot_product_attention(
            query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)
