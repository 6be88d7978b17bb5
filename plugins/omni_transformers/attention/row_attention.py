"""Computes the attention of every layer for one packed row. Each token attends only to its own sequence.

This is the one place that connects the KV cache to the kernels. The rest of the plugin sees only `RowAttention`.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from omni_transformers.attention.groups import Group, MaskFunction, form_groups
from omni_transformers.attention.kernels import AttentionOptions, TunedKernels
from omni_transformers.attention.kv_cache import KvCache
from omni_transformers.attention.packing import PackedRow


class RowMask:
    """The model's rule for which tokens may see which. The model hands it to each layer in place of a mask tensor."""

    def __init__(self, function: MaskFunction, dtype: torch.dtype) -> None:
        self.is_causal = function is causal_mask_function  # with no window or other condition
        self._function = function
        self._dtype = dtype
        self._tensors: dict[Group, Tensor | None] = {}

    def tensor_for(self, group: Group) -> Tensor | None:
        """Return a group's mask. It is made when the first layer asks, as a tuned kernel needs none."""
        if self._function is bidirectional_mask_function and not group.has_past:
            return None
        if group not in self._tensors:
            self._tensors[group] = group.mask(self._function, self._dtype)
        return self._tensors[group]


class RowAttention:
    """Works out once what all layers need for a row, and then computes the attention of each layer."""

    def __init__(
        self, row: PackedRow, cache: KvCache | None, kernels: TunedKernels | None, device: torch.device
    ) -> None:
        """An encoder has no `cache`, as it reads each text whole."""
        self._row = row
        self._cache = cache
        self._kernels = kernels
        self._device = device
        self._next_cache_layer = 0
        self._slots_by_ticket: dict[int, np.ndarray] = {}  # of each sequence, up to the end of its span
        if cache is None:
            return

        new_slots = []
        decode_slots = []  # of the spans of one token, which come first in the row
        for span in row.spans:
            slots = cache.slots(span.ticket, span.end)
            self._slots_by_ticket[span.ticket] = slots
            new_slots.append(slots[span.start :])
            if span.num_tokens == 1:
                decode_slots.append(slots)
        self._new_slots = self._join(new_slots)
        self._decode_lengths = [len(slots) for slots in decode_slots]
        self._decode_slots = self._join(decode_slots) if decode_slots else None

    def begin_pass(self) -> None:
        """Start again from the first layer. A probe may run the model more than once on the same row."""
        self._next_cache_layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: RowMask, options: AttentionOptions) -> Tensor:
        """Compute the next layer's attention. The tensors and the result have the shape [tokens, heads, head size]."""
        cached_keys, cached_values = self._write_to_cache(key, value)

        outputs = []
        num_done = 0
        tuned_output = self._attend_with_tuned_kernel(query, cached_keys, cached_values, mask, options)
        if tuned_output is not None:
            num_done = tuned_output.shape[0]
            if num_done == len(self._row.token_ids):
                return tuned_output
            outputs.append(tuned_output)

        for group in self._groups:
            if group.slice.start < num_done:
                continue
            if group.has_past:
                outputs.append(group.attend(query, cached_keys, cached_values, mask.tensor_for(group), options))
            else:
                outputs.append(group.attend(query, key, value, mask.tensor_for(group), options))
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat(outputs)

    @cached_property
    def _groups(self) -> list[Group]:
        return form_groups(self._row, self._slots_by_ticket, self._device)

    def _write_to_cache(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the row's keys and values, and return all that the layer has. Without a cache, that is the row's."""
        if self._cache is None:
            return key, value
        # Each call of attention in a pass gets its own layer of the cache. The module's `layer_idx` would not do:
        # DiffLlama attends twice in each layer, with other values, and HRM runs the same layers several times.
        layer = self._next_cache_layer
        self._next_cache_layer += 1
        return self._cache.write(layer, self._new_slots, key, value)

    def _attend_with_tuned_kernel(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: RowMask, options: AttentionOptions
    ) -> Tensor | None:
        """Return the output for as many of the row's first tokens as the platform has a kernel for, if any."""
        if self._kernels is None or not options.is_standard:
            return None
        scale = options.scale or query.shape[-1] ** -0.5

        if self._cache is None:
            if any(mask.tensor_for(group) is not None for group in self._groups):
                return None
            lengths = [span.end for span in self._row.spans]
            return self._kernels.packed_attention(query, keys, values, lengths, scale)

        if not mask.is_causal or not self._decode_lengths:
            return None
        num_decoding = len(self._decode_lengths)
        if num_decoding < len(self._row.token_ids):
            query = query[:num_decoding]
        return self._kernels.cached_attention(query, keys, values, self._decode_slots, self._decode_lengths, scale)

    def _join(self, slots: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(slots)).to(self._device)
