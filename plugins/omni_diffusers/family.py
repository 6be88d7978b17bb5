"""The runner family of every model that has a `model_index.json`, and of pipelines that come as one file."""

import re
from pathlib import Path

from omni_core import (
    Checkpoint,
    ImageRequest,
    Preparer,
    PreparerSpec,
    Request,
    Runner,
    RunnerFamily,
    RunnerSpec,
    Settings,
    SettingsSection,
    SpeakRequest,
    VideoRequest,
)
from omni_core.sdk import model_file, read_model_json
from omni_diffusers.payload import PipelinePayload, VisualRequest
from omni_diffusers.settings import PipelineSettings

_SINGLE_FILE_SUFFIXES = (".safetensors", ".ckpt")
_NOT_FOR_SOUND = ("lora_modules", "max_num_batched_tokens", "device_graphs")


class DiffusersFamily(RunnerFamily):
    """Serves stock diffusers pipelines that make pictures or video."""

    name = "diffusers"
    request_types: tuple[type[Request], ...] = (ImageRequest, VideoRequest)
    applies_transforms = True
    splits_across_ranks = True
    config_files = ("model_index.json", "scheduler/scheduler_config.json")

    def serves(self, model: str) -> bool:
        if Path(model).is_file():
            return model.endswith(_SINGLE_FILE_SUFFIXES) or _is_denoiser_in_gguf(model)
        return model_file(model, "model_index.json") is not None and not _makes_sound(model)

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint:
        from omni_diffusers.model.checkpoint import find_checkpoint

        return find_checkpoint(model, settings).measure()

    def make_preparer(self, spec: PreparerSpec) -> Preparer[VisualRequest, PipelinePayload]:
        from omni_diffusers.prepare.preparer import PipelinePreparer

        return PipelinePreparer(spec)

    def runner(self, spec: RunnerSpec) -> Runner[VisualRequest, PipelinePayload]:
        from omni_diffusers.run.runner import PipelineRunner

        return PipelineRunner(spec)

    def extra_files(self, settings: Settings) -> list[Path]:
        base = settings.section(PipelineSettings).base_pipeline
        return super().extra_files(settings) + ([Path(base)] if base and Path(base).exists() else [])


class SoundFamily(DiffusersFamily):
    """Serves stock diffusers pipelines that make sound from a text."""

    name = "diffusers sound"
    request_types = (SpeakRequest,)
    splits_across_ranks = False

    def serves(self, model: str) -> bool:
        return not Path(model).is_file() and model_file(model, "model_index.json") is not None and _makes_sound(model)

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        return name not in _NOT_FOR_SOUND and super().uses_setting(section, name)

    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        from omni_diffusers.sound import SoundPipelinePreparer

        return SoundPipelinePreparer(spec)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_diffusers.sound import SoundPipelineRunner

        return SoundPipelineRunner(spec)


def _makes_sound(model: str) -> bool:
    index = read_model_json(model, "model_index.json")
    name = str(index.get("_class_name")) if isinstance(index, dict) else ""
    return bool(re.search("Audio|Music|AceStep", name)) and "Video" not in name


def _is_denoiser_in_gguf(model: str) -> bool:
    """A GGUF file begins with its metadata. A language model's names its sizes there, and a denoiser's does not."""
    if not model.endswith(".gguf"):
        return False
    with open(model, "rb") as file:
        start = file.read(2**20)
    return start.startswith(b"GGUF") and b".block_count" not in start
