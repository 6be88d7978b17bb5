"""Requests for pictures and for video."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from omni_core.kind import RequestKind
from omni_core.request import SeededRequest, Text, as_list_field

Prompt = Annotated[Text | None, AfterValidator(lambda text: text or None)]  # an empty prompt is no prompt

_MAX_LORAS = 16  # each one adds two matrix products to every layer that it adapts
_JSON_LIST = re.compile(r'\s*\[\s*[{"\]]')  # an adapter's name may start with a bracket too


class Lora(BaseModel):
    """An adapter from the `lora_modules` setting, and the weight to give it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


def _parse_json_object(value: object) -> object:
    """Parse an object that is given as JSON text, as a flag or a form gives it."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    return value


def _parse_loras(value: object) -> Lora | list[Lora] | None:
    """Parse the `lora` field. One adapter gives a `Lora`, even if it came in a list, and several give a list."""
    items = _lora_items(value)
    if len(items) > _MAX_LORAS:
        raise ValueError(f"it has {len(items)} adapters; give at most {_MAX_LORAS}")
    loras = [_parse_lora(item) for item in items]
    names = [lora.name for lora in loras]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is given twice; give it once, with the scale that you want")
    if not loras:
        return None
    if len(loras) == 1:
        return loras[0]
    return loras


def _lora_items(value: object) -> list[object]:
    """The adapters of the `lora` field, not yet parsed. A flag or a form may give a list of them as JSON text."""
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        value = [value]
    items = []
    for item in value:
        if isinstance(item, str) and _JSON_LIST.match(item):
            items += json.loads(item)
        else:
            items.append(item)
    return items


def _parse_lora(value: object) -> Lora:
    """Parse one adapter. Its name alone stands for the adapter at full weight."""
    value = _parse_json_object(value)
    if isinstance(value, str):
        return Lora(name=value)
    return Lora.model_validate(value)


class _VisualRequest(SeededRequest):
    """An unset field takes the pipeline's own default. A picture is a PIL image, a file's bytes or a path."""

    prompt: Prompt = Field(None, description="What to make.")
    negative_prompt: Text | None = Field(None, description="What to steer away from. It may be empty.")
    image: Annotated[list[Any] | None, BeforeValidator(as_list_field)] = Field(
        None, description="A picture to start from, or several."
    )
    control_image: Annotated[list[Any] | None, BeforeValidator(as_list_field)] = Field(
        None, description="The picture that guides a ControlNet or an adapter, or one for each of several."
    )
    width: int | None = Field(None, ge=1, lt=2**31, description="In pixels.")
    height: int | None = Field(None, ge=1, lt=2**31, description="In pixels.")
    size: str | None = Field(
        None, pattern=r"^(auto|[1-9][0-9]{0,8}x[1-9][0-9]{0,8})$", description="WIDTHxHEIGHT, or auto for the image's."
    )
    num_inference_steps: int | None = Field(None, ge=1, description="Denoising steps.")
    guidance_scale: float | None = Field(None, ge=0, le=100, description="How closely to follow the prompt.")
    true_cfg_scale: float | None = Field(None, ge=0, le=100, description="The negative prompt's weight, as in Flux.")
    sampler: str | None = Field(None, description="Such as euler, dpmpp_2m, or a scheduler class of diffusers.")
    flow_shift: float | None = Field(None, ge=0.01, le=100, description="The shift of a flow-matching scheduler.")
    lora: Annotated[Lora | list[Lora] | None, BeforeValidator(_parse_loras)] = Field(
        None, description='A name from lora_modules, or {"name": ..., "scale": ...}, or several of these.'
    )
    step_cache: str | None = Field(
        None, max_length=100, description="first_block, taylorseer or pyramid, with a :NUMBER if you like; or none."
    )
    extra_params: Annotated[dict[str, Any] | None, BeforeValidator(_parse_json_object)] = Field(
        None, description="Further arguments of the pipeline, as a JSON object."
    )


class ImageRequest(_VisualRequest):
    """A picture to make from a prompt, or by editing other pictures."""

    mask: Any = Field(None, description="Repaint where it is white, or transparent if it has transparency.")
    strength: float | None = Field(None, gt=0, le=1, description="How far to depart from the image.")


class VideoRequest(_VisualRequest):
    """A video to make from a prompt, or from a picture."""

    num_frames: int | None = Field(None, ge=1, lt=2**31, description="The length of a video.")
    seconds: float | None = Field(None, gt=0, lt=2**20, description="Sets num_frames to the nearest that is valid.")
    fps: float | None = Field(None, ge=0.1, le=240, description="Frames a second. Default: the model family's.")


class ImageKind(RequestKind):
    name = "image"
    request_type = ImageRequest
    usage = "it makes pictures, so use `omni generate` or `Omni.generate`"


class VideoKind(RequestKind):
    name = "video"
    request_type = VideoRequest
    usage = "it makes video, so use `omni generate` or `Omni.generate`"
