"""The runner of speech and music models. Each sentence goes through the last two steps of transformers' pipeline."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import SoundRunner
from omni_transformers.model.loading import COMPONENT, deploy, load_config, load_model
from omni_transformers.model.processors import build_pipeline
from omni_transformers.speak.preparer import TASK, speaking_class, vocoder_of


class SpeakRunner(SoundRunner):
    def __init__(self, spec: RunnerSpec) -> None:
        model = deploy(load_model(speaking_class(spec.model, spec.settings), spec), spec)
        modules = {COMPONENT: model}
        vocoder = vocoder_of(model, spec.model, spec.settings)
        if vocoder:
            own_spec = replace(spec, model=vocoder, settings=spec.settings.model_copy(update={"variant": None}))
            vocoder_class = getattr(transformers, load_config(vocoder, spec.settings).architectures[0])
            modules["vocoder"] = deploy(load_model(vocoder_class, own_spec), own_spec, "vocoder")
        self._pipeline = build_pipeline(TASK, spec.model, spec.settings, model, vocoder=modules.get("vocoder"))
        # One config holds both FastSpeech 2 and its vocoder, and the pipeline does not look in the latter's.
        rate = self._pipeline.sampling_rate or getattr(
            getattr(model.config, "vocoder_config", None), "sampling_rate", None
        )
        if not rate:
            raise SetupError(f"{spec.model} does not state the rate of its sound; add sampling_rate to its config.json")
        super().__init__(spec, modules, rate)

    def synthesize(self, piece: dict[str, Any], generator: torch.Generator) -> np.ndarray:
        inputs = self._on_device({name: value for name, value in piece.items() if name != "options"})
        output = self._pipeline._forward(inputs, forward_params=self._on_device(piece["options"]), generate_kwargs={})
        return np.atleast_1d(self._pipeline.postprocess(output)["audio"])

    def _on_device(self, values: dict[str, Any]) -> dict[str, Any]:
        model = self._pipeline.model
        moved = self._pipeline._ensure_tensor_on_device(values, model.device)
        return {
            name: each.to(model.dtype) if isinstance(each, Tensor) and each.is_floating_point() else each
            for name, each in moved.items()
        }
