"""The settings of text models. Their names follow vLLM's where it has one."""

from pydantic import ByteSize, Field

from omni_core import SettingsSection


class TextSettings(SettingsSection):
    """This plugin's section of the settings."""

    max_model_len: int | None = Field(None, ge=2, description="Tokens of a prompt and its reply. Default: the model's.")
    kv_cache_memory_bytes: ByteSize | None = Field(
        None, gt=0, description="For a language model's cache, such as 2GiB. Default: up to half of the free memory."
    )
    pipeline_layers: str | None = Field(
        None, pattern=r"^[1-9]\d*(,[1-9]\d*)+$", description="Layers in each stage, such as 17,13. Default: equal work."
    )
