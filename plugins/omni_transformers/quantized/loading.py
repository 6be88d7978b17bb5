"""Hands a quantised checkpoint to `from_pretrained` as an ordinary one, whose weights are read as they are needed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils

from omni_core import RunnerSpec
from omni_core.sdk import QuantizedWeight, WeightOwner, owned_parameters, replace_parameter, switched
from omni_transformers.model.experts import expert_weights
from omni_transformers.quantized.formats import Options, Recipe, recipes
from omni_transformers.quantized.stored_weight import StoredWeight
from omni_transformers.settings import TextSettings
from omni_transformers.tensor_parallel.loading import load_tensors

_GROUP_STEP = 32  # the kernels take only groups of a multiple of so many inputs
# Scales for a model's activations and its KV cache, which stay in the model's dtype here.
_UNUSED_SCALES = ("input_scale", "input_zero_point", "activation_scale", "qscale_act", ".k_scale", ".v_scale")


def stays_quantized(spec: RunnerSpec) -> bool:
    """Whether the weights may stay quantised. A transform other than the compiler expects floats."""
    needs_floats = any(transform.name != "compile" for transform in spec.transforms)
    return not (needs_floats or spec.settings.section(TextSettings).dequantize)


def reading_stored_weights(config: PreTrainedConfig, options: Options, keep: bool) -> AbstractContextManager[None]:
    """A context in which `from_pretrained` reads the checkpoint of this config. Unless `keep`, it is expanded."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # or transformers would want the format's own kernels
        vars(part)["stored_quantization"] = {"options": dict(options), "keep": keep}
    return switched(modeling_utils, convert_and_load_state_dict_in_model=_load)


def settle_weights(model: nn.Module) -> None:
    """Make each loaded `StoredWeight` a plain `QuantizedWeight`, or expand it if no kernel could use it."""
    for weight, owners in owned_parameters(model):
        if not isinstance(weight, StoredWeight):
            continue
        if weight.group_size % _GROUP_STEP or not all(_takes_quantized(owner) for owner in owners):
            replace_parameter(owners, weight.dequantize())
        else:
            plain = QuantizedWeight(weight.codes, weight.scales, weight.format, weight.shape, weight.dtype)
            replace_parameter(owners, plain)


def _takes_quantized(owner: WeightOwner) -> bool:
    if expert_weights(owner.module):
        return not owner.module.is_transposed
    return isinstance(owner.module, nn.Linear | nn.Embedding)


class _UnreadWeight:
    """Stands for a tensor of a file, which transformers reads with `[...]`."""

    def __init__(self, recipe: Recipe, tensors: Mapping[str, Any], keep: bool, is_transposed: bool) -> None:
        self._make = recipe.make
        self._parts = [tensors.get(name) for name in recipe.parts]
        self._keep = keep
        self._is_transposed = is_transposed

    def __getitem__(self, index: object) -> Tensor:
        weight = self._make(*(None if part is None else part[...] for part in self._parts))
        if isinstance(weight, StoredWeight) and not self._keep:
            weight = weight.dequantize()
        return weight.mT.contiguous() if self._is_transposed else weight


def _load(model: PreTrainedModel, state_dict: dict[str, Any], **arguments: Any) -> Any:
    stored = getattr(model.config, "stored_quantization", None)
    if stored is None:  # another thread is loading it
        return load_tensors(model, state_dict, **arguments)
    # MXFP4 stores experts with their inputs last, and gpt-oss declares them with their inputs first.
    is_mxfp4 = stored["options"]["quant_method"] == "mxfp4"
    found = list(recipes(state_dict, stored["options"]))
    if is_mxfp4 and found and stored["keep"]:
        _put_experts_inputs_last(model)
    parts = {name for recipe in found for name in recipe.parts}
    tensors = {
        name: each for name, each in state_dict.items() if name not in parts and not name.endswith(_UNUSED_SCALES)
    }
    for recipe in found:
        tensors[recipe.name] = _UnreadWeight(recipe, state_dict, stored["keep"], is_mxfp4 and not stored["keep"])
    return load_tensors(model, tensors, **arguments)


def _put_experts_inputs_last(model: nn.Module) -> None:
    for module in model.modules():
        if expert_weights(module) and module.is_transposed:
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dim() == 3:
                    replace_parameter([WeightOwner(module, name)], torch.empty_like(weight.mT))
            vars(module)["is_transposed"] = False
