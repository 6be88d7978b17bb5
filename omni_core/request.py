"""The base classes of all requests. The built-in kinds of request are in `kinds/`."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from omni_core.errors import InvalidRequestError, list_problems

# The length bound also makes pydantic refuse text that is not valid Unicode.
Text = Annotated[str, Field(min_length=0)]
# Without this, pydantic builds an error for each bad item of a list, which takes seconds for a long one.
FAIL_FAST = Field(fail_fast=True)
TextOrTokens = Text | Annotated[list[StrictInt], FAIL_FAST]


class Request(BaseModel):
    """What a caller asks of a model. Each field is declared once, and flags and HTTP bodies are made from it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    request_id: str | None = Field(None, min_length=1)
    priority: int = 0  # lower starts earlier, under a scheduler that has priorities

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidRequestError(list_problems(error)) from None


class SeededRequest(Request):
    """A request whose outputs depend on random numbers."""

    seed: int | None = Field(None, ge=0, lt=2**63, description="Output i uses seed + i. Default: a fresh one.")
    n: int = Field(1, ge=1, le=1024, description="How many outputs to make.")
    generator_device: str = Field("host", description="Whose noise: host, portable, device, or a named stream.")
    # The noise of a request that gives neither a seed nor a `generator_device`.
    unseeded_noise: ClassVar[str] = "host"


def as_list_field(value: object) -> object:
    """A validator for a list field, which lets a caller give one item without the list."""
    if value is None or isinstance(value, list | tuple):
        return value
    return [value]
