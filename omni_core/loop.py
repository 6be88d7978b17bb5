"""The engine's loop: schedule a batch, send it to a worker, and record what comes back.

Each output of a request is a job, which is what the scheduler orders and a runner advances. However a request ends, it
leaves through `Loop._finish`, exactly once.
"""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from copy import copy

from omni_core.admission.call import Call
from omni_core.admission.request_state import Listener, RequestState
from omni_core.errors import (
    CacheFullError,
    DeviceLostError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OmniError,
    describe,
)
from omni_core.executor import BatchResult, Executor, Release
from omni_core.result import FinishReason, TransformInfo
from omni_core.runner import Batch, Outcome, Work
from omni_core.scheduler import Job, SchedulerInterface

_MAX_REQUEUES = 100  # for each output of a request; a runner that asks for more is in a loop
_log = logging.getLogger("omni_core")


class Loop:
    """Holds the unfinished requests of one engine. Use it only while you hold the lock `changed`."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        executor: Executor,
        changed: threading.Condition,
        numeric_settings: Mapping[str, object],
        transforms: tuple[TransformInfo, ...],
    ) -> None:
        """The last two are what every result says about the model."""
        self.scheduler = scheduler
        self.requests: dict[str, RequestState] = {}  # the unfinished ones, by id
        self.num_for_run = 0  # those of them that `Engine.run` must drive
        self.num_preemptions = 0
        self.num_replicas_lost = 0
        self.fatal_error: OmniError | None = None  # why the engine will never run again
        self._executor = executor
        self._changed = changed
        self._numeric_settings = numeric_settings
        self._transforms = transforms
        self._in_flight: dict[Future[BatchResult], list[Job]] = {}
        self._next_ticket = 0
        self._replicas_down: set[int] = set()
        self._start_error: OmniError | None = None  # why no worker can be started just now

    @property
    def num_replicas_ready(self) -> int:
        return 0 if self.fatal_error else self._executor.replicas - len(self._replicas_down)

    # Taking requests in

    def check_alive(self) -> None:
        """Raise if no request can run now."""
        error = self.fatal_error or self._start_error
        if error:
            raise copy(error)

    def admit(self, call: Call, listener: Listener, progress: bool) -> list[RequestState]:
        """Queue the call's valid requests as one group, and return them. The others get a refusal as their result."""
        accepted = self._make_jobs(call)
        if not accepted:
            return []
        try:
            self.scheduler.add([job for state in accepted for job in state.jobs.values()])
        except OmniError as error:
            for state in accepted:
                state.refuse(error, call.on_error)
            return []

        call.reservation.hold_for(len(accepted))
        for state in accepted:
            state.listener = listener
            state.wants_progress = progress
            state.reservation = call.reservation
            self.requests[state.request_id] = state
        self._changed.notify_all()
        return accepted

    def _make_jobs(self, call: Call) -> list[RequestState]:
        """Give each prepared request its jobs, and return the requests that the scheduler does not refuse."""
        group = self._next_ticket
        accepted: dict[str, RequestState] = {}
        for state in call.requests:
            if state.prepared is None:
                continue
            try:
                self.check_alive()
                if state.request_id in accepted or state.request_id in self.requests:
                    message = f"request_id {state.request_id!r} is a duplicate of one that has not finished"
                    raise InvalidRequestError(message)
                jobs = state.make_jobs(self._next_ticket, group)
                self._next_ticket += len(jobs)
                self.scheduler.check(jobs[0])
            except OmniError as error:
                state.refuse(error, call.on_error)
            else:
                accepted[state.request_id] = state
        return list(accepted.values())

    # Stepping

    def advance(self) -> None:
        """Send out every batch that can start, wait until one comes back, and record it."""
        try:
            while self.requests:
                self._dispatch()
                for future in self._in_flight:
                    if future.done():
                        self._record_batch(self._in_flight.pop(future), future)
                        return
                if not self._in_flight and not self._replicas_down:
                    raise RuntimeError("requests are waiting and the workers are idle, but the scheduler chose no job")
                self._changed.wait()
        except Exception as error:  # a faulty scheduler or executor must not leave callers hanging
            self._fail_for_good(EngineDeadError(f"the engine failed: {describe(error)}"))

    def _dispatch(self) -> None:
        while True:
            for job in self.scheduler.jobs_to_preempt():
                self.num_preemptions += 1
                self._restart(job)
            for job in self.scheduler.suspend_jobs():
                self.num_preemptions += 1
                self._executor.release(job.replica or 0, Release((job.ticket,), keep_state=True))
            jobs = self.scheduler.schedule(self._free_replicas())
            if not jobs:
                return
            batch = Batch(tuple(self._work_for(job) for job in jobs))
            future = self._executor.submit(jobs[0].replica or 0, batch)
            self._in_flight[future] = jobs
            future.add_done_callback(self._wake)

    def _free_replicas(self) -> list[int]:
        """The replicas that are up and can take another batch."""
        num_batches = Counter(jobs[0].replica for jobs in self._in_flight.values())
        return [
            replica
            for replica in range(self._executor.replicas)
            if replica not in self._replicas_down and num_batches[replica] < self._executor.depth
        ]

    def _work_for(self, job: Job) -> Work:
        start = None
        if job.position == 0:
            start = self.requests[job.request_id].prepared_for(job.ticket)
        return Work(job.ticket, job.position, start, job.span, job.carry)

    def _wake(self, future: Future[BatchResult]) -> None:
        with self._changed:
            self._changed.notify_all()

    def _owner(self, job: Job) -> RequestState | None:
        """The request that a job belongs to, or None if the job has ended. What comes back for it then is stale."""
        state = self.requests.get(job.request_id)
        if state is None or job.ticket not in state.jobs:
            return None
        return state

    def _record_batch(self, jobs: list[Job], future: Future[BatchResult]) -> None:
        crash = future.exception()
        if crash:
            self._fail_for_good(DeviceLostError(f"the worker died: {describe(crash)}"))
            return
        result = future.result()
        if result.error:
            self._record_failed_batch(jobs, result.error)
            return
        replica = jobs[0].replica or 0
        outcomes = {outcome.ticket: outcome for outcome in result.outcomes}
        ended: list[int] = []  # their tickets go in one message, as a batch of texts may end a thousand jobs
        for job in jobs:
            state = self._owner(job)
            if state:
                self._record_outcome(state, job, outcomes[job.ticket], ended)
        if ended:
            self._release(replica, ended)

    def _record_failed_batch(self, jobs: list[Job], error: OmniError) -> None:
        """Retry the step in smaller batches, so that only a request that fails alone is failed."""
        if isinstance(error, DeviceLostError):  # an executor that restarts workers reports losses to its observer
            self._fail_for_good(error)
        elif isinstance(error, CacheFullError):
            self.scheduler.cache_full([job for job in jobs if self._owner(job)])
        elif len(jobs) > 1:
            self.scheduler.split([job for job in jobs if self._owner(job)], len(jobs))
        else:
            state = self._owner(jobs[0])
            if state:
                self._finish(state, "error", error)

    def _record_outcome(self, state: RequestState, job: Job, outcome: Outcome, ended: list[int]) -> None:
        if outcome.error:
            self._finish(state, "error", outcome.error)
            return
        job.max_concurrency = outcome.max_concurrency
        if outcome.requeue:
            self._requeue(state, job, outcome.carry)
            return

        self.scheduler.advance(job, outcome.position)
        if outcome.shared_tokens:
            self.scheduler.note_cached(job, outcome.shared_tokens)
        job.carry = outcome.carry
        job.cache_tokens = outcome.cache_tokens
        state.record_step(job, outcome)
        if outcome.output:
            state.outputs[job.ticket] = outcome.output
            self._unschedule(state.jobs.pop(job.ticket))
            ended.append(job.ticket)
            if not state.jobs:
                self._finish(state, state.reason_of_outputs())

    def _requeue(self, state: RequestState, job: Job, carry: object) -> None:
        """Send a job back to the queue at its runner's wish, for example to wait until it can run alone."""
        state.num_requeues += 1
        if not job.can_restart:
            message = "the request would have to start again, and part of the reply was sent already"
            self._finish(state, "error", GenerationError(message))
        elif state.num_requeues > _MAX_REQUEUES * len(state.tickets):
            self._finish(state, "error", GenerationError(f"the runner requeued the request {_MAX_REQUEUES} times"))
        else:
            self._restart(job)
            job.carry = carry

    def _restart(self, job: Job) -> None:
        """Free what the worker holds for a running job, which will start from its seed again."""
        assert job.replica is not None
        self._executor.release(job.replica, Release((job.ticket,)))
        self.scheduler.restart([job])

    # Lost workers

    def on_replica_change(self, replica: int, error: OmniError | None) -> None:
        """Act on an executor's report that a replica is ready again, is lost, or cannot be started."""
        if self.fatal_error:
            return
        if error is None:
            self._replicas_down.discard(replica)
            self._start_error = None
            self.scheduler.replica_ready(replica)
        elif isinstance(error, DeviceLostError):
            self._on_replica_lost(replica, error)
        elif len(self._replicas_down) == self._executor.replicas:  # otherwise one has just come back
            self._start_error = error
            for state in list(self.requests.values()):
                self._finish(state, "error", error)
        self._changed.notify_all()

    def _on_replica_lost(self, replica: int, error: DeviceLostError) -> None:
        """Restart the replica's jobs, except those that have streamed or are the likely cause."""
        self.num_replicas_lost += 1
        self._replicas_down.add(replica)
        self.scheduler.replica_lost(replica)
        self._in_flight = {future: jobs for future, jobs in self._in_flight.items() if jobs[0].replica != replica}

        lost_jobs = [job for job in self.scheduler.running if job.replica == replica]
        for job in lost_jobs:
            job.losses += 1
            state = self._owner(job)
            if state is None:
                continue
            if state.has_streamed:
                self._finish(state, "error", DeviceLostError(f"{error}; part of the reply was sent already"))
            elif job.losses > 1:
                message = f"{error}; a worker was lost twice while it ran this request, so it is not tried again"
                self._finish(state, "error", DeviceLostError(message))
        self.scheduler.restart([job for job in lost_jobs if self._owner(job)])

    def _fail_for_good(self, cause: OmniError) -> None:
        """End the engine. Requests that had started get the cause, and the others an `EngineDeadError`."""
        self.fatal_error = cause
        if isinstance(cause, DeviceLostError):
            self.fatal_error = EngineDeadError(f"no worker is left: {cause}")
        for state in list(self.requests.values()):
            has_started = any(job.replica is not None for job in state.jobs.values())
            self._finish(state, "error", cause if has_started else self.fatal_error)

    # The one way out

    def close(self) -> None:
        """Abort the unfinished requests, and refuse all later ones."""
        self.abort(list(self.requests.values()))
        if self.fatal_error is None:
            self.fatal_error = EngineDeadError("the engine is closed")
        self._changed.notify_all()

    def abort(self, states: Iterable[RequestState]) -> None:
        """End those of the requests that are unfinished."""
        for state in states:
            if self.requests.get(state.request_id) is state:
                self._finish(state, "abort")
            state.prepared = None  # so that it is not admitted, should that be still to come

    def _finish(self, state: RequestState, reason: FinishReason, error: OmniError | None = None) -> None:
        """End a request: free its jobs and its share of the queue's memory, and give the listener its result."""
        del self.requests[state.request_id]
        for job in state.jobs.values():
            self._unschedule(job)
            if job.replica is not None:
                self._release(job.replica, [job.ticket])
        if error:
            self.scheduler.reset_batch_limits()
        if state.is_driven_by_run:
            self.num_for_run -= 1
        state.finish(reason, error, self._numeric_settings, self._transforms)
        self._changed.notify_all()

    def _unschedule(self, job: Job) -> None:
        try:
            self.scheduler.remove(job)
        except Exception:  # its request must end all the same
            _log.exception("could not free ticket %d", job.ticket)

    def _release(self, replica: int, tickets: list[int]) -> None:
        try:
            self._executor.release(replica, Release(tuple(tickets)))
        except Exception:
            _log.exception("could not free tickets %s", tickets)
