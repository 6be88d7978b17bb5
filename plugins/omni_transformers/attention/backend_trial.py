"""Compares a backend's kernel with plain torch on a made-up batch of long sequences in scattered pages."""

import math

import numpy as np
import torch

from omni_core import AttentionBackend, AttentionBatch, AttentionLayer, RunnerSpec, ScoreChanges, write_to_slots
from omni_core.sdk import Transfers, TrialError
from omni_transformers.attention.platform_ops import reference_arguments, reference_attention
from omni_transformers.attention.portable import slots_of
from omni_transformers.trials import require_same_work

_SMALL_WINDOW = 21  # stands for a model's own, which no short batch would fill
_SOFTCAP = 2.0  # low enough to change scores of about 1


def try_backend(
    backend: AttentionBackend,
    layer: AttentionLayer,
    is_paged: bool,
    is_decoding: bool,
    has_changes: bool,
    spec: RunnerSpec,
) -> None:
    """Raise `TrialError` if the backend serves such a layer and batch, and gives a wrong result."""
    window = layer.window
    small_window = window._replace(
        before=window.before and _SMALL_WINDOW,
        after=window.after and _SMALL_WINDOW,
        chunk=window.chunk and _SMALL_WINDOW + 1,
    )
    layer = layer._replace(window=small_window)
    transfers = Transfers(spec)
    batch = _make_batch(backend.page_size, is_paged, is_decoding, transfers)
    kernel = backend.plan(layer, batch)
    if kernel is None:
        return

    generator = np.random.default_rng(0)
    query = generator.standard_normal((sum(batch.query_lengths), layer.num_heads, layer.head_size), np.float32)
    query /= layer.scale * math.sqrt(layer.head_size)  # so that the scores are about 1, whatever the scale
    keys = _make_keys(generator, batch, backend.page_size, (layer.num_kv_heads, layer.head_size))
    values = _make_keys(generator, batch, backend.page_size, (layer.num_kv_heads, layer.value_size))
    with spec.platform.host_context():
        inputs = [torch.from_numpy(array).to(layer.dtype) for array in (query, keys, values)]
        changes = ScoreChanges(_SOFTCAP, torch.linspace(-1, 3, layer.num_heads)) if has_changes else ScoreChanges()
    arguments: list[object] = [transfers.upload(tensor) for tensor in inputs]
    if changes.sinks is not None:
        arguments.append(changes._replace(sinks=transfers.upload(changes.sinks)))
    output = kernel(*arguments).cpu()
    with spec.platform.host_context():
        wide_query, wide_keys, wide_values = (tensor.float() for tensor in inputs)
        options: tuple = (*reference_arguments(layer, batch), *changes)
        expected = reference_attention(wide_query, wide_keys, wide_values, *options)
        require_same_work(output, expected, layer.dtype, spec)


def try_write(backend: AttentionBackend, layer: AttentionLayer, spec: RunnerSpec) -> None:
    """Raise `TrialError` unless the backend writes rows, whose heads lie apart, to their slots and to no others."""
    transfers = Transfers(spec)
    slots = np.array([backend.page_size, 0], dtype=np.int64)
    shape = (layer.num_kv_heads, len(slots), layer.head_size)
    rows = transfers.upload(np.arange(math.prod(shape), dtype=np.float32).reshape(shape) % 251).to(layer.dtype)
    caches = [rows.new_zeros((2, backend.page_size, layer.num_kv_heads, layer.head_size)) for _ in range(2)]
    for write, cache in zip((backend.write, write_to_slots), caches, strict=True):
        write(cache, transfers.upload(slots), rows.transpose(0, 1))
    if not torch.equal(*caches):
        raise TrialError("it stores other values")


def _make_batch(page_size: int, is_paged: bool, is_decoding: bool, transfers: Transfers) -> AttentionBatch:
    """Three sequences. If they are paged, they end within a page and at its end, and their pages are out of order."""
    if not is_paged:
        lengths = [1, 19, 70]
        return AttentionBatch(lengths, lengths, [0, 0, 0], None, transfers.upload)
    query_lengths = [1, 1, 1] if is_decoding else [5, 9, 35]
    key_lengths = [5, page_size, 2 * page_size + 7]
    block_table = np.array([[3, 3, 3], [1, 1, 1], [4, 0, 2]], dtype=np.int32)
    return AttentionBatch(query_lengths, key_lengths, [0, 0, 0], block_table, transfers.upload)


def _make_keys(generator: np.random.Generator, batch: AttentionBatch, page_size: int, shape: tuple) -> np.ndarray:
    """Random keys or values. A slot that belongs to no sequence holds NaN, as a failed request may leave it."""
    if batch.block_table is None:
        return generator.standard_normal((sum(batch.key_lengths), *shape), np.float32)
    num_pages = batch.block_table.max() + 1
    cache = np.full((num_pages * page_size, *shape), np.nan, np.float32)
    for pages, length in zip(batch.block_table, batch.key_lengths, strict=True):
        cache[slots_of(pages, np.arange(length), page_size)] = generator.standard_normal((length, *shape), np.float32)
    return cache.reshape(num_pages, page_size, *shape)
