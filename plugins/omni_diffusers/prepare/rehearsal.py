"""Runs a pipeline without its weights, to learn before queueing whether a call fails, and what size it makes.

No signature says which sizes, frame counts and schedules a pipeline can take. Its own code does.
"""

import copy
import hashlib
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch._dynamo.exc import TorchDynamoException

from omni_diffusers.model.loading import denoisers_of, modules_of, private_copy, replace_component, with_inner_pipelines
from omni_diffusers.model.samplers import make_scheduler
from omni_diffusers.model.shared_state import SharedState
from omni_diffusers.prepare.meta_pipeline import Outline
from omni_diffusers.prepare.shapes_only import Finished, ShapesOnly, Undecidable

_REMEMBERED_CALLS = 1024
_MAX_SIDE = 8192  # of a picture, or frames of a video
_MAX_INPUT_PIXELS = 2**22  # a pipeline scales and converts its input pictures for real
_GUIDANCE = ("guidance_scale", "true_cfg_scale")


@dataclass(frozen=True)
class Forecast:
    """What a call would do. Both fields are empty if only a real run can tell."""

    shape: dict[str, int] = field(default_factory=dict)  # width and height, and num_frames for a video
    failure: str | None = None


class Rehearsals:
    """For all the pipelines on one set of weights. They change the modules as they run, so one runs at a time."""

    def __init__(self, pipeline: Any, vae_tiling: bool) -> None:
        self._turn = threading.Lock()
        self._forecasts: dict[bytes, Forecast] = {}
        self._mode = ShapesOnly()
        # A pipeline switches its tokenizers' truncation, while other threads count tokens with the originals.
        self._tokenizers = {
            name: copy.deepcopy(part) for name, part in pipeline.components.items() if part and "tokenizer" in name
        }
        for module in modules_of(pipeline).values():
            module.eval().float()
            if vae_tiling and hasattr(module, "use_tiling"):
                module.use_tiling = True
        self._shared = SharedState(pipeline)
        for denoiser in denoisers_of(pipeline).values():
            denoiser.register_forward_pre_hook(self._note_denoising)

    def forecast(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> Forecast:
        """Requests that differ only in their prompts, steps and guidance share one short rehearsal.

        If that fails, the shortening may be to blame, so only a failure of the very call counts.
        """
        for trial in (_with_two_steps(outline, _with_short_prompts(arguments)), _with_short_prompts(arguments)):
            forecast = self._remembered(outline, request, trial)
            if not forecast.failure:
                return forecast
        return self._remembered(outline, request, arguments)

    def works(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> bool:
        """Whether a short rehearsal reaches its end."""
        trial = _with_two_steps(outline, _with_short_prompts(arguments))
        return bool(self._remembered(outline, request, trial).shape)

    def _remembered(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> Forecast:
        described = sorted((name, _describe(value)) for name, value in arguments.items())
        key = hashlib.sha256(repr((outline.name, request.sampler, described)).encode()).digest()
        forecast = self._forecasts.get(key)
        if forecast is None:
            forecast = self._rehearse(outline, request, arguments)
            if len(self._forecasts) >= _REMEMBERED_CALLS:
                self._forecasts.clear()
            self._forecasts[key] = forecast
        return forecast

    def _rehearse(self, outline: Outline, request: Any, arguments: dict[str, Any]) -> Forecast:
        if _is_too_large(outline, arguments):
            return Forecast()
        pipeline = self._private_pipeline(outline, request)
        arguments = {name: with_blank_pictures(value) for name, value in arguments.items()}
        with self._turn:
            self._mode = ShapesOnly()
            try:
                with torch.no_grad(), self._mode:
                    pipeline(**arguments, output_type=outline.output_type)
            except Finished as finished:
                return _forecast_of(outline, finished.shape)
            except (Undecidable, TorchDynamoException):  # a part that must be compiled cannot run under the mode
                pass
            except Exception as error:
                return Forecast(failure=f"{type(error).__name__}: {error!s:.300}")
            finally:
                self._shared.restore_vae()
                self._shared.restore_denoisers()
        return Forecast()

    def _private_pipeline(self, outline: Outline, request: Any) -> Any:
        pipeline = private_copy(outline.pipeline)
        for part in with_inner_pipelines(pipeline):
            part.set_progress_bar_config(disable=True)
        for name, tokenizer in self._tokenizers.items():
            if name in vars(pipeline):
                replace_component(pipeline, name, tokenizer)
        if request.sampler:
            replace_component(pipeline, "scheduler", make_scheduler(pipeline, request.sampler, request.flow_shift))
        return pipeline

    def _note_denoising(self, module: torch.nn.Module, inputs: object) -> None:
        self._mode.has_denoised = True


def with_blank_pictures(value: Any, size: tuple[int, int] | None = None) -> Any:
    """The argument with a white picture for each of its own, of the same size unless one is given."""
    if isinstance(value, list):
        return [with_blank_pictures(item, size) for item in value]
    if isinstance(value, Image.Image):
        return Image.new(value.mode, size or value.size, "white")
    return value


def _forecast_of(outline: Outline, decoded: torch.Size) -> Forecast:
    frames, height, width, channels = decoded
    if channels not in (1, 3, 4):
        return Forecast(failure=f"its output has {channels} channels, which no picture has")
    shape = {"width": width, "height": height}
    if outline.frames_parameter:
        shape["num_frames"] = frames
    return Forecast(shape)


def _with_short_prompts(arguments: dict[str, Any]) -> dict[str, Any]:
    """With one letter for each prompt, and the same scale for any guidance that is on."""
    short = dict(arguments)
    for name in ("prompt", "negative_prompt"):
        if short.get(name):
            short[name] = "a"
    for name in _GUIDANCE:
        if short.get(name, 0) > 1:
            short[name] = 2.0
    return short


def _with_two_steps(outline: Outline, arguments: dict[str, Any]) -> dict[str, Any]:
    short = dict(arguments)
    for name in outline.parameters:
        if name.endswith("num_inference_steps"):
            short[name] = 2
    if "timesteps" in short or "sigmas" in short:
        del short["num_inference_steps"]
    if "strength" in outline.parameters:
        short["strength"] = 1.0
    return short


def _describe(value: Any) -> Any:
    if isinstance(value, list):
        return [_describe(item) for item in value]
    if isinstance(value, Image.Image):
        return value.mode, value.size
    return value


def _is_too_large(outline: Outline, arguments: dict[str, Any]) -> bool:
    width, height, frames = (arguments.get(name or "", 1) for name in ("width", "height", outline.frames_parameter))
    if max(width, height, frames) > _MAX_SIDE:
        return True
    pixels = 0
    for name in outline.pictures.names() & arguments.keys():
        pictures = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
        pixels += sum(max(picture.width * picture.height, width * height) for picture in pictures)
    return pixels > _MAX_INPUT_PIXELS
