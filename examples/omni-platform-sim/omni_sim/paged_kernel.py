"""The host's side of the ops `sim::paged_attention` and `sim::row_attention`."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from omni_sim.faults import Kernels

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def paged_attention(
    kernels: Kernels,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_lengths: Tensor,
    page_starts: Tensor,
    pages: Tensor,
    scale: float,
    before: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attend with one query for each sequence, which sees `before` earlier keys. `kernels` has any planted faults."""
    attention: Callable[..., Any] = kernels.get(_ATTENTION, _ATTENTION)
    page_size = keys.shape[1]
    output = query.new_zeros((*query.shape[:2], values.shape[-1]))
    for length in set(key_lengths.tolist()) - {0}:  # sequences of one length share a call, which then needs no mask
        [rows] = torch.where(key_lengths == length)
        seen = torch.arange(0 if before is None else max(length - 1 - before, 0), length)
        slots = pages[page_starts[rows, None] + seen // page_size].long() * page_size + seen % page_size
        key, value = (cache.flatten(0, 1)[slots].transpose(1, 2) for cache in (keys, values))
        own_query = query[rows, :, None]
        if softcap is None and sinks is None:
            output[rows] = attention(own_query, key, value, scale=scale, enable_gqa=True)[:, :, 0]
        else:
            output[rows] = _with_score_changes(own_query, key, value, scale, softcap, sinks)[:, :, 0].to(query.dtype)
    return output


def row_attention(
    kernels: Kernels,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    max_length: int,
    scale: float,
    before: int | None,
    after: int | None,
) -> Tensor:
    """Attend within each of a row's texts. Like a GPU's grid, it does not reach a token past `max_length`."""
    attention: Callable[..., Any] = kernels.get(_ATTENTION, _ATTENTION)
    output = query.new_full((*query.shape[:2], values.shape[-1]), torch.nan)
    start = 0
    for length, texts in groupby(starts.diff().tolist()):  # neighbours of one length share a call
        count = len(list(texts))
        rows = slice(start, start + count * length)
        start = rows.stop
        if 0 < length <= max_length:
            mask = None
            if (before, after) != (None, None):
                mask = torch.ones(length, length, dtype=torch.bool).tril(length if after is None else after)
                mask = mask.triu(-length if before is None else -before)
            parts = [each[rows].unflatten(0, (count, length)).transpose(1, 2) for each in (query, keys, values)]
            output[rows] = attention(*parts, mask, scale=scale, enable_gqa=True).transpose(1, 2).flatten(0, 1)
    return output


def _with_score_changes(
    query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    key, value = (each.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = query.float() @ key.mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.float()[:, None, None])
    return (scores - log_total).exp() @ value
