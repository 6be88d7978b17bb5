"""The runner of diffusers pipelines. A step makes one denoiser call for each job, and runs its pipeline to the next.

No job waits in the runner. One that cannot run beside the others is requeued: it goes back to the engine's queue, with
the number of jobs that it can run among, and later starts from its seed again.

When memory runs out, the work is tried again at one of four levels. Each is the cheapest that can help:

1. A joined forward pass fails. The step raises, and the engine retries it in smaller batches. No work is lost.
2. A job's own work fails beside other jobs. It is requeued to run alone, since only the scheduler can hold others back.
3. The VAE fails for a job that is alone. Only the VAE is called again, under the next memory plan, which saves
   repeating the denoising steps.
4. Any other work fails for a job that is alone. The job restarts here under the next plan, as it has nothing to wait
   for. It cannot go on from where it was, because the failure may have ended the pipeline's call.

Under `sequence_parallel_size`, each rank has a runner with the same jobs. They take the strictest of their plans, and
a job that fails on one fails on all.
"""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import reduce

from omni_core import Batch, DeviceOutOfMemoryError, Outcome, Output, Runner, RunnerSpec, Work
from omni_core.sdk import Probes, RequestThreads, current_ranks
from omni_diffusers.batching.join_check import record_joining
from omni_diffusers.memory.oom_policy import MemoryPlan
from omni_diffusers.model.shared_state import SharedState
from omni_diffusers.payload import PipelinePayload, PreparedRequest, VisualRequest
from omni_diffusers.run.denoising import Denoising
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.outputs import describe_setup, make_output
from omni_diffusers.run.pipeline_run import PipelineRun

_PICTURE_WAIT_SECONDS = 0.02  # how long a step waits for an input picture, when it has nothing else to do


class PipelineRunner(Runner[VisualRequest, PipelinePayload]):
    """Runs each job as one call of a stock pipeline, which is paused between steps."""

    synchronizes = True  # each run waits for its own outputs, a step late, so that the device always has work queued

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._setup = describe_setup(spec)
        self._model = LoadedPipeline(spec, self._make_room_for_vae)
        self._oom_policy = self._model.oom_policy
        self._probes = Probes(spec.probes)
        self._probes.attach(self._model.modules)
        self._shared_state = SharedState(self._model.pipeline)
        self._threads = RequestThreads(spec.platform)
        self._denoising = Denoising(self._model, spec, self._threads)
        self._ranks = current_ranks()
        # Ranks decode in turn, as each would otherwise have a picture ready at another step.
        self._picture_decoder = None if self._ranks.count > 1 else ThreadPoolExecutor(1, "omni-decode")
        # A pipeline is exclusive if its denoiser holds a job's state, so that only one job can run at a time.
        self._is_exclusive = self._shared_state.has_step_cache()
        if self._is_exclusive:
            record_joining("the denoiser has a step cache of its own, so one job runs at a time")

        # These tables are keyed by ticket.
        self._runs: dict[int, PipelineRun] = {}  # of the jobs that are under way
        self._plans: dict[int, MemoryPlan] = {}  # of the same jobs
        # Of the jobs that have ended or are to be requeued. Each is kept until `release`, for a batch that is retried.
        self._final_outcomes: dict[int, Outcome] = {}

    def step(self, batch: Batch[VisualRequest, PipelinePayload]) -> list[Outcome]:
        for work in batch.work:
            is_known = work.ticket in self._runs or work.ticket in self._final_outcomes
            if not is_known:
                self._start_or_requeue(work)
        self._wait_if_all_need_pictures()

        runs = [self._runs[work.ticket] for work in batch.work if work.ticket in self._runs]
        num_running = len(self._runs)
        pending = [run for run in runs if run.call and run.denoiser_output is None]
        self._denoising.run_calls(pending, self._is_exclusive)

        for run in runs:
            if self._runs.get(run.ticket) is not run:
                continue  # another job's turn has made the pipeline exclusive
            if run.error:
                self._end_turn(run, num_running)
            elif not run.is_waiting_for_picture:
                self._resume(run)
        return [self._outcome_of(work) for work in batch.work]

    def release(self, ticket: int) -> None:
        self._final_outcomes.pop(ticket, None)
        if ticket in self._runs:
            self._drop(self._runs[ticket])
        if not self._runs:
            # Offload stays on until a job starts without it. The next job in the queue may well need it too, and
            # all the weights would then go to the device only to come straight back.
            self._model.offloader.evict()

    def _outcome_of(self, work: Work[VisualRequest, PipelinePayload]) -> Outcome:
        if work.ticket in self._final_outcomes:
            return self._final_outcomes[work.ticket]
        steps = self._runs[work.ticket].steps
        max_concurrency = self._max_concurrency(self._plans[work.ticket])
        return Outcome(work.ticket, work.position + 1, (steps.done, steps.total), max_concurrency=max_concurrency)

    def _wait_if_all_need_pictures(self) -> None:
        """Wait a moment if every run waits for an input picture, or the engine would send steps as fast as it can."""
        decodings = [run.decoding for run in self._runs.values() if run.decoding]
        if decodings and len(decodings) == len(self._runs):
            wait(decodings, _PICTURE_WAIT_SECONDS, FIRST_COMPLETED)

    # Starting a job, or sending it back to the queue

    def _start_or_requeue(self, work: Work[VisualRequest, PipelinePayload]) -> None:
        assert work.start is not None
        plan = self._oom_policy.first_plan(work.start)
        if isinstance(work.carry, MemoryPlan):  # the job was requeued
            plan = plan.combined_with(work.carry)
        plan = reduce(MemoryPlan.combined_with, self._ranks.exchange("a job's first plan", plan))
        if all(self._ranks.exchange("a job's start", self._can_start(plan))):
            self._start(work.ticket, work.start, plan)
        else:
            self._requeue(work.ticket, plan)

    def _can_start(self, plan: MemoryPlan) -> bool:
        """Whether a job with this plan may start beside those that are under way."""
        if any(outcome.requeue for outcome in self._final_outcomes.values()):
            return False  # it would overtake a job that is on its way back to the queue
        limits = [self._max_concurrency(each) for each in (plan, *self._plans.values())]
        return all(limit is None or len(self._runs) < limit for limit in limits)

    def _max_concurrency(self, plan: MemoryPlan) -> int | None:
        """How many jobs may run while one with this plan does, itself included. None means any number."""
        if self._is_exclusive:
            return 1
        return plan.max_concurrency

    def _requeue(self, ticket: int, plan: MemoryPlan) -> None:
        """Send a job that has no run back to the engine's queue. It will come again with this plan as its `carry`."""
        max_concurrency = self._max_concurrency(plan)
        self._final_outcomes[ticket] = Outcome(ticket, 0, requeue=True, max_concurrency=max_concurrency, carry=plan)

    # A turn: one job's pipeline runs until its next pause. What goes wrong in it is that job's own failure.

    def _start(self, ticket: int, prepared: PreparedRequest, plan: MemoryPlan) -> None:
        run = PipelineRun(ticket, prepared, self._spec, self._probes, self._threads, self._picture_decoder)
        self._runs[ticket] = run
        self._plans[ticket] = plan
        try:
            self._model.adapters.use(run.lora)
            self._model.apply(plan)
            run.start(self._model.by_task[prepared.payload.task])
        except Exception as error:
            run.fail(error)
        self._end_turn(run, len(self._runs))

    def _resume(self, run: PipelineRun) -> None:
        try:
            self._model.adapters.use(run.lora)
            run.resume()
        except Exception as error:
            run.fail(error)
        self._end_turn(run, len(self._runs))

    def _end_turn(self, run: PipelineRun, num_running: int) -> None:
        """Act on the state that a run is left in. `num_running` jobs, itself included, were under way as it worked."""
        run.error = next(filter(None, self._ranks.exchange("the end of a turn", run.error)), None)
        if not self._is_exclusive and self._shared_state.has_swapped_processors():
            self._become_exclusive(run)
        if isinstance(run.error, DeviceOutOfMemoryError):
            self._retry_or_fail(run, run.error, num_running)
        elif run.error:
            self._finish(run)
        elif not run.is_paused:
            self._finish(run, self._output_of(run))

    def _become_exclusive(self, owner: PipelineRun) -> None:
        """Requeue every job but the one whose pipeline has changed the denoiser."""
        other_plans = {ticket: plan for ticket, plan in self._plans.items() if ticket != owner.ticket}
        # They are dropped first, since dropping a job of an exclusive pipeline would undo the owner's change.
        for ticket in other_plans:
            self._drop(self._runs[ticket])
        self._is_exclusive = True
        record_joining("the pipeline swaps the denoiser's attention processors, so one job runs at a time")
        for ticket, plan in other_plans.items():
            self._requeue(ticket, plan)

    # Running out of memory

    def _retry_or_fail(self, run: PipelineRun, error: DeviceOutOfMemoryError, num_running: int) -> None:
        """Start a job again from its seed, under the next memory plan. If none is left, fail it with advice."""
        failed_plan = self._plans[run.ticket]
        plans = self._ranks.exchange("a job's next plan", self._model.next_plan(failed_plan, num_running, error))
        if not any(plans):
            run.error = self._oom_policy.explain(error, run.prepared, failed_plan, self._model.offloader.weight_bytes)
            self._finish(run)
            return
        plan = reduce(MemoryPlan.combined_with, filter(None, plans))
        self._drop(run)
        self._model.graphs.drop()
        self._model.free_memory()
        if num_running > 1:
            self._requeue(run.ticket, plan)
        else:
            self._start(run.ticket, run.prepared, plan)

    def _make_room_for_vae(self, error: DeviceOutOfMemoryError) -> bool:
        """Move on to the next memory plan in the middle of a turn, if the job is alone. Return whether it did."""
        if len(self._runs) != 1:
            return False
        [ticket] = self._runs
        plan = self._model.next_plan(self._plans[ticket], 1, error)
        if plan is None:
            return False
        self._plans[ticket] = plan
        self._model.apply(plan)
        return True

    # Ending a job

    def _output_of(self, run: PipelineRun) -> Output | None:
        """The output of a run whose pipeline has returned. If that is not what was asked for, the run fails."""
        plan = self._plans[run.ticket]
        try:
            output = make_output(run, plan, self._model, self._setup, self._spec)
        except Exception as error:
            run.fail(error)
            return None
        self._oom_policy.remember(run.prepared, plan)
        return output

    def _finish(self, run: PipelineRun, output: Output | None = None) -> None:
        """End a job with its output, or else with its run's error."""
        probe_data = self._drop(run)
        if output:
            output.probe_data = probe_data
        progress = (run.steps.done, run.steps.total)
        self._final_outcomes[run.ticket] = Outcome(run.ticket, 0, progress, output, run.error)

    def _drop(self, run: PipelineRun) -> dict[str, object]:
        """Stop a run, and undo what it has done to the shared modules. Return what the probes gathered about it."""
        del self._runs[run.ticket]
        del self._plans[run.ticket]
        run.cancel()
        self._shared_state.restore_vae()
        if self._is_exclusive:
            self._shared_state.restore_denoisers()
        return self._probes.finish(run.ticket)
