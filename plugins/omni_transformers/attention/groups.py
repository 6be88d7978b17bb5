"""Attention in plain torch for the spans of a packed row. Spans of like shape form a group, which is one call."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from omni_transformers.attention.kernels import AttentionOptions, torch_attention
from omni_transformers.attention.packing import PackedRow, Span

# transformers' description of a mask: given the indices of a sequence, a head, a query and a key, may the query see it?
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_MAX_GATHERED_TOKENS = 16384  # bounds the copy that a group reads from the cache


class Group:
    """Neighbouring spans of equal size. Either all begin their sequences, or all have a past in the KV cache."""

    def __init__(
        self, spans: list[Span], offset: int, slots_by_ticket: Mapping[int, np.ndarray], device: torch.device
    ) -> None:
        self._spans = spans
        self._slots_by_ticket = slots_by_ticket
        self._device = device
        self._num_queries = spans[0].num_tokens  # of each span
        self.slice = slice(offset, offset + len(spans) * self._num_queries)  # of the row
        self.has_past = spans[-1].start > 0

    def mask(self, mask_function: MaskFunction, dtype: torch.dtype) -> Tensor | None:
        """Evaluate the model's mask on the spans' true positions. The result is None if it hides nothing."""
        # Spans without a past all have the same positions, so they share one mask.
        spans = self._spans if self.has_past else self._spans[:1]
        ends = torch.tensor([span.end for span in spans]).to(self._device).view(-1, 1, 1, 1)
        query_positions = ends + torch.arange(-self._num_queries, 0, device=self._device).view(1, 1, -1, 1)
        key_positions = torch.arange(spans[-1].end, device=self._device).view(1, 1, 1, -1)
        zero = torch.tensor([[[[0]]]]).to(self._device)

        is_visible = mask_function(zero, zero, query_positions, key_positions) & (key_positions < ends)
        is_hidden = ~is_visible.expand(len(spans), 1, self._num_queries, -1)
        if not is_hidden.any():
            return None
        return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Return the group's part of the output. All tensors but the mask have the shape [tokens, heads, head size].

        `query` is the whole row's. So are `keys` and `values`, unless the group has a past: then they are the cache's.
        """
        query = self._by_sequence(query[self.slice])
        keys = self._by_sequence(self._select(keys))
        values = self._by_sequence(self._select(values))
        output = torch_attention(query, keys, values, mask, options)
        return output.transpose(1, 2).flatten(0, 1)

    def _by_sequence(self, tensor: Tensor) -> Tensor:
        """Go from [tokens, heads, head size] to [sequences, heads, tokens, head size]."""
        return tensor.unflatten(0, (len(self._spans), -1)).transpose(1, 2)

    def _select(self, tensor: Tensor) -> Tensor:
        """Take the group's own keys or values from those of the row or of the cache."""
        if not self.has_past:
            return tensor[self.slice]
        if isinstance(self._cache_index, slice):
            return tensor[self._cache_index]
        return tensor.index_select(0, self._cache_index)

    @cached_property
    def _cache_index(self) -> Tensor | slice:
        """The cache slots of the sequences, each padded to the longest. A slice, where one will do, saves a copy."""
        slots = [self._slots_by_ticket[span.ticket] for span in self._spans]
        if len(slots) == 1 and (np.diff(slots[0]) == 1).all():
            return slice(slots[0][0], slots[0][-1] + 1)
        # A shorter sequence repeats its own last slot. Another sequence's could hold NaN, which no mask hides.
        indices = np.arange(len(slots[-1]))
        padded = [own_slots.take(indices, mode="clip") for own_slots in slots]
        return torch.from_numpy(np.concatenate(padded)).to(self._device)


def form_groups(row: PackedRow, slots_by_ticket: Mapping[int, np.ndarray], device: torch.device) -> list[Group]:
    """Divide the row's spans into groups, in the row's order."""
    span_lists: list[list[Span]] = []
    for span in row.spans:
        if span_lists and _may_join(span, span_lists[-1]):
            span_lists[-1].append(span)
        else:
            span_lists.append([span])
    return [Group(spans, row.slices[spans[0].ticket].start, slots_by_ticket, device) for spans in span_lists]


def _may_join(span: Span, group: list[Span]) -> bool:
    """Whether a span can share a call with those before it in the row, of which the first has the shortest past."""
    first = group[0]
    if span.num_tokens != first.num_tokens:
        return False
    if span.start == 0 and first.start == 0:
        return True
    # The pasts are padded to the longest. That pays only for single tokens whose pasts are of about one length.
    has_like_past = span.end <= first.end * 1.25 + 32
    return span.num_tokens == 1 and has_like_past and span.end * (len(group) + 1) <= _MAX_GATHERED_TOKENS
