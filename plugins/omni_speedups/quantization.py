"""The transform behind `quantization`. It replaces one weight at a time, on the host, and keeps the modules.

No scale is shared between tokens, so a request's result does not depend on its neighbours in a batch.
"""

import logging
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from omni_core import ModelTransform, SetupError
from omni_core.sdk import (
    QuantizedFormat,
    QuantizedWeight,
    WeightOwner,
    format_bytes,
    owned_parameters,
    replace_parameter,
    stored_bytes,
)
from omni_speedups.components import TEXT_MODEL, is_denoiser
from omni_speedups.rounding import GROUP, quantize

_log = logging.getLogger("omni_core")
_ROUTERS = ("gate", "router")  # of a mixture of experts; they are tiny, and a small error chooses another expert


class Quantization(ModelTransform):
    """Rounds the linear layers of language models, encoders and denoisers. A VAE is left as it is."""

    name = "quantization"

    def __init__(self, level: str, exempt: list[str], is_whole_model: bool) -> None:
        """`is_whole_model` is False for one stage of a model, where a pattern may match only another stage's layers."""
        self._level = level
        self._exempt = exempt
        self._unused_patterns = set(exempt) if is_whole_model else set()
        self._rounded: list[WeightOwner] = []  # an owner of each weight that has been rounded

    def describe(self) -> str:
        if self._exempt:
            return f"{self._level}, except {','.join(self._exempt)}"
        return self._level

    def apply(self, component: str, module: nn.Module) -> None:
        is_text_encoder = component.startswith("text_encoder")
        if not (component == TEXT_MODEL or is_text_encoder or is_denoiser(component)):
            return
        if any(type(weight) is not nn.Parameter for weight in module.parameters()):
            raise SetupError(f"the {component} is quantized already; leave quantization unset, or load the original")
        _replace_gpt2_layers(module)

        is_language_model = component == TEXT_MODEL and module.can_generate()  # type: ignore[operator]
        names = {child: name for name, child in module.named_modules(prefix=component)}
        vocabulary_layers = _vocabulary_layers(module) if is_language_model else []
        for child, name in names.items():
            if vars(child).get("is_transposed") and not self._is_exempt([name]):
                _put_inputs_last(child)
        size_before = _size_of(module)
        for weight, owners in owned_parameters(module):
            if self._is_exempt([names[owner.module] for owner in owners]) or not _has_groups(weight):
                continue
            if all(owner.module in vocabulary_layers for owner in owners):
                format = QuantizedFormat(8)  # fewer bits here would cost more accuracy than in all other layers
            elif all(_is_matrix_of_layer(weight, owner, names[owner.module]) for owner in owners):
                format = self._format_of(weight, has_outliers=is_language_model or is_text_encoder)
            else:
                continue
            replace_parameter(owners, quantize(weight, format))
            self._rounded.append(owners[0])
        sizes = (format_bytes(size_before), format_bytes(_size_of(module)))
        _log.info("%s takes the weights of the %s from %s to %s", self._level, component, *sizes)

    def after_loading(self) -> None:
        if self._unused_patterns:
            raise SetupError(
                f"quantization_exempt has {', '.join(sorted(self._unused_patterns))}, which matches no module that "
                "could be quantized; write names as the model has them, such as lm_head or layers.0.*"
            )
        weights = [getattr(module, name) for module, name in self._rounded]
        self._rounded.clear()
        if not weights and not self._exempt:
            raise SetupError(f"the model has no linear layer whose inputs are a multiple of {GROUP} to quantize")
        share = _share_without_kernel(weights)
        if share > 0.5:
            message = "quantization=%s saves only memory here, and costs time: %.0f%% of its weights have no kernel"
            _log.warning(message, self._level, 100 * share)

    def _format_of(self, weight: Tensor, has_outliers: bool) -> QuantizedFormat:
        """Language models have a few huge activations, which an integer of 8 bits cannot hold beside the others."""
        is_one_layer = weight.dim() == 2
        if self._level == "fp8":
            return QuantizedFormat(8, rounds_inputs=is_one_layer, is_float=True)
        if self._level == "int8":
            return QuantizedFormat(8, rounds_inputs=is_one_layer and not has_outliers)
        return QuantizedFormat(4)

    def _is_exempt(self, module_names: list[str]) -> bool:
        """A pattern may match any run of whole parts of a name, so it also exempts a module's children."""
        matching = set()
        for pattern in self._exempt:
            if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in module_names):
                matching.add(pattern)
        self._unused_patterns -= matching
        return bool(matching)


def _share_without_kernel(weights: list[Tensor]) -> float:
    """The share of the values that are turned back into floats for each product, for want of a kernel."""
    plain = sum(weight.numel() for weight in weights if type(weight) is QuantizedWeight)
    return plain / max(sum(weight.numel() for weight in weights), 1)


def _has_groups(weight: Tensor) -> bool:
    return weight.is_floating_point() and weight.dim() >= 2 and weight.shape[-1] % GROUP == 0


def _is_matrix_of_layer(weight: Tensor, owner: WeightOwner, module_name: str) -> bool:
    """Whether it is the weight of a linear layer, or the stacked weights of a layer's experts."""
    own_name = module_name.rpartition(".")[2]
    if isinstance(owner.module, nn.Linear):
        return owner.name == "weight" and own_name not in _ROUTERS
    return own_name == "experts" and weight.dim() == 3


def _vocabulary_layers(model: nn.Module) -> list[nn.Module]:
    """The input embedding and the head. Both are rounded, so a tied pair is the same on one stage as on two."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())  # type: ignore[operator]
    return [layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)]


def _replace_gpt2_layers(root: nn.Module) -> None:
    """GPT-2's linear layers store their weights with the inputs first. Turn them into ordinary ones."""
    for parent in list(root.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__ != "Conv1D":
                continue
            weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
            linear = nn.Linear(weight.shape[0], weight.shape[1], device=torch.device("meta"))
            linear.weight = nn.Parameter(weight.T, requires_grad=False)
            linear.bias = bias
            setattr(parent, name, linear)


def _put_inputs_last(experts: nn.Module) -> None:
    """Some experts, such as gpt-oss's, store their weights with the inputs first. transformers can run either order."""
    for name, weight in list(experts.named_parameters(recurse=False)):
        if weight.dim() == 3:
            replace_parameter([WeightOwner(experts, name)], weight.mT)
    vars(experts)["is_transposed"] = False


def _size_of(module: nn.Module) -> int:
    return sum(stored_bytes(weight) for weight in module.parameters())
