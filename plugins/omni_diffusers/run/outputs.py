"""Turns what a pipeline returns into an `Output`, with its warnings and its PNG metadata."""

import json
import os
from pathlib import Path

import numpy as np
from diffusers.utils import BaseOutput
from PIL import Image

from omni_core import GenerationError, Output, RunnerSpec, VideoRequest
from omni_diffusers.memory.oom_policy import MemoryPlan
from omni_diffusers.model.lora import adapter_names
from omni_diffusers.payload import PreparedRequest, num_frames_of
from omni_diffusers.run.audio import first_audio, sample_rate_of
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.pipeline_run import PipelineRun
from omni_diffusers.settings import PipelineSettings
from omni_io import request_hash

_METADATA_FORMAT = 1  # readers ignore the keys that they do not know, so a new key needs no new format
_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


def describe_setup(spec: RunnerSpec) -> dict[str, object]:
    """The part of a picture's metadata that is the same for every request: what made it, besides the request."""
    settings = spec.settings.affecting_numbers()
    pipeline = spec.settings.section(PipelineSettings)
    # People share pictures, and a path would tell of their own machine.
    settings["base_pipeline"] = pipeline.base_pipeline and _public_name(pipeline.base_pipeline)
    settings["lora_modules"] = adapter_names(spec.settings)
    settings["revision"] = spec.settings.revision
    checkpoint = {"variant": spec.settings.variant, "revision": spec.settings.revision}  # the engine has resolved both
    return {
        "model": _public_name(spec.model),
        **{key: value for key, value in checkpoint.items() if value},
        "platform": spec.platform.name,
        "dtype": spec.settings.dtype,
        "settings": settings,
        "transforms": [transform.describe() for transform in spec.transforms],
    }


def _public_name(model: str) -> str:
    """A hub name as it is, or only the last part of a path."""
    return Path(os.path.abspath(model)).name if os.path.exists(model) else model


def make_output(
    run: PipelineRun, plan: MemoryPlan, model: LoadedPipeline, setup: dict[str, object], spec: RunnerSpec
) -> Output:
    """The output of a run whose pipeline has returned. `setup` is from `describe_setup`."""
    request = run.prepared.request
    output = Output(
        generator_device=run.noise.source.name,
        warnings=[*model.warnings, *run.noise.warnings()],
        measures=plan.measures(),
        untracked_noise=sorted(run.noise.untracked_sources),
    )
    if isinstance(request, VideoRequest):
        pictures = _first_video(run.returned)
        output.frames = pictures
        output.fps = request.fps
    else:
        pictures = [_as_picture(run.returned[0][0])]
        fields = run.prepared.payload.given_fields | {"seed": request.seed, "generator_device": output.generator_device}
        output.image = pictures[0]
        metadata = {"format": _METADATA_FORMAT, **setup, "request": fields}
        if spec.is_bit_exact:
            inputs = [*(request.image or ()), *(request.control_image or ()), *filter(None, [request.mask])]
            metadata["request_hash"] = request_hash(fields, (picture.tobytes() for picture in inputs))
        output.image.info["omni"] = json.dumps(metadata)

    output.warnings += _check_shape(run.prepared, pictures)
    output.audio = first_audio(run.returned, spec.settings.dtype)
    if output.audio is not None:
        output.sample_rate = sample_rate_of(model.pipeline)
    if any(np.any(getattr(run.returned, name, None)) for name in _SAFETY_FLAGS):
        output.warnings.append("the model's safety checker blacked out a picture")
    if plan.tiling:
        output.warnings.append("VAE tiling was on, so the output may differ from one that is made without it")
    return output


def _check_shape(prepared: PreparedRequest, pictures: list[Image.Image]) -> list[str]:
    """Compare the output's size and length with the request's, and return a warning for each that differs.

    If the caller gave that size or length, and it was not merely expected, this raises instead.
    """
    request = prepared.request
    given = prepared.payload.given_fields
    warnings = []

    width, height = pictures[0].size
    expected_size = (request.width or width, request.height or height)
    if (width, height) not in (expected_size, prepared.payload.overlay_size):
        message = f"the pipeline made {width}x{height}, not {request.width}x{request.height}"
        if "width" in given or "height" in given or given.get("size", "auto") != "auto":
            raise GenerationError(message)
        warnings.append(message)

    num_frames = num_frames_of(request)
    if num_frames not in (None, len(pictures)):
        message = f"the pipeline made {len(pictures)} frames, not {num_frames}"
        if "num_frames" in given:
            raise GenerationError(message)
        warnings.append(message)
    return warnings


def _first_video(returned: BaseOutput) -> list[Image.Image]:
    """The frames of the first video that a pipeline returned."""
    videos = returned[0]
    if isinstance(videos, np.ndarray) and videos.ndim == 4:  # a pipeline that makes one video may leave out the batch
        videos = [videos]
    return [_as_picture(frame) for frame in videos[0]]


def _as_picture(made: object) -> Image.Image:
    """A PIL picture, given one or an array from 0 to 1 with its channels last, which some pipelines return instead."""
    if isinstance(made, Image.Image):
        return made
    if not isinstance(made, np.ndarray) or not _holds_a_picture(made):
        raise GenerationError(f"the pipeline returned a {type(made).__name__} that is not a picture")
    pixels = (made * 255).round().astype(np.uint8)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)


def _holds_a_picture(array: np.ndarray) -> bool:
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        return False
    return not (array.min() < 0 or array.max() > 1)
