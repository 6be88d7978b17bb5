"""LoRA for each request. All adapters stay loaded and unmerged, and one is switched on before each turn."""

import inspect
from pathlib import Path
from typing import Any

from omni_core import Settings, SetupError
from omni_diffusers.model.loading import modules_of
from omni_diffusers.settings import PipelineSettings

_SECOND = "@transformer_2"  # a model with two denoisers has a file for each


def adapter_names(settings: PipelineSettings) -> list[str]:
    return list(dict.fromkeys(key.removesuffix(_SECOND) for key in settings.lora_modules or ()))


class Adapters:
    def __init__(self, pipeline: Any, settings: Settings) -> None:
        own = settings.section(PipelineSettings)
        self._inner_names = {name: f"adapter{index}" for index, name in enumerate(adapter_names(own))}
        self._layers: list[Any] = []
        for key, source in (own.lora_modules or {}).items():
            self._load(pipeline, key, source, settings.allow_pickle)
        self._active: Any = ...
        self.use(None)

    def _load(self, pipeline: Any, key: str, source: str, allow_pickle: bool) -> None:
        if not hasattr(pipeline, "load_lora_weights"):
            raise SetupError(f"{type(pipeline).__name__} takes no LoRA")
        if source.startswith((".", "/")) and not Path(source).exists():
            raise SetupError(f"the LoRA {key!r} is not at {source}")
        if Path(source).is_file() and not source.endswith(".safetensors") and not allow_pickle:
            raise SetupError(f"{source} is a pickle, which can run code; set allow_pickle if you trust it")
        options: dict[str, Any] = {"use_safetensors": None if allow_pickle else True}
        if Path(source).is_file():
            source, options["weight_name"] = str(Path(source).parent), Path(source).name
        if key.endswith(_SECOND):
            if "load_into_transformer_2" not in inspect.getsource(pipeline.load_lora_weights):
                raise SetupError(f"the LoRA {key!r} is for a second transformer, which this pipeline has not")
            options["load_into_transformer_2"] = True
        name = self._inner_names[key.removesuffix(_SECOND)]
        pipeline.load_lora_weights(source, adapter_name=name, **options)
        components = modules_of(pipeline).values()
        self._layers = [layer for part in components for layer in part.modules() if hasattr(layer, "lora_A")]
        if not any(name in layer.lora_A for layer in self._layers):
            raise SetupError(f"the LoRA {key!r} has no weights that fit this model")
        if any(
            vars(part).get(mark) for part in components for mark in ("_transformer_norm_layers", "_overwritten_params")
        ):
            raise SetupError(f"the LoRA {key!r} rewrites the model's own weights, so requests could not go without it")

    def use(self, lora: Any) -> None:
        if lora != self._active:
            self._active = lora
            names = [self._inner_names[lora.name]] if lora else []
            for layer in self._layers:
                layer.set_adapter(names, inference_mode=True)
                for name in names:
                    layer.set_scale(name, lora.scale)
