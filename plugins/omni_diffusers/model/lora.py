"""Gives each request its own LoRA adapters. All stay loaded and unmerged, and a request's own are switched on."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from omni_core import Lora, Settings, SetupError
from omni_core.sdk import listed_loras, private_draws
from omni_diffusers.model.components import modules_of

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from peft.tuners.lora import LoraLayer

# An adapter for a model with two denoisers has a file for each. The second file's key in `lora_modules` ends so.
_SECOND_DENOISER = "@transformer_2"
# diffusers sets these attributes on a model when an adapter overwrites some of the model's own weights.
_OVERWRITE_MARKS = ("_transformer_norm_layers", "_overwritten_params")


def adapter_names(settings: Settings) -> list[str]:
    """The names by which requests can ask for an adapter."""
    names = [key.removesuffix(_SECOND_DENOISER) for key in settings.lora_modules or ()]
    return list(dict.fromkeys(names))


class LoraAdapters:
    """The adapters of the `lora_modules` setting, loaded into one pipeline."""

    def __init__(self, pipeline: DiffusionPipeline, settings: Settings) -> None:
        # peft uses a name as a module's attribute, so it cannot take every name that a user may choose.
        self._peft_names = {name: f"adapter{index}" for index, name in enumerate(adapter_names(settings))}
        for key, source in (settings.lora_modules or {}).items():
            peft_name = self._peft_names[key.removesuffix(_SECOND_DENOISER)]
            _load_adapter(pipeline, key, source, peft_name, settings)
            _check_adapter(pipeline, key, peft_name)
        self._layers = _lora_layers(pipeline)
        self._activate([])

    def use(self, lora: Lora | list[Lora] | None) -> None:
        """Make the adapters of a request's `lora` field, at their scales, the only ones that are on."""
        loras = listed_loras(lora)
        if loras != self._active:
            self._activate(loras)

    def _activate(self, loras: list[Lora]) -> None:
        scales = {self._peft_names[lora.name]: lora.scale for lora in loras}
        for layer in self._layers:
            layer.set_adapter(list(scales), inference_mode=True)
            for name, scale in scales.items():
                layer.set_scale(name, scale)
        self._active = loras


def _load_adapter(pipeline: DiffusionPipeline, key: str, source: str, peft_name: str, settings: Settings) -> None:
    """Load one entry of `lora_modules`. Its source is a file, a folder or a hub name."""
    if not hasattr(pipeline, "load_lora_weights"):
        raise SetupError(f"{type(pipeline).__name__} takes no LoRA; leave lora_modules unset")
    path = Path(source)
    if source.startswith((".", "/")) and not path.exists():
        raise SetupError(f"the LoRA {key!r} is not at {source}")

    options: dict[str, object] = {}
    if not settings.allow_pickle:  # without this keyword, diffusers falls back on a pickle
        options["use_safetensors"] = True
    if path.is_file():
        if not source.endswith(".safetensors") and not settings.allow_pickle:
            raise SetupError(f"{source} is a pickle, which can run code; set allow_pickle if you trust it")
        options["weight_name"] = path.name
        source = str(path.parent)
    if key.endswith(_SECOND_DENOISER):
        # The method takes any keyword, so its signature does not tell.
        if "load_into_transformer_2" not in inspect.getsource(pipeline.load_lora_weights):
            raise SetupError(f"the LoRA {key!r} is for a second transformer, and this pipeline has only one")
        options["load_into_transformer_2"] = True
    with private_draws():  # peft fills each layer with random values first
        pipeline.load_lora_weights(source, adapter_name=peft_name, **options)


def _check_adapter(pipeline: DiffusionPipeline, key: str, peft_name: str) -> None:
    """Raise if an adapter that has just been loaded does nothing, or cannot be switched off."""
    if not any(peft_name in layer.lora_A for layer in _lora_layers(pipeline)):
        raise SetupError(f"the LoRA {key!r} has no weights that fit this model")
    for module in modules_of(pipeline).values():
        if any(vars(module).get(mark) for mark in _OVERWRITE_MARKS):
            raise SetupError(f"the LoRA {key!r} rewrites the model's own weights, so requests could not go without it")


def _lora_layers(pipeline: DiffusionPipeline) -> list[LoraLayer]:
    """The layers that peft has given adapters to."""
    return [layer for module in modules_of(pipeline).values() for layer in module.modules() if _has_adapters(layer)]


def _has_adapters(layer: object) -> TypeGuard[LoraLayer]:
    return hasattr(layer, "lora_A")  # unlike `isinstance`, this needs no import of peft, which is slow
