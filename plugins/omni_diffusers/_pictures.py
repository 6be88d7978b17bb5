"""From what a pipeline returns to an `Output`."""

import json

import torch
from PIL import Image

from omni_core import GenerationError, Output, RunnerSpec
from omni_core.errors import not_finite
from omni_diffusers._run import Run


def make_output(run: Run, spec: RunnerSpec) -> Output:
    picture = run.returned[0][0]
    if not isinstance(picture, torch.Tensor):  # older pipelines answer "pt" with NumPy, channels last
        picture = torch.from_numpy(picture).permute(2, 0, 1)
    picture = picture.cpu().float()
    if not picture.isfinite().all():
        raise not_finite("the decoded picture", spec.settings.dtype)
    image = Image.fromarray((picture * 255).round().to(torch.uint8).permute(1, 2, 0).squeeze(2).numpy())
    request = run.prepared.request
    if (request.width or image.width, request.height or image.height) != image.size:
        raise GenerationError(f"the pipeline made {image.width}x{image.height}, not {request.width}x{request.height}")

    warnings = run.noise.warnings()
    if any(getattr(run.returned, "nsfw_content_detected", None) or ()):
        warnings.append("the model's safety checker blacked out a picture")
    stream = run.noise.source.name
    # Only what was asked for: a default, once spelled out, may be one that the model is known to ignore.
    fields = {**run.prepared.payload, "seed": request.seed, "generator_device": stream}
    setup = {"model": spec.model, "platform": spec.platform.name, "dtype": spec.settings.dtype}
    image.info["omni"] = json.dumps({"format": 1, **setup, "request": fields})
    return Output(image=image, generator_device=stream, warnings=warnings)
