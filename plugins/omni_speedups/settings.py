"""The settings of the speed-ups."""

from typing import Literal, Self

from pydantic import Field, model_validator

from omni_core import AffectsNumbers, SettingsSection


class SpeedupSettings(SettingsSection):
    """This plugin's section of the settings."""

    title = "Speed-ups"

    quantization: AffectsNumbers[Literal["fp8", "int8", "int4"] | None] = Field(
        None, description="Round the weights of linear layers as they load: fp8, int8 or int4."
    )
    quantization_exempt: AffectsNumbers[str | None] = Field(
        None, min_length=1, description="Modules to leave as they are, such as lm_head,layers.0.*."
    )
    step_cache: AffectsNumbers[str | None] = Field(
        None, min_length=1, description="Reuse work between denoising steps: first_block, taylorseer or pyramid."
    )
    compile: AffectsNumbers[bool | None] = Field(
        None, description="Compile the model's repeated blocks. Default: on CUDA, for language models and in a server."
    )
    compile_limit: int = Field(8, ge=1, description="Versions of a block to compile. Further shapes run uncompiled.")

    @model_validator(mode="after")
    def _check_dependencies(self) -> Self:
        if self.quantization_exempt and not self.quantization:
            raise ValueError("quantization_exempt needs quantization; set both, or neither")
        if "compile_limit" in self.model_fields_set and not self.compile:
            raise ValueError("compile_limit needs compile; set both, or neither")
        return self

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        return name != "step_cache" or name in getattr(request_type, "model_fields", ())

    def exempt_patterns(self) -> list[str]:
        patterns = [pattern.strip() for pattern in (self.quantization_exempt or "").split(",")]
        return [pattern for pattern in patterns if pattern]
