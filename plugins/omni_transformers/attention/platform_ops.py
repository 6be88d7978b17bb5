"""Shows a platform's attention kernel to probes as one op, with a reference in plain torch for parity to use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import AttentionBatch, AttentionKernel, AttentionLayer, AttentionWindow, ScoreChanges
from omni_core.sdk import PLATFORM_OPS, as_one_op
from omni_transformers.attention.portable import unfused_attention
from omni_transformers.attention.windows import is_visible

_PACKED_OP, _CACHED_OP = PLATFORM_OPS[:2]


def as_platform_op(kernel: AttentionKernel, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel:
    """Wrap a kernel in an op whose arguments say all that its plan knows, so that the op can be computed elsewhere."""
    name = _PACKED_OP if batch.block_table is None else _CACHED_OP
    plan = reference_arguments(layer, batch)

    def run_kernel(query: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Tensor:
        changes = others[len(plan) :]
        return kernel(query, keys, values, ScoreChanges(*changes)) if changes else kernel(query, keys, values)

    op = as_one_op(name, run_kernel, reference_attention)
    return lambda query, keys, values, changes=(): op(query, keys, values, *plan, *changes)


def reference_arguments(layer: AttentionLayer, batch: AttentionBatch) -> tuple:
    """The arguments of `reference_attention` that follow the three tensors."""
    pages = None if batch.block_table is None else batch.block_table.tolist()
    return pages, batch.query_lengths, batch.key_lengths, batch.first_positions, tuple(layer.window), layer.scale


def reference_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Sequence[Sequence[int]] | None,
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
    first_positions: Sequence[int],
    window: tuple[int | None, ...],
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute what a backend's kernel does, in the plainest way: a sequence at a time, under a whole mask."""
    if pages is None:
        own_keys = list(keys.split(list(key_lengths)))
        own_values = list(values.split(list(key_lengths)))
    else:
        own_keys = [keys[list(row)].flatten(0, 1)[:length] for row, length in zip(pages, key_lengths, strict=True)]
        own_values = [values[list(row)].flatten(0, 1)[:length] for row, length in zip(pages, key_lengths, strict=True)]

    changes = ScoreChanges(softcap, sinks)
    outputs = []
    sequences = zip(query.split(list(query_lengths)), own_keys, own_values, first_positions, strict=True)
    for own_query, key, value, first_position in sequences:
        positions = torch.arange(first_position, first_position + len(key), device=key.device)
        mask = is_visible(AttentionWindow(*window), positions[-len(own_query) :, None], positions)
        own_query, key, value = (tensor.transpose(0, 1)[None] for tensor in (own_query, key, value))
        if changes.is_empty:
            output = F.scaled_dot_product_attention(own_query, key, value, mask, scale=scale, enable_gqa=True)
        else:
            output = unfused_attention(own_query, key, value, mask, scale, changes)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
