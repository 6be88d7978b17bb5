"""The runner. A step answers one denoiser call for each request, and lets its pipeline go on to the next."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from omni_core import Batch, DeviceOutOfMemoryError, Outcome, Prepared, Runner, RunnerSpec, SetupError
from omni_core.sdk import Probes
from omni_diffusers.batching.denoising import Denoising
from omni_diffusers.memory.oom_policy import Measures
from omni_diffusers.model.shared_state import SharedState
from omni_diffusers.run.loaded_pipeline import Model
from omni_diffusers.run.outputs import make_output
from omni_diffusers.run.pipeline_run import Run

_DECODING_WAIT_SECONDS = 0.02  # how long a step waits for an input picture, when it has nothing else to do


class PipelineRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("a diffusers pipeline cannot be split into stages; use data_parallel_size")
        self._spec, self._probes = spec, Probes(spec.probes)
        self._model = Model(spec, self._make_room)
        self._probes.attach(self._model.components)
        self._shared = SharedState(self._model.pipeline)
        self._denoising = Denoising(self._model, spec)
        self._decoder = ThreadPoolExecutor(1, thread_name_prefix="omni-decode")
        self._exclusive = self._shared.has_step_cache
        self._requests: dict[int, Prepared] = {}  # in order of arrival
        self._measures: dict[int, Measures] = {}
        self._runs: dict[int, Run] = {}  # those that have started
        self._ended: dict[int, Outcome] = {}  # kept until released, as the batch may be retried

    def step(self, batch: Batch) -> list[Outcome]:
        tickets = [work.ticket for work in batch.work]
        self._requests.update((work.ticket, work.start) for work in batch.work if work.start)
        # Also those that are absent from this batch, or they would hold back the ones behind them.
        for ticket in [ticket for ticket in self._requests if ticket not in self._runs and ticket not in self._ended]:
            if not self._start(ticket):
                break  # nothing overtakes a request that waits to be alone
        self._wait_if_all_are_decoding()
        runs = [self._runs[ticket] for ticket in tickets if ticket in self._runs]
        self._denoising.answer([run for run in runs if run.call and run.reply is None], self._exclusive)
        for run in runs:
            is_decoding = run.decoding is not None and not run.decoding.done()
            if self._runs.get(run.ticket) is run and not is_decoding:
                self._give_turn(run, Run.resume)
        return [self._outcome(work.ticket, work.position + 1) for work in batch.work]

    def release(self, ticket: int) -> None:
        for table in (self._requests, self._measures, self._ended):
            table.pop(ticket, None)
        if run := self._runs.get(ticket):
            self._drop(run)
        if not self._requests:
            self._model.rest()

    def _wait_if_all_are_decoding(self) -> None:
        """Otherwise the engine would send empty steps as fast as it can."""
        decodings = [run.decoding for run in self._runs.values() if run.decoding]
        if decodings and len(decodings) == len(self._runs):
            wait(decodings, _DECODING_WAIT_SECONDS, FIRST_COMPLETED)

    def _start(self, ticket: int) -> bool:
        prepared = self._requests[ticket]
        measures = self._measures.get(ticket) or self._model.fitting.recall(prepared)
        room = min([1 if self._exclusive else measures.room, *(self._measures[other].room for other in self._runs)])
        if len(self._runs) >= room:
            return False
        self._measures[ticket] = measures
        run = self._runs[ticket] = Run(ticket, prepared, self._spec, self._probes, self._decoder)

        def start(run: Run) -> None:
            self._model.take(measures)
            run.start(self._model.tasks[prepared.payload.task])

        self._give_turn(run, start)
        return ticket in self._runs or ticket in self._ended

    def _give_turn(self, run: Run, advance: Callable[[Run], None]) -> None:
        """Let a pipeline run to its next pause. What goes wrong there is that request's own failure."""
        output = None
        try:
            if not run.error:
                self._model.adapters.use(run.lora)
                advance(run)
            if not run.error and not run.paused:
                output = make_output(run, self._spec, self._measures[run.ticket])
                self._model.fitting.remember(run.prepared, self._measures[run.ticket])
        except Exception as error:
            run.fail(error)
        if not self._exclusive and self._shared.edited():
            self._become_exclusive(run)
        if isinstance(run.error, DeviceOutOfMemoryError) and self._start_over(run, run.error):
            return
        if output or run.error:
            probe_data = self._drop(run)
            if output:
                output.probe_data = probe_data
            self._ended[run.ticket] = Outcome(run.ticket, 0, (run.steps.done, run.steps.total), output, run.error)

    def _start_over(self, run: Run, error: DeviceOutOfMemoryError) -> bool:
        """With the next measure, from its seed. If none is left, its error says what would help."""
        fitting, tried = self._model.fitting, self._measures[run.ticket]
        if not (measures := fitting.next_try(tried, len(self._runs), error)):
            run.error = fitting.explain(error, run.prepared, tried, self._model.placement.weight_bytes)
            return False
        self._drop(run)
        self._model.free_memory()
        self._measures[run.ticket] = measures
        return True

    def _make_room(self, error: DeviceOutOfMemoryError) -> bool:
        """Take the next measure in the middle of a run, if it is alone already."""
        ticket, *others = self._runs
        if others or not (measures := self._model.fitting.next_try(self._measures[ticket], 1, error)):
            return False
        self._measures[ticket] = measures
        self._model.take(measures)
        return True

    def _become_exclusive(self, owner: Run) -> None:
        """The others start over from their seeds, one at a time."""
        for run in list(self._runs.values()):
            if run is not owner:
                self._drop(run)
        self._exclusive = True

    def _drop(self, run: Run) -> dict[str, object]:
        del self._runs[run.ticket]
        run.cancel()
        self._shared.restore_vae()
        if self._exclusive:
            self._shared.restore_denoisers()
        return self._probes.finish(run.ticket)

    def _outcome(self, ticket: int, position: int) -> Outcome:
        if ticket in self._ended:
            return self._ended[ticket]
        run = self._runs.get(ticket)
        return Outcome(ticket, position, (run.steps.done, run.steps.total) if run else None)
