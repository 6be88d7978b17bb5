"""Refuses, at load, a pipeline that no request could use."""

import inspect
import re
from typing import Any

from PIL import Image

from omni_core import InvalidRequestError, SetupError
from omni_diffusers.model.loading import denoisers_of, modules_of
from omni_diffusers.model.tasks import parameters_of
from omni_diffusers.prepare.extra_params import is_reserved
from omni_diffusers.prepare.meta_pipeline import Outline

_SET_BY_THE_RUNNER = {"generator", "num_inference_steps", "output_type"}
# A type that JSON can hold, as a signature spells it. `list[PIL.Image.Image]` is not one.
_JSON_TYPE = re.compile(r"(?<![\w.])(int|float|str|bool)\b")
_VIDEO_INPUTS = ("video", "control_video", "control_camera_video")


def check_makes_pictures(pipeline: Any) -> None:
    name, takes = type(pipeline).__name__, parameters_of(pipeline)
    mentions_audio = "Audio" in name or any("audio" in parameter for parameter in takes)
    if mentions_audio and "width" not in takes:
        raise SetupError(f"{name} makes sound, and only pictures and video are served")
    if not denoisers_of(pipeline):
        models = ", ".join(sorted(modules_of(pipeline)))
        raise SetupError(f"{name} does not denoise pictures with a unet or transformer; its models are: {models}")
    lacking = sorted(_SET_BY_THE_RUNNER - takes.keys())
    if lacking:
        raise SetupError(f"{name} takes no {' or '.join(lacking)}, which every request sets")


def check_inputs_can_be_given(outline: Outline) -> None:
    """Raise if the pipeline needs an input that neither a field of a request nor `extra_params` can give."""
    missing = [name for name in outline.required if not _can_be_given(outline, name)]
    # These have a default of None, but a pipeline that takes no frame count gets it from them.
    if outline.frames_parameter is None:
        missing += [name for name in _VIDEO_INPUTS if name in outline.parameters and name not in missing]
    if "mask_video" in outline.parameters and "video" in outline.parameters:  # it repaints a video
        missing.append("video")
    if outline.pictures.mask and not outline.pictures.images:
        missing.append("the latents of the picture to repaint")
    if missing:
        raise SetupError(f"{outline.name} needs {', '.join(missing)}, which no field of a request can give")
    _check_it_accepts_a_request(outline)


def _check_it_accepts_a_request(outline: Outline) -> None:
    """Raise if the pipeline's own check of a full request complains only of parameters that no request can set."""
    arguments: dict[str, Any] = dict.fromkeys(outline.pictures.names(), Image.new("RGB", (64, 64)))
    if "prompt" in outline.parameters:
        arguments["prompt"] = "a"
    try:
        outline.dry_run(arguments)
    except InvalidRequestError as error:
        named = [name for name in re.findall(r"`(\w+)`", str(error)) if name in outline.parameters]
        if named == ["output_type"]:
            raise SetupError(f"{outline.name} makes arrays that are not pictures") from None
        if named and not any(name in arguments or not is_reserved(name) for name in named):
            raise SetupError(f"{outline.name} needs {named[0]}, which no field of a request can give") from None


def _can_be_given(outline: Outline, name: str) -> bool:
    if name == "prompt" or name in outline.pictures.names():
        return True
    annotation = outline.parameters[name].annotation
    if annotation is inspect.Parameter.empty or is_reserved(name):
        return False
    return bool(_JSON_TYPE.search(inspect.formatannotation(annotation)))
