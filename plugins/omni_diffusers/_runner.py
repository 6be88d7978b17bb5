"""The runner. A step answers one denoiser call for each request, and lets its pipeline go on to the next."""

from collections.abc import Callable

from omni_core import Batch, Outcome, Prepared, Runner, RunnerSpec, SetupError
from omni_core.probe import Probes
from omni_diffusers._denoising import Denoising
from omni_diffusers._loading import denoisers_of, load_pipeline, modules_of
from omni_diffusers._pausing import make_pausable
from omni_diffusers._pictures import make_output
from omni_diffusers._run import Run
from omni_diffusers._shared_state import SharedState


class PipelineRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("a diffusers pipeline cannot be split into stages")
        self._spec, self._probes = spec, Probes(spec.probes)
        device = spec.platform.device(spec.device_index)
        self._pipeline = load_pipeline(spec.model, spec.settings).to(device)
        for module in modules_of(self._pipeline).values():
            module.requires_grad_(False)
            if spec.settings.tuned:
                spec.platform.tune(module)
        for denoiser in denoisers_of(self._pipeline).values():
            make_pausable(denoiser, device.type)
        self._probes.attach(modules_of(self._pipeline))
        self._shared = SharedState(self._pipeline)
        self._denoising = Denoising(self._pipeline, spec)
        self._exclusive = self._shared.has_step_cache
        self._requests: dict[int, Prepared] = {}
        self._runs: dict[int, Run] = {}  # those that have started
        self._ended: dict[int, Outcome] = {}  # kept until released, as the batch may be retried

    def step(self, batch: Batch) -> list[Outcome]:
        tickets = [work.ticket for work in batch.work]
        self._requests.update((work.ticket, work.start) for work in batch.work if work.start)
        for ticket in tickets:
            if ticket not in self._runs and ticket not in self._ended and not (self._exclusive and self._runs):
                run = self._runs[ticket] = Run(ticket, self._requests[ticket], self._spec, self._probes)
                self._give_turn(run, lambda run: run.start(self._pipeline))
        runs = [self._runs[ticket] for ticket in tickets if ticket in self._runs]
        self._denoising.answer([run for run in runs if run.reply is None], self._exclusive)
        for run in runs:
            if self._runs.get(run.ticket) is run:
                self._give_turn(run, Run.resume)
        return [self._outcome(work.ticket, work.position + 1) for work in batch.work]

    def release(self, ticket: int) -> None:
        self._requests.pop(ticket, None)
        self._ended.pop(ticket, None)
        if run := self._runs.get(ticket):
            self._drop(run)

    def _give_turn(self, run: Run, advance: Callable[[Run], None]) -> None:
        """Let a pipeline run to its next pause. What goes wrong there is that request's own failure."""
        output = None
        try:
            if not run.error:
                advance(run)
            if not run.error and not run.call:
                output = make_output(run, self._spec)
        except Exception as error:
            run.error = self._spec.platform.core_error(error)
        if not self._exclusive and self._shared.edited():
            self._become_exclusive(run)
        if output or run.error:
            probe_data = self._drop(run)
            if output:
                output.probe_data = probe_data
            self._ended[run.ticket] = Outcome(run.ticket, 0, (run.steps.done, run.steps.total), output, run.error)

    def _become_exclusive(self, owner: Run) -> None:
        """The others start over from their seeds, one at a time."""
        for run in list(self._runs.values()):
            if run is not owner:
                self._drop(run)
        self._exclusive = True

    def _drop(self, run: Run) -> dict[str, object]:
        del self._runs[run.ticket]
        run.cancel()
        self._shared.restore_dtypes()
        if self._exclusive:
            self._shared.restore_denoisers()
        return self._probes.finish(run.ticket)

    def _outcome(self, ticket: int, position: int) -> Outcome:
        if ticket in self._ended:
            return self._ended[ticket]
        run = self._runs.get(ticket)
        return Outcome(ticket, position, (run.steps.done, run.steps.total) if run else None)
