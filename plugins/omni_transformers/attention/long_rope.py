"""Phi's rotary positions on the packed path.

Such a model has short and long frequencies. Once a sequence outgrows a threshold, `generate` computes all of it again
with the long ones. Here both are tables, one after the other, and a long sequence's positions point into the second.
"""

import inspect

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from omni_core import Settings
from omni_core.sdk import TrialError
from omni_transformers.attention.packed_model import add_packed_forward
from omni_transformers.limits import context_length


def rope_threshold(config: PreTrainedConfig, settings: Settings) -> int | None:
    """Return the length past which the rotary embedding changes its frequencies, if a sequence can reach it."""
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            threshold = parameters.get("original_max_position_embeddings") or text_config.max_position_embeddings
            context = context_length(config, settings)
            return threshold if context is None or threshold < context else None
    return None


def tabulate_rope(model: PreTrainedModel, threshold: int, settings: Settings) -> None:
    """Give the rotary embedding its tables. Raise `TrialError` unless the model begins again at the threshold."""
    context = context_length(model.config, settings)
    preparation = inspect.unwrap(type(model).prepare_inputs_for_generation)
    begins_again = "original_max_position_embeddings" in preparation.__code__.co_names
    is_long_rope = model.config.get_text_config().rope_parameters.get("rope_type") == "longrope"
    if not (context and begins_again and is_long_rope):
        raise TrialError(f"its positions depend on the longest sequence; max_model_len={threshold} avoids it")
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope" and not hasattr(module, "packed_tables"):
            x = module.get_buffer("inv_freq").to(model.dtype)
            parts = [module(x, torch.arange(length, device=x.device)[None]) for length in (threshold, context)]
            vars(module)["packed_tables"] = [torch.cat(pair, dim=1)[0] for pair in zip(*parts, strict=True)]
            add_packed_forward(module, _look_up, model)


def _look_up(module: nn.Module, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(table.index_select(0, position_ids[0])[None] for table in vars(module)["packed_tables"])
