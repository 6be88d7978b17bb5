"""Settings. Each is a keyword, a `--flag`, an `OMNI_*` variable and a TOML key, in that order of precedence."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import ByteSize, Field, PrivateAttr, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from omni_core.errors import SetupError, describe, list_problems


class _Environment(EnvSettingsSource):
    """The `OMNI_*` variables, less the OMNI_PORT=tcp://... that Kubernetes sets beside a Service named omni."""

    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        links = [name for name in values if name.endswith("port") and re.match("(tcp|udp|sctp)://", str(values[name]))]
        return {name: value for name, value in values.items() if name not in links}


class SettingsSection(BaseSettings):
    """A plugin's settings. All sections share one namespace, so start each field with the plugin's name."""

    model_config = SettingsConfigDict(env_prefix="OMNI_", env_ignore_empty=True, frozen=True, extra="forbid")
    command: ClassVar[str | None] = None  # the only one that has them as flags
    executor: ClassVar[str | None] = None  # the only one that reads them
    affects_numbers: ClassVar[tuple[str, ...]] = ()  # the fields that can change an output, which parity records

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _Environment(settings_cls), dotenv_settings, file_secret_settings


Section = TypeVar("Section", bound=SettingsSection)


class Settings(SettingsSection):
    affects_numbers = ("allow_tf32", "deterministic", "tuned", "dtype")

    config: Path | None = Field(None, description="A TOML file of settings.")
    platform: str = Field("auto", description="NAME or NAME:INDEX. auto takes an accelerator before the CPU.")
    dtype: Literal["float32", "bfloat16", "float16"] = Field("float32", description="float32, bfloat16 or float16.")
    max_num_seqs: int | None = Field(None, ge=1, description="Outputs in one batch. Default: the runner's choice.")
    max_num_batched_tokens: int | None = Field(None, ge=1, description="Tokens in one batch of a text model.")
    max_waiting_queue_length: int | None = Field(None, ge=1, description="Refuse calls while this many are waiting.")
    max_waiting_queue_bytes: ByteSize | None = Field(
        None, gt=0, description="Refuse large calls while unfinished ones hold this much host memory, such as 1GiB."
    )
    deterministic: bool = Field(False, description="The same bits alone or under load, at some cost in speed.")
    allow_tf32: bool = Field(False, description="Let float32 run as TF32 (CUDA) or HF32 (NPU).")
    tuned: bool = Field(True, description="Use the platform's tuned kernels.")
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

    _sections: dict[type, Any] = PrivateAttr(default_factory=dict)

    def section(self, kind: type[Section]) -> Section:
        section = self._sections[kind]
        if isinstance(section, SetupError):
            raise section
        return section

    def _affecting_numbers(self) -> dict[str, Any]:
        """The values of all the settings that can change an output, those of plugins included."""
        values = {}
        for section in (self, *self._sections.values()):
            if isinstance(section, SettingsSection):
                values.update(section.model_dump(mode="json", include=set(section.affects_numbers)))
        return values


def load_settings(sections: Sequence[type[SettingsSection]], given: Mapping[str, Any]) -> Settings:
    path = given.get("config") or _from_environment(Settings).get("config")
    stored = _read_toml(Path(path)) if path else {}
    known = [*Settings.model_fields, *(name for kind in sections for name in kind.model_fields)]
    for name in (*given, *stored):
        if name not in known:
            hint = "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))
            raise SetupError(f"unknown setting {name!r}{hint}")

    settings = _build(Settings, stored, given)
    for kind in sections:
        try:
            section = _build(kind, stored, given)
        except SetupError as error:
            if kind.command is None or given.keys() & kind.model_fields.keys():
                raise
            # A bad variable for one command must not stop the others, so the error waits until the section is read.
            settings._sections[kind] = error
            continue
        changed = section.model_dump(exclude_defaults=True)
        if changed and kind.executor not in (None, settings.distributed_executor_backend):
            raise SetupError(f"{min(changed)} needs distributed_executor_backend {kind.executor!r}")
        settings._sections[kind] = section
    return settings


def _build(kind: type[Section], stored: Mapping[str, Any], given: Mapping[str, Any]) -> Section:
    values = {**stored, **_from_environment(kind), **given}
    try:
        return kind(**{name: value for name, value in values.items() if name in kind.model_fields})
    except ValidationError as error:
        raise SetupError(f"bad setting: {list_problems(error)}") from None


def _from_environment(kind: type[SettingsSection]) -> dict[str, Any]:
    try:
        return _Environment(kind)()
    except SettingsError as error:
        raise SetupError(f"bad setting: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the settings in {path}: {describe(error)}") from None
