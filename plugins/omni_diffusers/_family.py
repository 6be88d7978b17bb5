from omni_core import Preparer, Runner, RunnerFamily, RunnerSpec, Settings
from omni_core.models import model_file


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
