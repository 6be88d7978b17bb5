"""The settings of diffusers pipelines."""

from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from omni_core import AffectsNumbers, ImageRequest, SettingsSection, VideoRequest
from omni_core.sdk import parse_table


class PipelineSettings(SettingsSection):
    """How a pipeline is fitted in memory."""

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
    component_devices: Annotated[dict[str, int] | None, NoDecode, BeforeValidator(parse_table)] = Field(
        None, description="Device indexes for components, such as text_encoder=1,vae=1."
    )
    base_pipeline: AffectsNumbers[str | None] = Field(
        None,
        min_length=1,
        description="For a checkpoint in one file: the folder or hub name that has its configs and what else it lacks.",
    )

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        return issubclass(request_type, ImageRequest | VideoRequest)
