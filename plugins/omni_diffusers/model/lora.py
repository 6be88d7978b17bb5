"""Gives each request its own LoRA adapter. All adapters stay loaded and unmerged, and one at a time is switched on."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from omni_core import Lora, Settings, SetupError
from omni_diffusers.model.components import modules_of
from omni_diffusers.model.files import use_safetensors
from omni_diffusers.settings import PipelineSettings

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from peft.tuners.lora import LoraLayer

# An adapter for a model with two denoisers has a file for each. The second file's key in `lora_modules` ends so.
_SECOND_DENOISER = "@transformer_2"
# diffusers sets these attributes on a model when an adapter overwrites some of the model's own weights.
_OVERWRITE_MARKS = ("_transformer_norm_layers", "_overwritten_params")


def adapter_names(settings: PipelineSettings) -> list[str]:
    """The names by which requests can ask for an adapter."""
    names = [key.removesuffix(_SECOND_DENOISER) for key in settings.lora_modules or ()]
    return list(dict.fromkeys(names))


class LoraAdapters:
    """The adapters of the `lora_modules` setting, loaded into one pipeline."""

    def __init__(self, pipeline: DiffusionPipeline, settings: Settings) -> None:
        section = settings.section(PipelineSettings)
        # peft uses a name as a module's attribute, so it cannot take every name that a user may choose.
        self._peft_names = {name: f"adapter{index}" for index, name in enumerate(adapter_names(section))}
        for key, source in (section.lora_modules or {}).items():
            peft_name = self._peft_names[key.removesuffix(_SECOND_DENOISER)]
            _load_adapter(pipeline, key, source, peft_name, settings)
            _check_adapter(pipeline, key, peft_name)
        self._layers = _lora_layers(pipeline)
        self._active: Lora | None = None
        self._switch_off()

    def use(self, lora: Lora | None) -> None:
        """Make this adapter, at its scale, the only one that is on. None switches all of them off."""
        if lora == self._active:
            return
        self._active = lora
        if lora is None:
            self._switch_off()
            return
        name = self._peft_names[lora.name]
        for layer in self._layers:
            layer.set_adapter([name], inference_mode=True)
            layer.set_scale(name, lora.scale)

    def _switch_off(self) -> None:
        for layer in self._layers:
            layer.set_adapter([], inference_mode=True)


def _load_adapter(pipeline: DiffusionPipeline, key: str, source: str, peft_name: str, settings: Settings) -> None:
    """Load one entry of `lora_modules`. Its source is a file, a folder or a hub name."""
    if not hasattr(pipeline, "load_lora_weights"):
        raise SetupError(f"{type(pipeline).__name__} takes no LoRA; leave lora_modules unset")
    path = Path(source)
    if source.startswith((".", "/")) and not path.exists():
        raise SetupError(f"the LoRA {key!r} is not at {source}")

    options: dict[str, object] = {"use_safetensors": use_safetensors(settings)}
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
