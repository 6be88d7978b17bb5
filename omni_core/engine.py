"""The engine's loop: schedule a batch, send it to a worker, and record what comes back.

A call brings one or more requests. Each output of a request is a job, which is what the scheduler orders and a runner
advances. However a request ends, it leaves through `Engine._finish`, exactly once.
"""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing
from copy import copy
from os import PathLike
from typing import Any, NamedTuple, Self

from omni_core.admission.call import Admission, Call
from omni_core.admission.input_forms import Inputs, as_list
from omni_core.admission.request_state import Listener, OnError, RequestState
from omni_core.errors import (
    CacheFullError,
    DeviceLostError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OmniError,
)
from omni_core.executor import BatchResult, Release
from omni_core.probe import Probe
from omni_core.request import Request
from omni_core.result import FinishReason, Progress, Result
from omni_core.runner import Batch, Outcome, Tokens, Work
from omni_core.scheduler import Job
from omni_core.sdk.error_text import describe
from omni_core.startup.loading import ModelLoader
from omni_core.transform import ModelTransform

_MAX_REQUEUES = 100  # for each output of a request; a runner that asks for more is in a loop
_log = logging.getLogger("omni_core")


class Status(NamedTuple):
    """A snapshot of an engine's load and health."""

    waiting: int  # jobs
    running: int  # jobs
    replicas_ready: int
    replicas_lost: int  # how often a replica has been lost since the start


def _allow_all(request: Request) -> None:
    """The policy of an engine that was given none."""


class Engine:
    """Runs the requests for one model. Every method may be called from any thread.

    Drive it by hand with `add`, `step` and `abort`. Or keep `run` going on a thread, and `admit` calls with a
    listener, which is what `Omni` does.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        plugins: Iterable[object] = (),
        probes: Iterable[Probe] = (),
        transforms: Iterable[ModelTransform] = (),
        policy: Callable[[Request], None] = _allow_all,
        **given: Any,
    ) -> None:
        """Load a model from a hub name or a folder. The other keywords are settings.

        `plugins`, `probes` and `transforms` are used besides the installed ones. `policy` sees each request once its
        defaults are filled in, and may refuse it by raising `InvalidRequestError`.
        """
        loader = ModelLoader(os.fspath(model), plugins, probes, transforms, given)
        self.model = loader.spec.model  # give this to `sdk.model_file`, to get the files of the engine's commit
        self.platform = loader.spec.platform
        self.family = loader.spec.family
        self.transforms = loader.transform_info
        self.policy = policy
        self._transforms = loader.spec.transforms
        self._process_id = os.getpid()

        self._changed = threading.Condition()  # guards the scheduler and all below; it is free while a batch runs
        self._requests: dict[str, RequestState] = {}  # the unfinished ones, by id
        self._in_flight: dict[Future[BatchResult], list[Job]] = {}
        self._outbox: list[Result] = []  # what `step` will return
        self._num_for_run = 0  # unfinished requests that came with a listener, which `run` must drive
        self._next_ticket = 0
        self._replicas_down: set[int] = set()
        self._num_replicas_lost = 0
        self.num_preemptions = 0  # how often a job has given up its KV cache for another
        self._fatal_error: OmniError | None = None  # why the engine will never run again
        self._start_error: OmniError | None = None  # why no worker can be started just now

        # The lock makes an executor's first report wait until there is a scheduler to hear it.
        with ExitStack() as on_failure, self._changed:
            preparer, self._executor = loader.load(self._apply_policy, self._on_replica_change)
            on_failure.callback(self.close)
            self.settings = loader.spec.settings  # with the dtype that the device has accepted
            self._numeric_settings = {**self.settings.affecting_numbers(), "revision": self.settings.revision}
            self.request_type: type[Request] = preparer.request_type
            self.kind = loader.kind_of(self.request_type)
            self.limits = loader.limits_of(preparer, self._executor)
            self.scheduler = loader.scheduler_type(self.limits)
            self._admission = Admission(preparer, self.platform, self._apply_policy, self.settings)
            on_failure.pop_all()
        loader.report_ready(preparer, self.limits)

    # Asking about the engine

    def expect(self, kind: type[Request]) -> None:
        """Raise `InvalidRequestError` unless the model takes this type of request."""
        if not issubclass(self.request_type, kind):
            message = f"this model takes {self.request_type.__name__}, not {kind.__name__}"
            if self.kind.usage:
                message += f": {self.kind.usage}"
            raise InvalidRequestError(message)

    def validate(self, requests: Inputs, **fields: object) -> list[Any]:
        """Return the requests with their defaults and seeds filled in, or raise as `add` would. Nothing is queued."""
        with closing(self.new_call(requests, fields)) as call:
            call.prepare()
            return [state.prepared.request for state in call.requests if state.prepared]

    def tokenize(self, request: object, add_special_tokens: bool = True) -> Tokens:
        """The tokens that a text model would read for an input, even if they are too many. Nothing is queued."""
        return self._admission.tokenize(request, add_special_tokens)

    def reference_context(self) -> AbstractContextManager[object] | None:
        """If the model is bit-exact, a context in which the host computes its ops in the plainest way."""
        return next((each.reference_context() for each in self._transforms if each.defines_arithmetic), None)

    def check_room(self, on_their_way: int = 0) -> None:
        """Raise if any call would be refused now. `on_their_way` counts calls that will be admitted before it."""
        self._check_process()
        with self._changed:
            self._check_alive()
            self.scheduler.check_room(on_their_way)

    def status(self) -> Status:
        self._check_process()
        with self._changed:
            ready = self._executor.replicas - len(self._replicas_down)
            if self._fatal_error:
                ready = 0
            return Status(len(self.scheduler.waiting), len(self.scheduler.running), ready, self._num_replicas_lost)

    def cache_usage(self) -> float:
        """The share of the KV cache that running jobs hold, from 0 to 1. A page counts for each job that shares it."""
        with self._changed:
            held = sum(job.cache_tokens or 0 for job in self.scheduler.running)
        return min(held / (self.limits.cache_tokens or 1) / self.limits.replicas, 1)

    def has_unfinished(self) -> bool:
        """Whether any result is still to come."""
        self._check_process()
        with self._changed:
            return bool(self._requests or self._outbox)

    # Driving it by hand

    def add(self, requests: Inputs, **fields: object) -> list[str]:
        """Queue a request, or several as one call, and return their ids. If this raises, nothing was queued."""
        call = self.new_call(requests, fields)
        try:
            call.prepare()
            self._admit(call, self._add_to_outbox, progress=False)
        except BaseException:
            call.close()
            raise
        return [state.request_id for state in call.requests]

    def step(self) -> list[Result]:
        """Schedule, wait for at most one batch, and return the added requests that have ended since the last step."""
        self._check_process()
        with self._changed:
            self._advance()
            results = self._outbox
            self._outbox = []
            return results

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """End requests now. An id that is unknown, or has finished, is ignored."""
        self._check_process()
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        request_ids = list(request_ids)
        with self._changed:
            self._abort([self._requests[name] for name in request_ids if name in self._requests])

    # Driving it with listeners

    def new_call(self, requests: Inputs, fields: Mapping[str, object], on_error: OnError = "raise") -> Call:
        """Begin a call whose inputs share `fields`. Prepare it, `admit` it, and close it when it has ended."""
        self._check_process()
        return self._admission.new_call(as_list(requests), fields, on_error)

    def admit(self, call: Call, listener: Listener, progress: bool = False) -> int:
        """Queue the requests of a prepared call, for `run` to drive, and return how many were queued.

        The listener gets one `Result` for each of them and, with `progress`, a `Progress` for each step. It is called
        under the engine's lock, so it must return at once and must not raise.
        """
        with self._changed:
            admitted = self._admit(call, listener, progress)
            for state in admitted:
                state.is_driven_by_run = True
            self._num_for_run += len(admitted)
            return len(admitted)

    def cancel(self, call: Call) -> None:
        """Abort the unfinished requests of a call. If it has not been admitted yet, it never will be."""
        with self._changed:
            self._abort(call.requests)

    def run(self) -> None:
        """Step while an admitted call is unfinished, and sleep otherwise. This returns when the engine has ended."""
        while not self._fatal_error:
            with self._changed:
                self._changed.wait_for(lambda: self._num_for_run or self._fatal_error)
                self._advance()

    def close(self) -> None:
        """Abort the unfinished requests, and stop the workers."""
        if os.getpid() != self._process_id:
            return  # a forked child must leave its parent's workers alone
        with self._changed:
            self._abort(list(self._requests.values()))
            if self._fatal_error is None:
                self._fatal_error = EngineDeadError("the engine is closed")
            self._changed.notify_all()
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Admission

    def _apply_policy(self, request: Request) -> None:
        self.policy(request)
        for transform in self._transforms:
            transform.check_request(request)

    def _check_process(self) -> None:
        if os.getpid() != self._process_id:
            raise EngineDeadError(
                "this engine was opened before a fork, and its threads stayed in the parent process; "
                "open one in this process, or start processes with 'spawn'"
            )

    def _check_alive(self) -> None:
        error = self._fatal_error or self._start_error
        if error:
            raise copy(error)

    def _admit(self, call: Call, listener: Listener, progress: bool) -> list[RequestState]:
        """Queue the call's valid requests as one group, and return them. The others get a refusal as their result."""
        with self._changed:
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
                self._requests[state.request_id] = state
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
                self._check_alive()
                if state.request_id in accepted or state.request_id in self._requests:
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

    def _add_to_outbox(self, event: Progress | Result) -> None:
        """The listener of the requests that came through `add`."""
        if isinstance(event, Result):
            self._outbox.append(event)

    # The loop. These methods are called with the lock held.

    def _advance(self) -> None:
        """Send out every batch that can start, wait until one comes back, and record it."""
        try:
            while self._requests:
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
            start = self._requests[job.request_id].prepared_for(job.ticket)
        return Work(job.ticket, job.position, start, job.span, job.carry)

    def _wake(self, future: Future[BatchResult]) -> None:
        with self._changed:
            self._changed.notify_all()

    def _owner(self, job: Job) -> RequestState | None:
        """The request that a job belongs to, or None if the job has ended. What comes back for it then is stale."""
        state = self._requests.get(job.request_id)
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
        outcomes = {outcome.ticket: outcome for outcome in result.outcomes}
        for job in jobs:
            state = self._owner(job)
            if state:
                self._record_outcome(state, job, outcomes[job.ticket])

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

    def _record_outcome(self, state: RequestState, job: Job, outcome: Outcome) -> None:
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
            self._free(state.jobs.pop(job.ticket))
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

    def _on_replica_change(self, replica: int, error: OmniError | None) -> None:
        """The executor's observer: a replica is ready again, is lost, or cannot be started."""
        with self._changed:
            if self._fatal_error:
                return
            if error is None:
                self._replicas_down.discard(replica)
                self._start_error = None
                self.scheduler.replica_ready(replica)
            elif isinstance(error, DeviceLostError):
                self._on_replica_lost(replica, error)
            elif len(self._replicas_down) == self._executor.replicas:  # otherwise one has just come back
                self._start_error = error
                for state in list(self._requests.values()):
                    self._finish(state, "error", error)
            self._changed.notify_all()

    def _on_replica_lost(self, replica: int, error: DeviceLostError) -> None:
        """Restart the replica's jobs, except those that have streamed or are the likely cause."""
        self._num_replicas_lost += 1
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
        self._fatal_error = cause
        if isinstance(cause, DeviceLostError):
            self._fatal_error = EngineDeadError(f"no worker is left: {cause}")
        for state in list(self._requests.values()):
            has_started = any(job.replica is not None for job in state.jobs.values())
            self._finish(state, "error", cause if has_started else self._fatal_error)

    # The one way out

    def _abort(self, states: Iterable[RequestState]) -> None:
        for state in states:
            if self._requests.get(state.request_id) is state:
                self._finish(state, "abort")
            state.prepared = None  # so that it is not admitted, should that be still to come

    def _finish(self, state: RequestState, reason: FinishReason, error: OmniError | None = None) -> None:
        """End a request: free its jobs and its share of the queue's memory, and give the listener its result."""
        del self._requests[state.request_id]
        for job in state.jobs.values():
            self._free(job)
        if error:
            self.scheduler.reset_batch_limits()
        if state.is_driven_by_run:
            self._num_for_run -= 1
        state.finish(reason, error, self._numeric_settings, self.transforms)
        self._changed.notify_all()

    def _free(self, job: Job) -> None:
        try:
            self.scheduler.remove(job)
            if job.replica is not None:
                self._executor.release(job.replica, Release((job.ticket,)))
        except Exception:  # its request must end all the same
            _log.exception("could not free ticket %d", job.ticket)
