"""From what a pipeline returns to an `Output`."""

import json
from typing import Any

import numpy as np
from PIL import Image

from omni_core import GenerationError, Output, RunnerSpec, VideoRequest
from omni_diffusers._fitting import Measures
from omni_diffusers._run import Run


def make_output(run: Run, spec: RunnerSpec, measures: Measures) -> Output:
    request, plan = run.prepared.request, run.prepared.payload
    made = run.returned[0][0]
    is_video = isinstance(request, VideoRequest)
    pictures = [_picture(frame) for frame in (made if is_video else [made])]
    width, height = pictures[0].size
    has_the_size_asked_for = (request.width or width, request.height or height) == (width, height)
    if not has_the_size_asked_for and (width, height) != plan.overlay_size:
        raise GenerationError(f"the pipeline made {width}x{height}, not {request.width}x{request.height}")
    if is_video and request.num_frames not in (None, len(pictures)):
        raise GenerationError(f"the pipeline made {len(pictures)} frames, not {request.num_frames}")

    output = Output(generator_device=run.noise.source.name, warnings=run.noise.warnings(), measures=measures.names())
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


def _picture(made: Any) -> Image.Image:
    """A pipeline that has no PIL output gives an array from 0 to 1, with its channels last."""
    if isinstance(made, Image.Image):
        return made
    is_array_picture = isinstance(made, np.ndarray) and made.ndim == 3 and made.shape[2] in (1, 3, 4)
    if not is_array_picture or made.min() < 0 or made.max() > 1:
        raise GenerationError(f"the pipeline returned a {type(made).__name__} that is not a picture")
    pixels = (made * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
