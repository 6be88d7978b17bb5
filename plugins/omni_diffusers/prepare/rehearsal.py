"""Rehearses a call: runs a pipeline without its weights, to learn whether the call fails and what shape it makes.

No signature says which sizes, frame counts and schedules a pipeline can take. Only its own code does.
"""

import copy
import hashlib
import threading
from dataclasses import dataclass, field

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch._dynamo.exc import TorchDynamoException

from omni_core.sdk import private_draws
from omni_diffusers.model.components import (
    denoisers_of,
    modules_of,
    private_copy,
    replace_component,
    with_inner_pipelines,
)
from omni_diffusers.model.samplers import make_scheduler
from omni_diffusers.model.shared_state import SharedState
from omni_diffusers.payload import Arguments, Size, VisualRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
from omni_diffusers.prepare.shapes_only import Finished, ShapesOnly, Undecidable

Shape = dict[str, int]  # width, height and num_frames, or some of them

_MAX_FORECASTS = 1024  # that are remembered
_MAX_SIDE = 8192  # the pixels along one side, or the frames, of a call that is rehearsed
_MAX_INPUT_PIXELS = 2**22  # even in a rehearsal, a pipeline scales and converts its input pictures for real


@dataclass(frozen=True)
class Forecast:
    """What a call would do. Both fields are empty if only a real run can tell."""

    shape: Shape = field(default_factory=dict)
    failure: str | None = None


class Rehearsals:
    """Rehearses calls of all the pipelines of one model, and remembers the forecasts."""

    def __init__(self, pipeline: DiffusionPipeline, vae_tiling: bool) -> None:
        self._lock = threading.Lock()  # pipelines change their modules as they run, so one runs at a time
        self._forecasts: dict[bytes, Forecast] = {}
        self._mode = ShapesOnly()
        # A pipeline switches its tokenizers' truncation, while other threads count tokens with the originals.
        self._tokenizers = {
            name: copy.deepcopy(part) for name, part in pipeline.components.items() if part and "tokenizer" in name
        }
        for module in modules_of(pipeline).values():
            module.eval().float()
            if vae_tiling and hasattr(module, "use_tiling"):
                vars(module)["use_tiling"] = True
        self._shared_state = SharedState(pipeline)
        for denoiser in denoisers_of(pipeline).values():
            denoiser.register_forward_pre_hook(self._note_denoising)

    def forecast(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> Forecast:
        """What the pipeline would do with these arguments.

        Requests that differ only in their prompts, steps and guidance share one shortened rehearsal. If that fails,
        the shortening may be the cause, so only a failure of the call itself counts.
        """
        with_short_prompts = _with_short_prompts(arguments)
        for shortened in (_with_two_steps(meta, with_short_prompts), with_short_prompts):
            forecast = self._cached_forecast(meta, request, shortened)
            if not forecast.failure:
                return forecast
        return self._cached_forecast(meta, request, arguments)

    def works(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> bool:
        """Whether a shortened rehearsal gets to its end."""
        shortened = _with_two_steps(meta, _with_short_prompts(arguments))
        return bool(self._cached_forecast(meta, request, shortened).shape)

    def _cached_forecast(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> Forecast:
        described = sorted((name, _without_pixels(value)) for name, value in arguments.items())
        key = hashlib.sha256(repr((meta.name, request.sampler, described)).encode()).digest()
        forecast = self._forecasts.get(key)
        if forecast is None:
            forecast = self._rehearse(meta, request, arguments)
            if len(self._forecasts) >= _MAX_FORECASTS:
                self._forecasts.clear()
            self._forecasts[key] = forecast
        return forecast

    def _rehearse(self, meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> Forecast:
        if _is_too_large(meta, arguments):
            return Forecast()
        pipeline = self._private_pipeline(meta, request)
        arguments = {name: with_blank_pictures(value) for name, value in arguments.items()}
        with self._lock:
            self._mode = ShapesOnly()
            try:
                with torch.no_grad(), private_draws(), self._mode:
                    pipeline(**arguments, output_type=meta.output_type)
            except Finished as finished:
                return _forecast_of(meta, finished.shape)
            except (Undecidable, TorchDynamoException):  # a part that must be compiled cannot run under the mode
                pass
            except Exception as error:
                return Forecast(failure=f"{type(error).__name__}: {error!s:.300}")
            finally:
                self._shared_state.restore_vae()
                self._shared_state.restore_denoisers()
        return Forecast()

    def _private_pipeline(self, meta: MetaPipeline, request: VisualRequest) -> DiffusionPipeline:
        pipeline = private_copy(meta.pipeline)
        for part in with_inner_pipelines(pipeline):
            part.set_progress_bar_config(disable=True)
        for name, tokenizer in self._tokenizers.items():
            if name in vars(pipeline):
                replace_component(pipeline, name, tokenizer)
        if request.sampler:
            replace_component(pipeline, "scheduler", make_scheduler(pipeline, request.sampler, request.flow_shift))
        return pipeline

    def _note_denoising(self, denoiser: torch.nn.Module, inputs: object) -> None:
        self._mode.has_denoised = True


def with_blank_pictures(argument: object, size: Size | None = None) -> object:
    """The argument with a white picture in place of each of its own. That has the same size, unless one is given."""
    if isinstance(argument, list):
        return [with_blank_pictures(item, size) for item in argument]
    if isinstance(argument, Image.Image):
        return Image.new(argument.mode, size or argument.size, "white")
    return argument


def _forecast_of(meta: MetaPipeline, decoded_shape: torch.Size) -> Forecast:
    num_frames, height, width, channels = decoded_shape
    if channels not in (1, 3, 4):
        return Forecast(failure=f"its output has {channels} channels, which no picture has")
    shape = {"width": width, "height": height}
    if meta.frames_parameter:
        shape["num_frames"] = num_frames
    return Forecast(shape)


def _with_short_prompts(arguments: Arguments) -> Arguments:
    """The arguments with one letter for each prompt, and with one fixed scale for any guidance that is on."""
    shortened = dict(arguments)
    for name in ("prompt", "negative_prompt"):
        if shortened.get(name):
            shortened[name] = "a"
    for name in ("guidance_scale", "true_cfg_scale"):
        if shortened.get(name, 0) > 1:
            shortened[name] = 2.0
    return shortened


def _with_two_steps(meta: MetaPipeline, arguments: Arguments) -> Arguments:
    """The arguments with two steps in each loop, unless they list their own timesteps or sigmas."""
    shortened = dict(arguments)
    for name in meta.parameters:
        if name.endswith("num_inference_steps"):
            shortened[name] = 2
    if "timesteps" in shortened or "sigmas" in shortened:
        del shortened["num_inference_steps"]
    if "strength" in meta.parameters:  # a lower one could leave neither of the steps
        shortened["strength"] = 1.0
    return shortened


def _without_pixels(argument: object) -> object:
    """The argument with each picture reduced to its mode and size, which are all that a rehearsal depends on."""
    if isinstance(argument, list):
        return [_without_pixels(item) for item in argument]
    if isinstance(argument, Image.Image):
        return argument.mode, argument.size
    return argument


def _is_too_large(meta: MetaPipeline, arguments: Arguments) -> bool:
    """Whether even a rehearsal of this call would take much time or memory."""
    width = arguments.get("width", 1)
    height = arguments.get("height", 1)
    num_frames = 1
    if meta.frames_parameter in arguments:
        num_frames = arguments[meta.frames_parameter]
    if max(width, height, num_frames) > _MAX_SIDE:
        return True

    pixels = 0
    for name in meta.picture_parameters.names() & arguments.keys():
        pictures = arguments[name]
        if not isinstance(pictures, list):
            pictures = [pictures]
        for picture in pictures:
            pixels += max(picture.width * picture.height, width * height)
    return pixels > _MAX_INPUT_PIXELS
