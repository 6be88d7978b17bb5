"""From what a pipeline returns to an `Output`."""

import json
from typing import Any

import torch
from PIL import Image

from omni_core import GenerationError, Output, RunnerSpec, VideoRequest
from omni_core.errors import not_finite
from omni_diffusers._fitting import Measures
from omni_diffusers._run import Run


def make_output(run: Run, spec: RunnerSpec, measures: Measures) -> Output:
    request, made = run.prepared.request, run.returned[0][0]
    is_video = isinstance(request, VideoRequest)
    pictures = [_picture(frame, spec.settings.dtype) for frame in (made if is_video else [made])]
    width, height = pictures[0].size
    if (request.width or width, request.height or height) != (width, height):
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
    fields = {**run.prepared.payload.asked, "seed": request.seed, "generator_device": output.generator_device}
    setup = {"model": spec.model, "platform": spec.platform.name, "dtype": spec.settings.dtype}
    output.image = pictures[0]
    output.image.info["omni"] = json.dumps({"format": 1, **setup, "request": fields})
    return output


def _picture(values: Any, dtype: str) -> Image.Image:
    if not isinstance(values, torch.Tensor):  # older pipelines answer "pt" with NumPy, channels last
        values = torch.from_numpy(values).permute(2, 0, 1)
    values = values.cpu().float()
    if not values.isfinite().all():
        raise not_finite("the decoded picture", dtype)
    return Image.fromarray((values * 255).round().to(torch.uint8).permute(1, 2, 0).squeeze(2).numpy())
