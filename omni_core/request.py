"""What callers ask for. Each field is declared once, here; the command line's flags are made from them."""

import json
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
)

from omni_core.errors import InvalidRequestError, list_problems

# The length bound also makes pydantic refuse text that is not valid Unicode.
Text = Annotated[str, Field(min_length=0)]
Prompt = Annotated[Text | None, AfterValidator(lambda text: text or None)]
# Otherwise pydantic builds an error for each bad item of a list, which takes seconds for a long one.
_FAIL_FAST = Field(fail_fast=True)
TextOrTokens = Text | Annotated[list[StrictInt], _FAIL_FAST]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    request_id: str | None = Field(None, min_length=1)
    priority: int = 0  # lower starts earlier, under a scheduler that has priorities

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidRequestError(list_problems(error)) from None


class SeededRequest(Request):
    seed: int | None = Field(None, ge=0, lt=2**63, description="Output i uses seed + i. Default: a fresh one.")
    n: int = Field(1, ge=1, le=1024, description="How many outputs to make.")
    generator_device: str = Field("host", description="Where the noise comes from: host, device, or a named stream.")


class Lora(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _from_json(value: Any) -> Any:
    """As a flag or a form gives an object."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value := _from_json(value), str) else value


class _VisualRequest(SeededRequest):
    """An unset field takes the pipeline's own default. A picture is a PIL image, a file's bytes or a path."""

    prompt: Prompt = Field(None, description="What to make.")
    negative_prompt: Text | None = Field(None, description="What to steer away from. It may be empty.")
    image: Annotated[list[Any] | None, BeforeValidator(_listed)] = Field(
        None, description="A picture to start from, or several."
    )
    control_image: Annotated[list[Any] | None, BeforeValidator(_listed)] = Field(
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
    flow_shift: float | None = Field(None, ge=0.01, le=100, description="Of a flow-matching scheduler.")
    lora: Annotated[Lora | None, BeforeValidator(_named)] = Field(
        None, description='A name from lora_modules, or {"name": ..., "scale": ...}.'
    )
    extra_params: Annotated[dict[str, Any] | None, BeforeValidator(_from_json)] = Field(
        None, description="Further arguments of the pipeline, as a JSON object."
    )


class ImageRequest(_VisualRequest):
    mask: Any = Field(None, description="Repaint where it is white, or transparent if it has transparency.")
    strength: float | None = Field(None, gt=0, le=1, description="How far to depart from the image.")


class VideoRequest(_VisualRequest):
    num_frames: int | None = Field(None, ge=1, lt=2**31, description="Of a video.")
    seconds: float | None = Field(None, gt=0, lt=2**20, description="Sets num_frames to the nearest that is valid.")
    fps: float | None = Field(None, ge=0.1, le=240, description="Frames a second. Default: the model family's.")


class ChatRequest(SeededRequest):
    """A sampling field that is left unset takes its value from the model's `generation_config.json`."""

    messages: Annotated[list[dict[str, Any]], _FAIL_FAST] | None = Field(None, min_length=1)
    prompt: TextOrTokens | None = None  # continued as it is, with no chat template
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=1, description="Default: until the context is full.")
    temperature: float | None = Field(None, ge=0, description="0 takes the likeliest token.")
    top_p: float | None = Field(None, gt=0, le=1, description="Keep the likeliest tokens that reach this probability.")
    top_k: int | None = Field(None, ge=-1, description="Keep this many tokens; 0 or -1 keeps all.")
    min_p: float | None = Field(None, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    repetition_penalty: float | None = Field(None, gt=0, description="Above 1, discourages any token seen so far.")
    presence_penalty: float = Field(0, ge=-2, le=2, description="Taken from the logit of each token in the reply.")
    frequency_penalty: float = Field(0, ge=-2, le=2, description="The same, for each time that it occurs.")
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], _FAIL_FAST] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, BeforeValidator(_listed)] = Field(
        None, max_length=64, description="End the reply before this text."
    )
    stop_token_ids: Annotated[list[int], _FAIL_FAST] | None = None
    ignore_eos: bool = Field(False, description="Go on past the end-of-sequence token.")
    logprobs: StrictBool | Annotated[int, Field(ge=0, le=20)] = False  # a number also gives so many alternatives


class EmbedRequest(Request):
    input: TextOrTokens
    prompt_name: str | None = Field(None, description="Which of the model's prompts goes before the text.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut the text to this many tokens; -1 is the model's limit."
    )
    require_special_tokens: bool = Field(
        False, description="Refuse token ids that do not begin and end as this model's tokenizer would make them."
    )
