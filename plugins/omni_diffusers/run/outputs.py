"""From what a pipeline returns to an `Output`."""

import json
from typing import Any

import numpy as np
from PIL import Image

from omni_core import GenerationError, Output, Prepared, RunnerSpec, VideoRequest
from omni_diffusers.memory.oom_policy import Measures
from omni_diffusers.run.pipeline_run import Run


def make_output(run: Run, spec: RunnerSpec, measures: Measures) -> Output:
    request, plan = run.prepared.request, run.prepared.payload
    is_video = isinstance(request, VideoRequest)
    pictures = _pictures(run.returned[0], is_video)

    output = Output(generator_device=run.noise.source.name, warnings=run.noise.warnings(), measures=measures.names())
    output.untracked_noise = sorted(run.noise.untracked_sources)
    output.warnings += _check_shape(run.prepared, pictures)
    if getattr(run.returned, "audio", None) is not None:
        output.warnings.append("the pipeline also made sound, which is left out")
    if any(getattr(run.returned, "nsfw_content_detected", None) or ()):
        output.warnings.append("the model's safety checker blacked out a picture")
    if measures.tiling:
        output.warnings.append("VAE tiling was on, so the output may differ from one that is made without it")
    if is_video:
        output.frames, output.fps = pictures, request.fps
        return output
    fields = {**plan.asked, "seed": request.seed, "generator_device": output.generator_device}
    setup = {"model": spec.model, "platform": spec.platform.name, "dtype": spec.settings.dtype}
    output.image = pictures[0]
    output.image.info["omni"] = json.dumps({"format": 1, **setup, "request": fields})
    return output


def _check_shape(prepared: Prepared, pictures: list[Image.Image]) -> list[str]:
    """Raise if the output lacks the shape that the request spelled out. If that was only expected, return a warning."""
    request, asked = prepared.request, prepared.payload.asked
    warnings = []
    width, height = pictures[0].size
    expected_size = (request.width or width, request.height or height)
    if (width, height) not in (expected_size, prepared.payload.overlay_size):
        warnings.append(f"the pipeline made {width}x{height}, not {request.width}x{request.height}")
        if "width" in asked or "height" in asked or asked.get("size", "auto") != "auto":
            raise GenerationError(warnings[-1])
    if getattr(request, "num_frames", None) not in (None, len(pictures)):
        warnings.append(f"the pipeline made {len(pictures)} frames, not {request.num_frames}")
        if "num_frames" in asked:
            raise GenerationError(warnings[-1])
    return warnings


def _pictures(batch: Any, is_video: bool) -> list[Image.Image]:
    """The first output of a batch: its frames, or its one picture."""
    if not is_video:
        return [_picture(batch[0])]
    if isinstance(batch, np.ndarray) and batch.ndim == 4:  # a pipeline that makes one video may leave out the batch
        batch = [batch]
    return [_picture(frame) for frame in batch[0]]


def _picture(made: Any) -> Image.Image:
    """A pipeline that has no PIL output gives an array from 0 to 1, with its channels last."""
    if isinstance(made, Image.Image):
        return made
    is_array_picture = isinstance(made, np.ndarray) and made.ndim == 3 and made.shape[2] in (1, 3, 4)
    if not is_array_picture or made.min() < 0 or made.max() > 1:
        raise GenerationError(f"the pipeline returned a {type(made).__name__} that is not a picture")
    pixels = (made * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
