"""The attention of every layer in one pass through a model. Each token attends only to its own sequence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omni_core import AttentionBatch, AttentionKernel, AttentionLayer, ScoreChanges
from omni_core.sdk import TrialError
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.cache.block_tables import PastKeys
from omni_transformers.cache.kv_cache import KvCache

# Computes a layer's attention from its queries, keys and values. With a cache, the keys and values are its pages, and
# the first argument says which of the pass's block tables the layer uses.
PassAttention = Callable[[int, AttentionLayer, Tensor, Tensor, Tensor, ScoreChanges], Tensor]


def planned_once(plan: Callable[[int, AttentionLayer, bool], AttentionKernel]) -> PassAttention:
    """Let the first layer of each kind plan a kernel for the later ones. `plan` is told if it needs `ScoreChanges`."""
    kernels: dict[tuple[int, AttentionLayer, bool], AttentionKernel] = {}

    def attend(
        number: int, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
    ) -> Tensor:
        has_changes = not changes.is_empty
        kernel = kernels.get((number, layer, has_changes))
        if kernel is None:
            kernel = kernels[number, layer, has_changes] = plan(number, layer, has_changes)
        return kernel(query, keys, values, changes) if has_changes else kernel(query, keys, values)

    return attend


def planned_for_graph(plan: Callable[[int, AttentionLayer, bool], AttentionKernel | None]) -> PassAttention:
    """`planned_once` for a device's graph, which cannot fall back to plain torch if the platform has no kernel."""

    def plan_or_raise(number: int, layer: AttentionLayer, has_changes: bool) -> AttentionKernel:
        kernel = plan(number, layer, has_changes)
        if kernel is None:
            raise TrialError("the platform has no attention kernel for it that a graph can hold")
        return kernel

    return planned_once(plan_or_raise)


def encoder_attention(lengths: list[int], backends: Backends) -> PassAttention:
    """Attention for a row of whole texts, which needs no cache."""
    batch = AttentionBatch(lengths, lengths, [0] * len(lengths), None, backends.upload)
    return planned_once(lambda number, layer, has_changes: backends.plan(layer, batch, has_changes))


def row_attention(row: PackedRow, cache: KvCache, backends: Backends) -> PassAttention:
    """Attention for a row of a language model. Its decoding tokens come first, and get another kernel than prefill."""
    count = sum(span.num_tokens == 1 for span in row.spans)  # of the decoding tokens

    def plan(pool: int, layer: AttentionLayer, has_changes: bool) -> AttentionKernel:
        def plan_part(spans: Sequence[Span]) -> AttentionKernel:
            batch = _paged_batch([span.num_tokens for span in spans], cache.tables[pool].pasts(spans), backends)
            return backends.plan(layer, batch, has_changes)

        if count in (0, len(row.spans)):
            return plan_part(row.spans)
        decode, prefill = plan_part(row.spans[:count]), plan_part(row.spans[count:])
        return lambda query, *rest: torch.cat([decode(query[:count], *rest), prefill(query[count:], *rest)])

    return planned_once(plan)


def step_attention(pasts: list[PastKeys], backends: Backends) -> PassAttention:
    """Attention for a decoding step, outside a device's graph. Any further queries are padding, and get zeros."""

    def plan(number: int, layer: AttentionLayer, has_changes: bool) -> AttentionKernel:
        past = pasts[number]
        count = len(past.key_lengths)
        kernel = backends.plan(layer, _paged_batch([1] * count, past, backends), has_changes) if count else None

        def attend_padded(query: Tensor, *rest: object) -> Tensor:
            if kernel and count == len(query):
                return kernel(query, *rest)
            output = query.new_zeros((len(query), layer.num_heads, layer.value_size))
            if kernel:
                output[:count] = kernel(query[:count], *rest)
            return output

        return attend_padded

    return planned_once(plan)


def _paged_batch(query_lengths: list[int], past: PastKeys, backends: Backends) -> AttentionBatch:
    return AttentionBatch(query_lengths, past.key_lengths, past.first_positions, past.block_table(), backends.upload)
