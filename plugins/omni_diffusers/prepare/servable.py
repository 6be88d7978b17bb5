"""Refuses, as it loads, a pipeline that no request could use."""

import inspect
import re

from diffusers import DiffusionPipeline
from PIL import Image

from omni_core import InvalidRequestError, SetupError
from omni_diffusers.model.components import denoisers_of, modules_of
from omni_diffusers.model.tasks import parameters_of
from omni_diffusers.payload import Arguments
from omni_diffusers.prepare.extra_params import is_reserved
from omni_diffusers.prepare.meta_pipeline import MetaPipeline

_SET_FOR_EVERY_REQUEST = {"generator", "num_inference_steps", "output_type"}
# A type that JSON can hold, as a signature spells it. `list[PIL.Image.Image]` is not one.
_JSON_TYPE = re.compile(r"(?<![\w.])(int|float|str|bool)\b")
_VIDEO_INPUTS = ("video", "control_video", "control_camera_video")


def check_makes_pictures(pipeline: DiffusionPipeline) -> None:
    """Raise unless the pipeline denoises pictures or video, and takes the arguments that the runner always gives."""
    name = type(pipeline).__name__
    parameters = parameters_of(pipeline)
    mentions_audio = "Audio" in name or any("audio" in parameter for parameter in parameters)
    if mentions_audio and "width" not in parameters:
        raise SetupError(f"{name} makes sound in a way that is not served")
    if not denoisers_of(pipeline):
        models = ", ".join(sorted(modules_of(pipeline)))
        raise SetupError(f"{name} does not denoise pictures with a unet or transformer; its models are: {models}")
    missing = sorted(_SET_FOR_EVERY_REQUEST - parameters.keys())
    if missing:
        raise SetupError(f"{name} takes no {' or '.join(missing)}, which every request sets")


def check_inputs_can_be_given(meta: MetaPipeline) -> None:
    """Raise if the pipeline needs an input that neither a field of a request nor `extra_params` can give."""
    missing = [name for name in meta.required_parameters if not _can_be_given(meta, name)]
    # These default to None, but a pipeline that takes no frame count needs them to get its length from.
    if meta.frames_parameter is None:
        missing += [name for name in _VIDEO_INPUTS if name in meta.parameters and name not in missing]
    if "mask_video" in meta.parameters and "video" in meta.parameters:  # it repaints a video
        missing.append("video")
    if meta.picture_parameters.mask and not meta.picture_parameters.images:
        missing.append("the latents of the picture to repaint")
    if missing:
        raise SetupError(f"{meta.name} needs {', '.join(missing)}, which no field of a request can give")
    _check_accepts_a_request(meta)


def _can_be_given(meta: MetaPipeline, name: str) -> bool:
    if name == "prompt" or name in meta.picture_parameters.names():
        return True
    annotation = meta.parameters[name].annotation
    if annotation is inspect.Parameter.empty or is_reserved(name):
        return False
    return bool(_JSON_TYPE.search(inspect.formatannotation(annotation)))


def _check_accepts_a_request(meta: MetaPipeline) -> None:
    """Give `check_inputs` a full request. Raise if it objects only to parameters that no request can set."""
    arguments: Arguments = dict.fromkeys(meta.picture_parameters.names(), Image.new("RGB", (64, 64)))
    if "prompt" in meta.parameters:
        arguments["prompt"] = "a"
    try:
        meta.dry_run(arguments)
    except InvalidRequestError as error:
        # diffusers puts the names of parameters between backticks.
        named = [name for name in re.findall(r"`(\w+)`", str(error)) if name in meta.parameters]
        if named == ["output_type"]:
            raise SetupError(f"{meta.name} makes arrays that are not pictures") from None
        if named and all(is_reserved(name) and name not in arguments for name in named):
            raise SetupError(f"{meta.name} needs {named[0]}, which no field of a request can give") from None
