"""The runner family of every model that has a `model_index.json`."""

from pathlib import Path

from omni_core import Preparer, PreparerSpec, Runner, RunnerFamily, RunnerSpec, Settings
from omni_core.sdk import model_file
from omni_diffusers.payload import PipelinePayload, VisualRequest
from omni_diffusers.settings import PipelineSettings


class DiffusersFamily(RunnerFamily):
    """Serves stock diffusers pipelines that make pictures or video."""

    name = "diffusers"
    applies_transforms = True
    config_files = ("model_index.json", "scheduler/scheduler_config.json")

    def serves(self, model: str) -> bool:
        return model_file(model, "model_index.json") is not None

    def make_preparer(self, spec: PreparerSpec) -> Preparer[VisualRequest, PipelinePayload]:
        from omni_diffusers.prepare.preparer import PipelinePreparer

        return PipelinePreparer(spec)

    def runner(self, spec: RunnerSpec) -> Runner[VisualRequest, PipelinePayload]:
        from omni_diffusers.run.runner import PipelineRunner

        return PipelineRunner(spec)

    def extra_files(self, settings: Settings) -> list[Path]:
        sources = settings.section(PipelineSettings).lora_modules or {}
        return [Path(source) for source in sources.values() if Path(source).exists()]  # the others are hub names
