import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from omni_core import AffectsNumbers, SettingsSection

DEFAULT_MAX_INPUT_PIXELS = 50_000_000


def _pairs(value: Any) -> Any:
    """A table, as a flag or a variable gives it: NAME=VALUE,NAME=VALUE, or JSON."""
    if not isinstance(value, str) or value.startswith("{"):
        return json.loads(value) if isinstance(value, str) else value
    if not all("=" in pair for pair in value.split(",")):
        raise ValueError("write it as NAME=VALUE,NAME=VALUE")
    return dict(pair.strip().split("=", 1) for pair in value.split(","))


class PipelineSettings(SettingsSection):
    enable_cpu_offload: bool = Field(False, description="Keep one component of a pipeline on the device at a time.")
    enable_layerwise_offload: bool = Field(False, description="Keep one block of that component there at a time.")
    vae_use_tiling: AffectsNumbers[bool] = Field(
        False, description="Always encode and decode in tiles, which changes the output."
    )
    allow_vae_tiling: AffectsNumbers[bool] = Field(
        False, description="Use tiles for a request that fits in no other way."
    )
    component_devices: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_pairs)] = Field(
        None, description="Device indexes for components, such as text_encoder=1,vae=1."
    )
    lora_modules: Annotated[AffectsNumbers[dict[str, str] | None], NoDecode, BeforeValidator(_pairs)] = Field(
        None, description="The adapters that requests may name: NAME=PATH,NAME=PATH."
    )
    max_input_pixels: int = Field(DEFAULT_MAX_INPUT_PIXELS, ge=1, description="Of all the input pictures of a request.")
