"""Computes the attention of every layer for one packed row. Each token attends only to its own sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core import AttentionBatch, AttentionKernel, AttentionLayer, ScoreChanges
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.cache.kv_cache import KvCache
from omni_transformers.transfers import Transfers


class RowAttention:
    """Plans each kind of layer when the first of that kind asks. The later ones reuse the plan."""

    def __init__(self, row: PackedRow, cache: KvCache | None, backends: Backends, transfers: Transfers) -> None:
        """An encoder has no `cache`, as it reads each text whole."""
        self._cache = cache
        self._backends = backends
        self._transfers = transfers
        self._plans: dict[tuple[AttentionLayer, bool], list] = {}
        # The spans of one token come first in the row. They are a batch of their own, as other kernels suit them.
        self._num_decoding = sum(span.num_tokens == 1 for span in row.spans) if cache else 0
        parts = (row.spans[: self._num_decoding], row.spans[self._num_decoding :])
        self._parts = [spans for spans in parts if spans]

    def attend(
        self, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
    ) -> Tensor:
        """Compute one layer's attention. With a cache, `keys` and `values` are its pages, with the row's written."""
        is_standard = changes.is_empty
        kernels = self._plans.get((layer, is_standard))
        if kernels is None:
            kernels = [self._plan(layer, spans, is_standard) for spans in self._parts]
            self._plans[layer, is_standard] = kernels

        arguments = (keys, values) if is_standard else (keys, values, changes)
        if len(kernels) == 1:
            return kernels[0](query, *arguments)
        decode, prefill = kernels
        count = self._num_decoding
        return torch.cat([decode(query[:count], *arguments), prefill(query[count:], *arguments)])

    def _plan(self, layer: AttentionLayer, spans: Sequence[Span], is_standard: bool) -> AttentionKernel:
        query_lengths = [span.num_tokens for span in spans]
        batch = AttentionBatch(query_lengths, query_lengths, [0] * len(spans), None, self._transfers.upload)
        if self._cache:
            pasts = self._cache.tables_of(layer).pasts(spans)
            batch = AttentionBatch(
                query_lengths, pasts.key_lengths, pasts.first_positions, pasts.block_table(), self._transfers.upload
            )
        return self._backends.plan(layer, batch, has_changes=not is_standard)
