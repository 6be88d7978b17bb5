"""The keys and values of all running sequences, in pages, and the states of any recurrent layers.

Layers that look equally far back share a pool of pages and a block table for each sequence: a token has the same slot
in all of them. So the layers that have a sliding window can drop their past while the others keep theirs.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor

from omni_core import AttentionLayer, RunnerSpec
from omni_core.sdk import switched
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import PackedRow
from omni_transformers.cache.block_tables import BlockTables
from omni_transformers.cache.page_pool import PagePool
from omni_transformers.cache.state_cache import SPARE_SLOTS, StateCache


class CacheSize(NamedTuple):
    """How much a cache holds."""

    tokens: int  # over all sequences, in the layers that keep their whole past
    pool_tokens: dict[int | None, int]  # by how far back the pool's layers look
    idle_share: float = 1  # of each pool, how much may hold cached prompts that no request is using
    state_slots: int = 0


def token_bytes(layer: AttentionLayer) -> int:
    """The size of one token's key and value in a layer."""
    return layer.num_kv_heads * (layer.head_size + layer.value_size) * layer.dtype.itemsize


class KvCache:
    """A tensor of keys and one of values for each layer, of shape [pages, page size, heads, head size]."""

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        size: CacheSize,
        backends: Backends,
        spec: RunnerSpec,
        state_shapes: Sequence[tuple[int, ...]] = (),
    ) -> None:
        self.page_size = page_size = backends.page_size
        self.tables: list[BlockTables] = []
        self._pool_numbers: dict[int | None, int] = {}
        probes_bounds = [probe.max_cached_tokens / page_size for probe in spec.probes if probe.max_cached_tokens]
        for keys_before, num_tokens in size.pool_tokens.items():
            num_pages = ceil(num_tokens / page_size)
            pool = PagePool(num_pages, max_idle_pages=ceil(min([num_pages * size.idle_share, *probes_bounds])))
            self._pool_numbers[keys_before] = len(self.tables)
            self.tables.append(BlockTables(pool, page_size, keys_before))
        self._largest_tables = max(self.tables, key=lambda tables: tables.pool.num_pages)

        self._writers = [backends.cache_writer(layer) for layer in layers]
        self.stores: list[tuple[Tensor, Tensor]] = []
        device = spec.platform.device(spec.device_index)
        # A probe that checks a write sees the whole tensor, where leftover values could hide an error.
        allocate = torch.zeros if spec.probes and not spec.platform.is_host else torch.empty
        # `deterministic` would fill the tensors, and so take all their host memory at once.
        with switched(torch.utils.deterministic, fill_uninitialized_memory=False):
            for layer in layers:
                # The extra page belongs to no sequence. A graph's padding and its trial write there.
                shape = (self.spare_pages()[self.pool_number(layer)] + 1, page_size, layer.num_kv_heads)
                keys = allocate((*shape, layer.head_size), dtype=layer.dtype, device=device)
                values = allocate((*shape, layer.value_size), dtype=layer.dtype, device=device)
                self.stores.append((keys, values))
            num_slots = size.state_slots + SPARE_SLOTS
            states = [allocate((num_slots, *shape), dtype=torch.float32, device=device) for shape in state_shapes]
        self.states = StateCache(states, page_size, size.idle_share) if states else None

    def pool_number(self, layer: AttentionLayer) -> int:
        return self._pool_numbers[layer.window.before]

    def reserve(self, row: PackedRow) -> np.ndarray:
        """Find room for a row, or raise `CacheFullError`. Return the slot of each token, in a row for each pool."""
        for tables in self.tables:
            for span in row.spans:
                tables.reserve(span)
        return np.stack([np.concatenate([tables.slots(span) for span in row.spans]) for tables in self.tables])

    def spare_pages(self) -> list[int]:
        """For each pool, the page that no sequence has."""
        return [tables.pool.num_pages for tables in self.tables]

    def write(self, number: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a row's keys and values in these slots of a layer, and return all the pages of that layer."""
        keys, values = self.stores[number]
        self._writers[number](keys, slots, key.to(keys.dtype))
        self._writers[number](values, slots, value)
        return keys, values

    def share_of(self, ticket: int) -> int:
        """How many tokens' worth of the largest pool a sequence holds."""
        return self._largest_tables.share_of(ticket)

    def release(self, ticket: int) -> None:
        """Free the pages and states of a sequence, if it is known."""
        for tables in self.tables:
            tables.release(ticket)
        if self.states:
            self.states.release(ticket)
