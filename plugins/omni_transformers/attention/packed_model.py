"""Runs a stock transformers model on a packed row.

Only attention mixes tokens, so only attention is replaced. Importing this module registers the replacement with
transformers, under the name `PACKED_ATTENTION`. The model still decides which tokens may see which, as its own mask
function is evaluated on each sequence's true positions.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from omni_core import RunnerSpec
from omni_transformers.attention.groups import MaskFunction
from omni_transformers.attention.kernels import AttentionOptions, TunedKernels
from omni_transformers.attention.kv_cache import KvCache
from omni_transformers.attention.packing import PackedRow
from omni_transformers.attention.row_attention import RowAttention, RowMask

PACKED_ATTENTION = "omni_packed"
_KNOWN_TENSOR_OPTIONS = ("position_ids", "s_aux")


class _Pass(NamedTuple):
    """What the registered functions need to know about the call of the model that is under way."""

    attention: RowAttention
    position_ids: Tensor
    full_attention_layers: set[int | None]


# transformers gives a mask function none of the model's arguments, so the pass cannot travel as one.
_current_pass: ContextVar[_Pass] = ContextVar("current_pass")


class PackedModel:
    """Calls a model whose attention implementation has been set to `PACKED_ATTENTION`."""

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec, cache: KvCache | None = None) -> None:
        self._model = model
        self._cache = cache
        self._device = spec.platform.device(spec.device_index)
        self._kernels = TunedKernels(spec.platform) if spec.settings.tuned else None
        # The `layer_idx` of each layer that has been seen to attend to its whole past.
        self.full_attention_layers: set[int | None] = set()

    def run(self, row: PackedRow, positions: np.ndarray, **model_kwargs: object) -> ModelOutput:
        """Take the row through the model as a batch of one. `positions` has the position of each of its tokens."""
        input_ids = torch.from_numpy(np.array([row.token_ids], dtype=np.int64)).to(self._device)
        position_ids = torch.from_numpy(positions[None]).to(self._device)
        # Without a mask, transformers would work out from the positions where the sequences are, and mask them itself.
        attention_mask = torch.ones_like(input_ids)

        attention = RowAttention(row, self._cache, self._kernels, self._device)
        reset_token = _current_pass.set(_Pass(attention, position_ids, self.full_attention_layers))
        try:
            return self._model(
                input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=False, **model_kwargs
            )
        finally:
            _current_pass.reset(reset_token)


def _make_mask(*, mask_function: MaskFunction, dtype: torch.dtype, **unused: object) -> RowMask:
    """Make a mask for transformers, which asks for one of each type before it runs the first layer."""
    _current_pass.get().attention.begin_pass()
    return RowMask(mask_function, dtype)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention for transformers, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    has_own_bias = any(
        isinstance(option, Tensor) and name not in _KNOWN_TENSOR_OPTIONS for name, option in options.items()
    )
    if has_own_bias or not isinstance(attention_mask, RowMask):
        raise NotImplementedError("its attention has a mask or a bias of its own")

    current = _current_pass.get()
    if attention_mask.is_causal:
        current.full_attention_layers.add(getattr(module, "layer_idx", None))
    # `vars` is asked because a failed `getattr` on a torch module is slow, and this runs for every layer and token.
    if vars(module).get("attn_temperature_tuning") and not module.use_rope:
        query = _correct_llama4_temperature(query, current.position_ids[0], module.floor_scale, module.attn_scale)

    output = current.attention.attend(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        attention_mask,
        AttentionOptions(scale=options.get("scaling"), softcap=options.get("softcap"), sinks=options.get("s_aux")),
    )
    return output[None], None  # there are no attention weights to return


def _correct_llama4_temperature(query: Tensor, positions: Tensor, floor_scale: float, attn_scale: float) -> Tensor:
    """Llama 4 has scaled each query by its index in the row. Scale it by its position in its sequence instead."""

    def scales_at(indices: Tensor) -> Tensor:
        return ((indices.float() + 1) / floor_scale).floor().log1p() * attn_scale + 1

    row_indices = torch.arange(len(positions), device=positions.device)
    correction = scales_at(positions) / scales_at(row_indices)
    return (query * correction[:, None]).to(query.dtype)


transformers.AttentionInterface.register(PACKED_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(PACKED_ATTENTION, _make_mask)
