"""Serves the pipelines that make sound from a text, such as AudioLDM 2, Stable Audio and ACE-Step."""

from typing import Any

import numpy as np
import torch

from omni_core import Cost, InvalidRequestError, Prepared, Preparer, PreparerSpec, RunnerSpec, SetupError, SpeakRequest
from omni_core.sdk import SoundPlan, SoundRunner, Transforms
from omni_diffusers.model.checkpoint import find_checkpoint
from omni_diffusers.model.components import modules_of, private_copy
from omni_diffusers.model.loading import load_pipeline, load_without_weights
from omni_diffusers.model.tasks import parameters_of
from omni_diffusers.run.audio import sample_rate_of

_LENGTH_PARAMETERS = ("audio_length_in_s", "audio_end_in_s", "audio_duration", "audio_duration_s", "duration")
_SAME_NAMES = ("num_inference_steps", "guidance_scale", "negative_prompt")


class SoundPipelinePreparer(Preparer[SpeakRequest, SoundPlan]):
    """A request has one piece, which is the pipeline's keywords."""

    request_type = SpeakRequest

    def __init__(self, spec: PreparerSpec) -> None:
        self._pipeline = load_without_weights(find_checkpoint(spec.model, spec.settings).files, spec.settings)
        parameters = parameters_of(self._pipeline)
        if "prompt" not in parameters or "audio" in parameters:
            raise SetupError(f"{type(self._pipeline).__name__} does not make sound from a text alone")
        self._parameters = {name: name for name in _SAME_NAMES if name in parameters}  # by the request's field
        if length := next((name for name in _LENGTH_PARAMETERS if name in parameters), None):
            self._parameters["seconds"] = length

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def prepare(self, request: SpeakRequest) -> Prepared[SpeakRequest, SoundPlan]:
        request.refuse_other_than(self._parameters)
        _, warnings = request.choose_voice([])
        num_timesteps = self._pipeline.scheduler.config.get("num_train_timesteps") or 1000
        if (request.num_inference_steps or 0) > max(num_timesteps, 1000):
            raise InvalidRequestError(f"num_inference_steps: it may be at most {max(num_timesteps, 1000)}")
        given = {parameter: getattr(request, name) for name, parameter in self._parameters.items()}
        arguments = {"prompt": request.input, **{name: value for name, value in given.items() if value is not None}}
        return Prepared(request, Cost(steps=1, tokens=0), SoundPlan([arguments], warnings))


class SoundPipelineRunner(SoundRunner):
    def __init__(self, spec: RunnerSpec) -> None:
        checkpoint = find_checkpoint(spec.model, spec.settings)
        devices = dict.fromkeys(checkpoint.files.module_names, spec.platform.device(spec.device_index))
        with spec.platform.host_context():
            self._pipeline = load_pipeline(checkpoint, spec.settings, Transforms(spec.transforms), devices=devices)
        self._pipeline.set_progress_bar_config(disable=True)
        modules = modules_of(self._pipeline)
        for module in modules.values():
            module.requires_grad_(False)
            if spec.settings.tuned:
                spec.platform.kernels().tune(module)
        super().__init__(spec, modules, sample_rate_of(self._pipeline))

    def synthesize(self, piece: dict[str, Any], generator: torch.Generator) -> np.ndarray | torch.Tensor:
        try:
            return private_copy(self._pipeline)(**piece, generator=generator, return_dict=False)[0][0]
        except ValueError as error:  # a pipeline checks its arguments, such as the length, as it begins
            raise InvalidRequestError(str(error)) from None
