"""The runner family of every model that has a `model_index.json`, and of pipelines that come as one file."""

from pathlib import Path

from omni_core import (
    Checkpoint,
    ImageRequest,
    Preparer,
    PreparerSpec,
    Runner,
    RunnerFamily,
    RunnerSpec,
    Settings,
    VideoRequest,
)
from omni_core.sdk import model_file
from omni_diffusers.payload import PipelinePayload, VisualRequest
from omni_diffusers.settings import PipelineSettings

_SINGLE_FILE_SUFFIXES = (".safetensors", ".ckpt")


class DiffusersFamily(RunnerFamily):
    """Serves stock diffusers pipelines that make pictures or video."""

    name = "diffusers"
    request_types = (ImageRequest, VideoRequest)
    applies_transforms = True
    splits_across_ranks = True
    config_files = ("model_index.json", "scheduler/scheduler_config.json")

    def serves(self, model: str) -> bool:
        if Path(model).is_file():
            return model.endswith(_SINGLE_FILE_SUFFIXES) or _is_denoiser_in_gguf(model)
        return model_file(model, "model_index.json") is not None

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


def _is_denoiser_in_gguf(model: str) -> bool:
    """A GGUF file begins with its metadata. A language model's names its sizes there, and a denoiser's does not."""
    if not model.endswith(".gguf"):
        return False
    with open(model, "rb") as file:
        start = file.read(2**20)
    return start.startswith(b"GGUF") and b".block_count" not in start
