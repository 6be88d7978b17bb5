"""The settings of text models. Their names follow vLLM's where it has one."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator
from pydantic_settings import NoDecode

from omni_core import (
    AffectsNumbers,
    ChatRequest,
    ClassifyRequest,
    EmbedRequest,
    RunRequest,
    SettingsSection,
    SpeakRequest,
    TranscribeRequest,
)
from omni_core.sdk import parse_table


class TextSettings(SettingsSection):
    """This plugin's section of the settings."""

    title = "Text and speech models"

    max_model_len: int | None = Field(None, ge=2, description="Tokens of a prompt and its reply. Default: the model's.")
    kv_cache_memory_bytes: ByteSize | None = Field(
        None, gt=0, description="For a language model's cache, such as 2GiB. Default: up to half of the free memory."
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="Size a language model's cache so that this share of the device is used, as 0.9."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the cached start of a prompt that was seen before.")
    speculative_method: Literal["ngram", "draft"] | None = Field(
        None, description="Guess several tokens and check them in one pass: ngram, or draft for speculative_model."
    )
    speculative_model: str | None = Field(None, min_length=1, description="A small model with the same vocabulary.")
    num_speculative_tokens: int = Field(7, ge=1, le=63, description="The most tokens that are guessed for one step.")
    pipeline_layers: str | None = Field(
        None, pattern=r"^[1-9]\d*(,[1-9]\d*)+$", description="Layers in each stage, such as 17,13. Default: equal work."
    )
    dequantize: bool = Field(False, description="Expand a checkpoint that is stored quantised to floats as it loads.")
    language_model_only: bool = Field(False, description="Serve only the text of a model that can read pictures.")
    max_chat_pictures: int = Field(8, ge=1, description="Pictures in one conversation.")
    max_audio_seconds: float = Field(3600, gt=0, description="The length of one recording.")
    task: AffectsNumbers[str | None] = Field(
        None, description="Serve the model for a task of transformers' pipelines, such as fill-mask, or auto."
    )
    voices: Annotated[AffectsNumbers[dict[str, str] | None], NoDecode, BeforeValidator(parse_table)] = Field(
        None, description="Speakers' vectors, for a speech model that takes one: NAME=FILE.npy,NAME=FILE.npy."
    )
    vocoder: AffectsNumbers[str | None] = Field(
        None, min_length=1, description="The model that turns a speech model's spectrograms into sound."
    )

    @field_validator("task")
    @classmethod
    def _check_task(cls, task: str | None) -> str | None:
        if task is None:
            return None
        from omni_transformers.tasks.catalogue import ALIASES, TASKS  # it imports the hub's library

        if task not in (*TASKS, *ALIASES, "auto"):
            raise ValueError(f"it must be auto, or one of {', '.join(TASKS)}")
        return task

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        if name == "max_audio_seconds":
            return issubclass(request_type, TranscribeRequest | RunRequest)
        if name == "task":
            return issubclass(request_type, RunRequest)
        if name in ("voices", "vocoder"):
            return issubclass(request_type, SpeakRequest)
        if name == "dequantize":
            return True
        if name == "max_model_len":
            return issubclass(request_type, ChatRequest | EmbedRequest | ClassifyRequest | RunRequest)
        return issubclass(request_type, ChatRequest)

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.kv_cache_memory_bytes and self.gpu_memory_utilization:
            raise ValueError("kv_cache_memory_bytes and gpu_memory_utilization both size the KV cache; set only one")
        if self.speculative_method == "draft" and not self.speculative_model:
            raise ValueError("speculative_method='draft' needs speculative_model")
        if self.speculative_method == "ngram" and self.speculative_model:
            raise ValueError("speculative_method='ngram' uses no speculative_model; set only one")
        if "num_speculative_tokens" in self.model_dump(exclude_defaults=True) and not self.speculates:
            raise ValueError("num_speculative_tokens needs speculative_method; set both, or neither")
        return self

    @property
    def speculates(self) -> bool:
        return bool(self.speculative_method or self.speculative_model)
