"""The settings of diffusers pipelines."""

import json
from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from omni_core import AffectsNumbers, ImageRequest, SettingsSection, VideoRequest


def _parse_table(value: object) -> object:
    """Parse a table that a flag or a variable gives as text, which is either JSON or NAME=VALUE,NAME=VALUE."""
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        return json.loads(value)
    pairs = value.split(",")
    if not all("=" in pair for pair in pairs):
        raise ValueError("write it as NAME=VALUE,NAME=VALUE")
    return dict(pair.strip().split("=", 1) for pair in pairs)


class PipelineSettings(SettingsSection):
    """How a pipeline is fitted in memory, and which LoRA adapters it has."""

    title = "Pipelines"

    enable_cpu_offload: bool = Field(False, description="Keep one component of a pipeline on the device at a time.")
    enable_layerwise_offload: bool = Field(
        False, description="Keep one of a component's repeated blocks on the device at a time."
    )
    vae_use_tiling: AffectsNumbers[bool] = Field(
        False, description="Always encode and decode in tiles, which changes the output."
    )
    allow_vae_tiling: AffectsNumbers[bool] = Field(
        False, description="Use tiles for a request that fits in no other way."
    )
    component_devices: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(_parse_table)] = Field(
        None, description="Device indexes for components, such as text_encoder=1,vae=1."
    )
    lora_modules: Annotated[AffectsNumbers[dict[str, str] | None], NoDecode, BeforeValidator(_parse_table)] = Field(
        None, description="The adapters that requests may name: NAME=PATH,NAME=PATH."
    )
    base_pipeline: AffectsNumbers[str | None] = Field(
        None,
        min_length=1,
        description="For a checkpoint in one file: the folder or hub name that has its configs and what else it lacks.",
    )

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        return issubclass(request_type, ImageRequest | VideoRequest)
