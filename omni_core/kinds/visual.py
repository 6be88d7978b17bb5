"""Requests for pictures and for video."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from omni_core.kind import RequestKind
from omni_core.kinds.lora import LoraField, parse_json_object
from omni_core.request import SeededRequest, Text, as_list_field

Prompt = Annotated[Text | None, AfterValidator(lambda text: text or None)]  # an empty prompt is no prompt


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
    lora: LoraField = None
    step_cache: str | None = Field(
        None, max_length=100, description="first_block, taylorseer or pyramid, with a :NUMBER if you like; or none."
    )
    extra_params: Annotated[dict[str, Any] | None, BeforeValidator(parse_json_object)] = Field(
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
