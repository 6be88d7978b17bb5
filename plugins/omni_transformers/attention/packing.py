"""Runs a stock model on sequences that are packed end to end in one row, so that nothing is padded.

Only attention mixes tokens, so only attention is replaced, through transformers' own interface. The model still
says who may see whom: its mask function is evaluated on each sequence's true positions.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional as F
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from omni_core import RunnerSpec
from omni_transformers.attention.kernels import tuned_attention
from omni_transformers.attention.kv_cache import KvCache

PACKED_ATTENTION = "omni_packed"
_GATHERED_TOKENS = 16384  # bounds the copy that a group of sequences reads from the cache
_KNOWN_TENSOR_OPTIONS = ("position_ids", "s_aux")
_current: ContextVar["Packing"] = ContextVar("packing")


@dataclass(frozen=True)
class Span:
    """The tokens of one sequence that a pass computes."""

    ticket: int
    start: int
    end: int
    tokens: Sequence[int]  # all of the sequence so far


def _own_positions(span: Span) -> np.ndarray:
    return np.arange(span.start, span.end)


@dataclass
class _Group:
    """Sequences that share one call of attention."""

    spans: list[Span]
    offset: int  # in the packed row
    slots: torch.Tensor | slice | None = None  # None if they have no past

    @property
    def width(self) -> int:
        return self.spans[0].end - self.spans[0].start

    def takes(self, span: Span) -> bool:
        """Spans come shortest first. Single tokens join if their pasts are of about one length."""
        first = self.spans[0]
        if span.end - span.start != self.width:
            return False
        alike = span.end <= first.end * 1.25 + 32 and span.end * (len(self.spans) + 1) <= _GATHERED_TOKENS
        return span.start == first.start == 0 or (self.width == 1 and alike)


class _Masks(NamedTuple):
    rule: Callable[..., torch.Tensor]
    by_group: list[torch.Tensor | None]


class Packing:
    """One pass: where each span lies in the row, and in the cache."""

    def __init__(self, spans: Sequence[Span], spec: RunnerSpec, cache: KvCache | None = None) -> None:
        self._device, self._cache, self._layer = spec.platform.device(spec.device_index), cache, 0
        self._kernels = tuned_attention(spec.platform) if spec.settings.tuned else None
        self._groups: list[_Group] = []
        self.rows: dict[int, slice] = {}  # by ticket
        self.positions = torch.empty(0)  # of each token of the row in its own sequence, once the pass runs
        self.unwindowed_layers: set[int | None] = set()  # that the pass has seen attend to their whole past
        self._spans = sorted(spans, key=lambda span: (span.end - span.start, span.end))
        offset = 0
        for span in self._spans:
            if self._groups and self._groups[-1].takes(span):
                self._groups[-1].spans.append(span)
            else:
                self._groups.append(_Group([span], offset))
            self.rows[span.ticket] = slice(offset, offset := offset + span.end - span.start)
        if cache:
            slots = {span.ticket: cache.slots(span.ticket, span.end) for span in spans}
            self._written = self._tensor(np.concatenate([slots[span.ticket][span.start :] for span in self._spans]))
            pasts = [slots[span.ticket] for span in self._spans if span.end - span.start == 1]
            self._past_lengths = [len(past) for past in pasts]
            self._past_slots = self._tensor(np.concatenate(pasts) if pasts else [])
            for group in self._groups:
                if group.spans[-1].start:
                    group.slots = self._index([slots[span.ticket] for span in group.spans])

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self._device)

    def _index(self, slots: list[np.ndarray]) -> torch.Tensor | slice:
        if len(slots) == 1 and (np.diff(slots[0]) == 1).all():
            return slice(slots[0][0], slots[0][-1] + 1)
        # A shorter past repeats its own last slot: a stranger's could hold NaN, which no mask hides.
        reach = np.arange(len(slots[-1]))
        return self._tensor(np.concatenate([own.take(reach, mode="clip") for own in slots]))

    def run(self, model: Any, positions_of: Callable[[Span], np.ndarray] = _own_positions, **arguments: Any) -> Any:
        ids = self._tensor([[token for span in self._spans for token in span.tokens[span.start : span.end]]])
        self.positions = self._tensor(np.concatenate([positions_of(span) for span in self._spans]))
        token = _current.set(self)
        try:  # the mask of ones keeps transformers from guessing where the sequences are
            return model(ids, attention_mask=torch.ones_like(ids), position_ids=self.positions[None], **arguments)
        finally:
            _current.reset(token)

    def masks(self, sees: Callable[..., torch.Tensor], dtype: torch.dtype) -> _Masks:
        self._layer = 0  # a pass begins with its masks, and a probe may repeat one
        if sees is bidirectional_mask_function and not self._cache:
            return _Masks(sees, [None] * len(self._groups))
        masks: list[torch.Tensor | None] = []
        zero = self._tensor([[[[0]]]])
        for group in self._groups:
            spans = group.spans if group.slots is not None else group.spans[:1]
            ends = self._tensor([span.end for span in spans]).view(-1, 1, 1, 1)
            queries = ends + torch.arange(-group.width, 0, device=self._device).view(1, 1, -1, 1)
            keys = torch.arange(spans[-1].end, device=self._device).view(1, 1, 1, -1)
            visible = sees(zero, zero, queries, keys) & (keys < ends)
            hidden = ~visible.expand(len(spans), 1, group.width, -1)
            masks.append(
                torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf) if hidden.any() else None
            )
        return _Masks(sees, masks)

    def attend(self, query: Any, key: Any, value: Any, masks: _Masks, **options: Any) -> torch.Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
        stores = self._cache.write(self._layer, self._written, key, value) if self._cache else (key, value)
        self._layer += 1
        tuned = self._tuned(query, stores, masks, **options)
        parts, done = ([], 0) if tuned is None else ([tuned], len(tuned))
        for group, mask in zip(self._groups, masks.by_group, strict=True):
            if group.offset < done:
                continue
            count, width, slots = len(group.spans), group.width, group.slots
            rows = slice(group.offset, group.offset + count * width)
            if slots is None:
                past = [key[rows], value[rows]]
            else:
                past = [store[slots] if isinstance(slots, slice) else store.index_select(0, slots) for store in stores]
            q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in (query[rows], *past))
            parts.append(_attention(q, k, v, mask, **options).transpose(1, 2).reshape(count * width, -1, v.shape[-1]))
        return (parts[0] if len(parts) == 1 else torch.cat(parts))[None]

    def _tuned(self, query: Any, stores: Any, masks: _Masks, scale: Any, softcap: Any, sinks: Any) -> Any:
        """The first rows of the result, as far as the platform has a kernel for them."""
        if not self._kernels or softcap is not None or sinks is not None:
            return None
        scale = scale or query.shape[-1] ** -0.5
        keys, values = stores
        if not self._cache and all(mask is None for mask in masks.by_group):
            return self._kernels.packed(query, keys, values, [span.end for span in self._spans], scale)
        if self._cache and masks.rule is causal_mask_function and (lengths := self._past_lengths):
            return self._kernels.cached(query[: len(lengths)], keys, values, self._past_slots, lengths, scale)
        return None


def _attention(q: Any, k: Any, v: Any, mask: Any, scale: Any, softcap: Any, sinks: Any) -> Any:
    count, heads, width, size = q.shape
    if softcap is None and sinks is None:
        if width > 1:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=heads != k.shape[1])
        stacked = q.reshape(count, k.shape[1], -1, size)  # heads that share their keys then read them once
        return F.scaled_dot_product_attention(stacked, k, v, mask, scale=scale).reshape(count, heads, 1, -1)
    k, v = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v))
    scores = q @ k.transpose(2, 3) * (scale or size**-0.5)
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores if mask is None else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(count, -1, width, 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype) @ v


def _packed_masks(*, mask_function: Callable[..., torch.Tensor], dtype: torch.dtype, **_: Any) -> Any:
    return _current.get().masks(mask_function, dtype)


def _packed_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    tensors = [name for name, option in options.items() if isinstance(option, torch.Tensor)]
    if not isinstance(attention_mask, _Masks) or any(name not in _KNOWN_TENSOR_OPTIONS for name in tensors):
        raise NotImplementedError("its attention has a mask or a bias of its own")
    packing = _current.get()
    if attention_mask.rule is causal_mask_function:
        packing.unwindowed_layers.add(getattr(module, "layer_idx", None))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retune_temperature(module, query, packing.positions)
    known = {"scale": options.get("scaling"), "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    return packing.attend(query, key, value, attention_mask, **known), None


def _retune_temperature(module: Any, query: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Llama 4 has scaled each query by its place in the row. This scales it by its place in its sequence instead."""

    def scales(places: torch.Tensor) -> torch.Tensor:
        return ((places.float() + 1) / module.floor_scale).floor().log1p() * module.attn_scale + 1

    correction = scales(positions) / scales(torch.arange(len(positions), device=positions.device))
    return (query * correction[:, None]).to(query.dtype)


transformers.AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
transformers.AttentionMaskInterface.register(PACKED_ATTENTION, _packed_masks)
