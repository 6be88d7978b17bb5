"""Runs a stock transformers model on a packed row.

Only what mixes tokens is replaced, which in most models is attention alone. Importing this module registers the
replacement with transformers, under the name `PACKED_ATTENTION`. The model still decides which tokens may see which, as
each layer's window is read from its own mask function.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from omni_core import AttentionLayer, AttentionWindow, RunnerSpec, ScoreChanges
from omni_core.sdk import subclass_with
from omni_transformers.attention.windows import CAUSAL, MaskFunction, window_of
from omni_transformers.limits import context_length

PACKED_ATTENTION = "omni_packed"
STATE_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_KNOWN_TENSOR_OPTIONS = ("position_ids", "s_aux")
_NO_BOUND = -1  # stands for None among the numbers of a window

# Takes the number of the call within its pass, the layer, the row's queries, keys and values, and the changes.
# The number, and not the module's `layer_idx`, picks a layer of the cache: DiffLlama attends twice in each layer, with
# other values, and HRM runs the same layers several times.
Attend = Callable[[int, AttentionLayer, Tensor, Tensor, Tensor, ScoreChanges], Tensor]


def layer_types_of(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def with_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """Return a copy of one of transformers' functions, in which some global names stand for other things."""
    scope = function.__globals__ | replacements
    del scope["__name__"]  # or the compiler would look the names up in the stock module
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def add_packed_forward(module: nn.Module, forward: Callable[..., Any], model: PreTrainedModel) -> None:
    """Give a module of a model another `forward`, for as long as the model's attention is `PACKED_ATTENTION`."""
    if "packed_config" not in vars(module):
        vars(module)["packed_config"] = model.config.get_text_config()
        stock: Any = type(module)
        module.__class__ = _class_with(stock, forward)


@cache
def _class_with(stock: Any, packed_forward: Callable[..., Any]) -> type[nn.Module]:
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        is_packed = module.packed_config._attn_implementation == PACKED_ATTENTION
        return (packed_forward if is_packed else stock.forward)(module, *args, **kwargs)

    return subclass_with(stock, forward=forward)


class _Mask:
    """What the model hands to each layer in place of a mask tensor."""

    def __init__(self, window: AttentionWindow | None) -> None:
        self.window = window  # None if it is no window, which is harmless until a layer uses it

    def __getitem__(self, index: object) -> "_Mask":
        """Gemma 4 slices its masks by `logits_to_keep`, even if that keeps every token."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it uses only a part of its mask")
        return self


class PackedModel:
    """Calls a model whose attention implementation has been set to `PACKED_ATTENTION`."""

    def __init__(self, model: PreTrainedModel, spec: RunnerSpec) -> None:
        self._model = model
        self._device = spec.platform.device(spec.device_index)
        self._context_length = context_length(model.config, spec.settings) if model.can_generate() else None
        self._has_states = bool(layer_types_of(model.config) & STATE_LAYER_TYPES)
        self._windows: dict[tuple[object, int | None], AttentionWindow | None] = {}
        # The `layer_idx` of each layer that has been seen to attend to its whole past.
        self.full_attention_layers: set[int | None] = set()

    def run(self, input_ids: Tensor, position_ids: Tensor, attend: Attend, **model_kwargs: object) -> ModelOutput:
        """Take a row through the model as a batch of one. The two tensors have the shape [1, tokens]."""
        # Without a mask, transformers would work out from the positions where the sequences are, and mask them itself.
        attention_mask = torch.ones_like(input_ids)
        if self._has_states:  # for a mask of two axes, it would wait for the device, to look for padding
            attention_mask = attention_mask[None]
        reset_token = _current_pass.set(_Pass(self, attend, position_ids))
        try:
            return self._model(
                input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=False, **model_kwargs
            )
        finally:
            _current_pass.reset(reset_token)

    def window_of(self, function: MaskFunction, size: int | None) -> AttentionWindow | None:
        """The window of a mask. The model builds its mask functions anew for each pass, from the same parts."""
        key = (_recipe_of(function), size)
        if key not in self._windows:
            self._windows[key] = window_of(function, size, self._context_length, self._device)
        return self._windows[key]


@dataclass
class _Pass:
    """What the registered functions need to know about the call of the model that is under way."""

    model: PackedModel
    attend: Attend
    position_ids: Tensor
    num_calls: int = 0


# transformers gives a mask function none of the model's arguments, so the pass cannot travel as one.
_current_pass: ContextVar[_Pass] = ContextVar("current_pass")


def _recipe_of(part: object) -> object:
    """A key that is equal for two mask functions if they have the same code, and enclose the same code and numbers."""
    if isinstance(part, tuple | list):
        return tuple(_recipe_of(item) for item in part)
    if callable(part):
        enclosed = [cell.cell_contents for cell in getattr(part, "__closure__", None) or ()]
        return getattr(part, "__code__", type(part)), _recipe_of(enclosed)
    if isinstance(part, int):
        return part
    return type(part)


def _make_mask(*, mask_function: MaskFunction, local_size: int | None = None, **unused: object) -> _Mask:
    """Make a mask for transformers, which asks for one of each type before it runs the first layer."""
    current = _current_pass.get()
    current.num_calls = 0  # a probe may run the model more than once on the same row
    return _Mask(current.model.window_of(mask_function, local_size))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention for transformers, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    has_own_bias = any(
        isinstance(option, Tensor) and name not in _KNOWN_TENSOR_OPTIONS for name, option in options.items()
    )
    if has_own_bias or not isinstance(attention_mask, _Mask):
        raise NotImplementedError("its attention has a mask or a bias of its own")
    if attention_mask.window is None:
        raise NotImplementedError("its mask is neither causal nor a window")

    window = attention_mask.window
    scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
    changes = ScoreChanges(softcap=options.get("softcap"), sinks=options.get("s_aux"))
    if torch.compiler.is_compiling():
        if getattr(module, "attn_temperature_tuning", False):  # its correction needs the pass
            return torch.compiler.disable(_attend)(module, query, key, value, attention_mask, **options)
        bounds = [_NO_BOUND if bound is None else bound for bound in window]
        return _attention_op(query, key, value, bounds, scale, *changes), None

    current = _current_pass.get()
    if window == CAUSAL:
        current.model.full_attention_layers.add(getattr(module, "layer_idx", None))
    # `vars` is asked because a failed `getattr` on a torch module is slow, and this runs for every layer and token.
    if vars(module).get("attn_temperature_tuning") and not module.use_rope:
        query = _correct_llama4_temperature(query, current.position_ids[0], module.floor_scale, module.attn_scale)
    return _attend_in_pass(query, key, value, window, scale, changes), None  # there are no attention weights


def _attend_in_pass(
    query: Tensor, key: Tensor, value: Tensor, window: AttentionWindow, scale: float, changes: ScoreChanges
) -> Tensor:
    current = _current_pass.get()
    _, num_heads, _, head_size = query.shape
    _, num_kv_heads, _, value_size = value.shape
    layer = AttentionLayer(num_heads, num_kv_heads, head_size, value_size, value.dtype, scale, window)
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    output = current.attend(current.num_calls, layer, by_token[0], by_token[1], by_token[2], changes)
    current.num_calls += 1
    return output.contiguous()[None]  # some models take a view of it


@torch.library.custom_op("omni_transformers::packed_attention", mutates_args=())
def _attention_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: list[int],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention as the compiler sees it. The batch and the cache are no arguments, so one compiled block serves all."""
    window = AttentionWindow(*(None if bound == _NO_BOUND else bound for bound in bounds))
    return _attend_in_pass(query, key, value, window, scale, ScoreChanges(softcap, sinks)).to(value.dtype)


@_attention_op.register_fake
def _attention_output(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    _, num_heads, num_tokens, _ = query.shape
    return value.new_empty((1, num_tokens, num_heads, value.shape[-1]))


def _correct_llama4_temperature(query: Tensor, positions: Tensor, floor_scale: float, attn_scale: float) -> Tensor:
    """Llama 4 has scaled each query by its index in the row. Scale it by its position in its sequence instead."""

    def scales_at(indices: Tensor) -> Tensor:
        return ((indices.float() + 1) / floor_scale).floor().log1p() * attn_scale + 1

    row_indices = torch.arange(len(positions), device=positions.device)
    correction = scales_at(positions) / scales_at(row_indices)
    return (query * correction[:, None]).to(query.dtype)


transformers.AttentionInterface.register(PACKED_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(PACKED_ATTENTION, _make_mask)
