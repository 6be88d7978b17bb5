"""Settings. Each is a keyword, a `--flag`, an `OMNI_*` variable and a TOML key, in that order of precedence."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, ByteSize, Field, PrivateAttr, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from omni_core.errors import SetupError

_T = TypeVar("_T")
_AFFECTS_NUMBERS = "affects numbers"
# Declare a setting as `AffectsNumbers[int]` if it can change an output. Results and parity recordings then list it.
AffectsNumbers = Annotated[_T, _AFFECTS_NUMBERS]

# vLLM's spellings, and the short ones that name variants.
_DTYPE_SPELLINGS = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def _usual_dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.")  # so that a `torch.dtype` will do
    return _DTYPE_SPELLINGS.get(name, name)


Dtype = Annotated[Literal["float32", "bfloat16", "float16", "auto"], BeforeValidator(_usual_dtype_name)]


def parse_table(value: object) -> object:
    """Parse a table that a flag or a variable gives as text, which is either JSON or NAME=VALUE,NAME=VALUE."""
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        return json.loads(value)
    pairs = value.split(",")
    if not all("=" in pair for pair in pairs):
        raise ValueError("write it as NAME=VALUE,NAME=VALUE")
    return dict(pair.strip().split("=", 1) for pair in pairs)


class EnvironmentSource(EnvSettingsSource):
    """The `OMNI_*` variables, without the OMNI_PORT=tcp://... that Kubernetes sets beside a Service named omni."""

    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        links = [name for name in values if name.endswith("port") and re.match("(tcp|udp|sctp)://", str(values[name]))]
        return {name: value for name, value in values.items() if name not in links}


class SettingsSection(BaseSettings):
    """A plugin's settings. All sections share one namespace, so start each field with the plugin's name."""

    model_config = SettingsConfigDict(env_prefix="OMNI_", env_ignore_empty=True, frozen=True, extra="forbid")
    command: ClassVar[str | None] = None  # if set, only this command has the fields as flags
    executor: ClassVar[str | None] = None  # if set, the fields may be changed only with this executor
    title: ClassVar[str] = "Plugins"  # the heading of its flags in `--help`

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        """Whether a setting matters to a model that takes such requests. If not, such a model refuses it."""
        return True

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, EnvironmentSource(settings_cls), dotenv_settings, file_secret_settings


Section = TypeVar("Section", bound=SettingsSection)


class Settings(SettingsSection):
    """The core's settings. It also holds each plugin's section."""

    title = "Model and device"

    config: Path | None = Field(None, description="A TOML file of settings.")
    platform: str = Field("auto", description="NAME or NAME:INDEX. auto takes an accelerator before the CPU.")
    dtype: AffectsNumbers[Dtype] = Field(
        "auto", description="float32, bfloat16, float16, or auto: the checkpoint's own on an accelerator, else float32."
    )
    variant: AffectsNumbers[str | None] = Field(
        None,
        min_length=1,
        description="Which files of the weights to load, such as fp16. Default: the plain or only ones.",
    )
    revision: str | None = Field(None, min_length=1, description="A branch, tag or commit of a model on the hub.")
    max_num_seqs: int | None = Field(None, ge=1, description="Outputs in one batch. Default: the runner's choice.")
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="Tokens in one batch. Default: the runner's choice."
    )
    max_waiting_queue_length: int | None = Field(None, ge=1, description="Refuse calls while this many are waiting.")
    max_waiting_queue_bytes: ByteSize | None = Field(
        None, gt=0, description="Refuse large calls while unfinished ones hold this much host memory, such as 1GiB."
    )
    max_input_pixels: int = Field(50_000_000, ge=1, description="The most pixels in all the pictures of a request.")
    deterministic: AffectsNumbers[bool] = Field(
        False, description="The same bits alone or under load, at some cost in speed."
    )
    allow_tf32: AffectsNumbers[bool] = Field(False, description="Let float32 run as TF32 (CUDA) or HF32 (NPU).")
    tuned: AffectsNumbers[bool] = Field(True, description="Use the platform's tuned kernels.")
    enforce_eager: bool = Field(False, description="Always run the model's own code, with no graph or compiler.")
    device_graphs: bool | None = Field(
        None, description="Run each step as one graph. Default: on for CUDA, and for decoding on the CPU."
    )
    auto_compile: AffectsNumbers[bool] = Field(
        False, description="On CUDA, compile denoisers and encoders unless compile is set. Default: on in a server."
    )
    lora_modules: Annotated[AffectsNumbers[dict[str, str] | None], NoDecode, BeforeValidator(parse_table)] = Field(
        None, description="The LoRA adapters that requests may name: NAME=PATH,NAME=PATH."
    )
    default_lora: AffectsNumbers[str | None] = Field(None, description="The adapter of a chat that names none.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    allow_pickle: bool = Field(False, description="Load pickled weights, which can run code.")
    scheduler: str = Field("fcfs", description="The scheduler, by name.")
    distributed_executor_backend: str = Field("inline", description="The executor: inline, process or ray.")
    step_timeout: float | None = Field(None, gt=0, description="Seconds after which a worker's step counts as stuck.")
    worker_start_timeout: float | None = Field(
        None, gt=0, description="Seconds after which a starting worker counts as stuck. Default: from its first start."
    )
    data_parallel_size: int = Field(1, ge=1, description="Replicas of the model, each on its own device.")
    pipeline_parallel_size: int = Field(1, ge=1, description="Stages that a language model's layers are split into.")
    tensor_parallel_size: int = Field(1, ge=1, description="Devices that share each layer of a language model.")
    sequence_parallel_size: int = Field(1, ge=1, description="Devices that share the tokens of a picture or a video.")

    # A section that is invalid, and belongs to one command, holds its error until somebody reads it.
    _sections: dict[type, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def applies_to(cls, name: str, request_type: type) -> bool:
        fields = getattr(request_type, "model_fields", ())
        if name == "max_input_pixels":
            return any(field in fields for field in ("messages", "image", "parameters"))
        if name in ("enforce_eager", "device_graphs"):  # a plugin's own kind of model is not known to obey them
            return any(base.__module__.startswith("omni_core.kinds.") for base in request_type.__mro__)
        if name == "lora_modules":
            return "lora" in fields
        if name == "sequence_parallel_size":
            return "num_inference_steps" in fields and "width" in fields
        return name not in ("pipeline_parallel_size", "tensor_parallel_size", "default_lora") or "messages" in fields

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.enforce_eager and self.device_graphs:
            raise ValueError("device_graphs asks for graphs, which enforce_eager turns off; set only one")
        if self.default_lora is not None and self.default_lora not in (self.lora_modules or ()):
            raise ValueError(f"default_lora is {self.default_lora!r}, which is not a name in lora_modules")
        return self

    def section(self, kind: type[Section]) -> Section:
        """The values of a plugin's section, which `omni_settings` must have supplied."""
        section = self._sections[kind]
        if isinstance(section, SetupError):
            raise section
        return section

    def with_section(self, section: SettingsSection) -> Self:
        """A copy that has these values for one plugin's section."""
        copy = self.model_copy()
        copy._sections = {**self._sections, type(section): section}
        return copy

    def affecting_numbers(self) -> dict[str, object]:
        """The settings that are marked `AffectsNumbers`, in the core and in all plugins, with their values as JSON."""
        values: dict[str, object] = {}
        for section in self.valid_sections():
            fields = type(section).model_fields
            names = {name for name, field in fields.items() if _AFFECTS_NUMBERS in field.metadata}
            values.update(section.model_dump(mode="json", include=names))
        return values

    def all_values(self) -> dict[str, object]:
        """Every setting of the core and of the plugins, by its name."""
        return {name: value for section in self.valid_sections() for name, value in section}

    def valid_sections(self) -> list[SettingsSection]:
        """The core's section and each plugin's, without any whose values are invalid."""
        return [section for section in (self, *self._sections.values()) if not isinstance(section, SetupError)]
