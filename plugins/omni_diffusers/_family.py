from pathlib import Path

from omni_core import Preparer, Runner, RunnerFamily, RunnerSpec, Settings
from omni_core.models import model_file
from omni_diffusers._settings import PipelineSettings


class DiffusersFamily(RunnerFamily):
    name = "diffusers"

    def serves(self, model: str) -> bool:
        return model_file(model, "model_index.json") is not None

    def preparer(self, model: str, settings: Settings) -> Preparer:
        from omni_diffusers._preparer import PipelinePreparer

        return PipelinePreparer(model, settings)

    def runner(self, spec: RunnerSpec) -> Runner:
        from omni_diffusers._runner import PipelineRunner

        return PipelineRunner(spec)

    def extra_files(self, settings: Settings) -> list[Path]:
        sources = settings.section(PipelineSettings).lora_modules or {}
        return [Path(source) for source in sources.values() if Path(source).exists()]  # the others are hub names
