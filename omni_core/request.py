"""What callers ask for. Each field is declared once, here; the command line's flags are made from them."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from omni_core.errors import InvalidRequestError, list_problems

# The length bound also makes pydantic refuse text that is not valid Unicode.
Text = Annotated[str, Field(min_length=0)]
Prompt = Annotated[Text | None, AfterValidator(lambda text: text or None)]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    request_id: str | None = Field(None, min_length=1)
    priority: int = 0  # lower starts earlier, under a scheduler that has priorities

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidRequestError(list_problems(error)) from None


class SeededRequest(Request):
    seed: int | None = Field(None, ge=0, lt=2**63, description="Output i uses seed + i. Default: a fresh one.")
    n: int = Field(1, ge=1, le=1024, description="How many outputs to make.")
    generator_device: str = Field("host", description="Where the noise comes from: host, device, or a named stream.")


class ImageRequest(SeededRequest):
    """A field that is left unset takes the pipeline's own default."""

    prompt: Prompt = Field(None, description="What to make.")
    negative_prompt: Prompt = Field(None, description="What to steer away from.")
    width: int | None = Field(None, ge=1, lt=2**31, description="In pixels.")
    height: int | None = Field(None, ge=1, lt=2**31, description="In pixels.")
    num_inference_steps: int | None = Field(None, ge=1, description="Denoising steps.")
    guidance_scale: float | None = Field(None, ge=0, description="How closely to follow the prompt.")
    true_cfg_scale: float | None = Field(None, ge=0, description="Weight of the negative prompt in Flux-like models.")
