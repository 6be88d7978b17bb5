"""An attention backend made of `Platform.packed_attention` and `Platform.cached_attention`."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from torch import Tensor

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, Platform
from omni_transformers.attention.portable import PortableAttention, slots_of
from omni_transformers.attention.windows import BIDIRECTIONAL, CAUSAL


def overrides_attention_methods(platform: Platform) -> bool:
    """Whether the platform's class defines either method more recently than it defines `attention_backend`."""
    for owner in type(platform).__mro__:
        if "attention_backend" in vars(owner):
            return False
        if "packed_attention" in vars(owner) or "cached_attention" in vars(owner):
            return True
    return False


class MethodBackend(AttentionBackend):
    """Serves an encoder's texts, and each reply's next token."""

    def __init__(self, platform: Platform, page_size: int) -> None:
        self.name = f"{platform.name}'s attention methods"
        self.page_size = page_size
        self._platform = platform

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        method = self._method_for(layer, batch)
        if method is None:
            return None
        portable = cache(partial(PortableAttention, layer, batch, self.page_size))

        def kernel(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            output = method(query, keys, values)
            if output is None:  # a method may decline any input, and says so only when it is called
                return portable()(query, keys, values)
            return output

        return kernel

    def _method_for(self, layer: AttentionLayer, batch: AttentionBatch) -> Callable[..., Tensor | None] | None:
        platform = self._platform
        lengths = batch.key_lengths
        if batch.block_table is None:
            if layer.window != BIDIRECTIONAL:
                return None
            return lambda query, key, value: platform.packed_attention(query, key, value, lengths, layer.scale)

        if layer.window != CAUSAL or max(batch.query_lengths) > 1:
            return None
        rows = zip(batch.block_table, lengths, strict=True)
        slots = batch.upload(np.concatenate([slots_of(row, np.arange(length), self.page_size) for row, length in rows]))
        return lambda query, keys, values: platform.cached_attention(
            query, keys.flatten(0, 1), values.flatten(0, 1), slots, lengths, layer.scale
        )
