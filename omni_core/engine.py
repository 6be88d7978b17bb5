"""The loop: schedule, run, record. Every request leaves through `_finish`."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from os import PathLike, fspath
from typing import Any, NamedTuple, Self

from omni_core.call import Entry, Listener, OnError, Policy, as_list
from omni_core.checkpoint_files import find_damage
from omni_core.errors import DeviceLostError, EngineDeadError, InvalidRequestError, OmniError, SetupError, describe
from omni_core.executor import BatchResult, Executor, Release
from omni_core.preparation import Preparation
from omni_core.probe import Probe
from omni_core.queue_memory import QueueMemory
from omni_core.registry import Registry
from omni_core.request import ChatRequest, EmbedRequest, ImageRequest, Request, VideoRequest
from omni_core.result import FinishReason, Result
from omni_core.runner import Batch, Outcome, Preparer, RunnerSpec, Work
from omni_core.scheduler import Job, Limits, Scheduler
from omni_core.settings import load_settings

_HOW_TO_USE = {
    ChatRequest: "it is a language model, so use `omni chat` or `Omni.chat`",
    EmbedRequest: "it is an embedding model, so use `omni embed` or `Omni.embed`",
    ImageRequest: "it makes pictures, so use `omni generate` or `Omni.generate`",
    VideoRequest: "it makes video, so use `omni generate` or `Omni.generate`",
}


class Status(NamedTuple):
    waiting: int  # jobs
    running: int
    replicas_ready: int
    replicas_lost: int  # so far


def _load(spec: RunnerSpec, executor: type[Executor]) -> tuple[Preparer, Executor]:
    """Build the preparer and start the workers. If that fails because the model's files are not whole, say so."""
    try:
        try:
            preparer = spec.family.preparer(spec.model, spec.settings)
        except OmniError:
            raise
        except Exception as error:
            raise SetupError(f"cannot load {spec.model}: {describe(error)}") from error
        return preparer, executor(spec)
    except SetupError as error:
        damage = find_damage(spec.model)
        if damage is None:
            raise
        raise SetupError(f"cannot load {spec.model}: {damage}") from error


class Engine:
    """Drive it by hand with `add`, `step` and `abort`, from any thread. `Omni` drives one for you."""

    def __init__(
        self, model: str | PathLike[str], *, plugins: Iterable[object] = (), probes: Iterable[Probe] = (), **given: Any
    ) -> None:
        registry, model = Registry(plugins), fspath(model)
        self.settings = settings = load_settings(registry.sections(), given)
        scheduler = registry.find("scheduler", settings.scheduler)
        executor = registry.find("executor", settings.distributed_executor_backend)
        self.platform, index = registry.choose_platform(settings.platform, executor.is_local)
        probes = (*probes, *(probe for _, probe in registry.collect("probes", required=True, settings=settings)))
        spec = RunnerSpec(registry.family_for(model), model, settings, self.platform, index, probes=probes)
        self._preparer, self._executor = _load(spec, executor)
        with ExitStack() as on_failure:
            on_failure.callback(self._executor.close)
            self._preparer.platform, self._preparer.cache_tokens = self.platform, self._executor.cache_tokens
            self.request_type = self._preparer.request_type
            limits = Limits(
                settings.max_num_seqs or self._preparer.max_num_seqs,
                settings.max_waiting_queue_length,
                self._executor.replicas,
                self._executor.depth,
                settings.max_num_batched_tokens or self._preparer.max_num_batched_tokens,
                self._executor.cache_tokens,
            )
            self.scheduler: Scheduler = scheduler(limits)
            on_failure.pop_all()
        registry.warn_of_problems()
        self._changed = threading.Condition()  # guards all below, and is never held while a batch runs
        self._entries: dict[str, Entry] = {}
        self._flights: dict[Future[BatchResult], list[Job]] = {}
        self._outbox: list[Result] = []
        self._listeners = 0
        self._next_ticket = 0
        self._death: OmniError | None = None
        self._outage: OmniError | None = None  # as a death, but it ends when a worker starts
        self._preparer_lock = nullcontext() if self._preparer.thread_safe else threading.Lock()
        self._queue_memory = QueueMemory(settings.max_waiting_queue_bytes)
        self._process_id = os.getpid()
        self._losses = 0
        self.policy: Policy = lambda request: None  # may refuse a request, once its defaults are filled in
        self._preparer.check_limits = lambda request: self.policy(request)  # type: ignore[method-assign]
        self._executor.observer = self._on_replica  # type: ignore[method-assign]

    def expect(self, kind: type[Request]) -> None:
        """Raise unless the model takes this kind of request."""
        if not issubclass(self.request_type, kind):
            message = f"this model takes {self.request_type.__name__}, not {kind.__name__}"
            if self.request_type in _HOW_TO_USE:
                message += f": {_HOW_TO_USE[self.request_type]}"
            raise InvalidRequestError(message)

    def validate(self, requests: Any, **fields: Any) -> list[Any]:
        """The requests with defaults and seeds filled in, or the error that `add` would raise. Nothing is queued."""
        with closing(self._new_call(requests, "raise", fields)) as call:
            call.advance()
            return [entry.prepared.request for entry in call.entries if entry.prepared]

    def check_room(self) -> None:
        """Raise if a call would be refused now, whatever it holds."""
        self._check_alive()
        self.scheduler.check_room()

    def status(self) -> Status:
        self._check_process()
        with self._changed:
            ready = 0 if self._death else self._executor.replicas - len(self.scheduler.down)
            return Status(len(self.scheduler.waiting), len(self.scheduler.running), ready, self._losses)

    def add(self, requests: Any, **fields: Any) -> list[str]:
        """Admit a request, or several as one group, and return their ids. If it raises, nothing was queued."""
        call = self._new_call(requests, "raise", fields)
        try:
            call.advance()
            self._admit(call)
        except BaseException:
            call.close()
            raise
        return [entry.request_id for entry in call.entries]

    def step(self) -> list[Result]:
        """Schedule, wait for at most one batch, and return the requests that ended since the last step."""
        self._check_process()
        with self._changed:
            self._advance()
            results, self._outbox = self._outbox, []
            return results

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """End requests now. An id that has finished, or never was, is passed over."""
        self._check_process()
        request_ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        with self._changed:
            self._abort([self._entries[name] for name in request_ids if name in self._entries])

    def has_unfinished(self) -> bool:
        """Whether any result is still to come."""
        self._check_process()
        with self._changed:
            return bool(self._entries or self._outbox)

    def close(self) -> None:
        """Abort what is left, and stop the workers."""
        if os.getpid() != self._process_id:
            return  # a forked child must leave its parent's workers alone
        with self._changed:
            self._abort(list(self._entries.values()))
            self._death = self._death or EngineDeadError("the engine is closed")
            self._changed.notify_all()
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_call(self, requests: Any, on_error: OnError, fields: dict[str, Any]) -> Preparation:
        self._check_process()
        return Preparation(as_list(requests), fields, on_error, self._preparer, self._preparer_lock, self._queue_memory)

    def _admit(self, call: Preparation, listener: Listener | None = None, progress: bool = False) -> None:
        """Queue the call's prepared requests. Its memory is released when the last of them ends."""
        with self._changed:
            group, admitted = self._next_ticket, dict[str, Entry]()
            for entry in call.entries:
                try:
                    if entry.prepared:
                        self._make_jobs(entry, group, taken=entry.request_id in admitted)
                        admitted[entry.request_id] = entry
                except OmniError as error:
                    entry.refuse(error, call.on_error)
            try:
                if admitted:
                    self.scheduler.add([job for entry in admitted.values() for job in entry.jobs.values()])
            except OmniError as error:
                for entry in admitted.values():
                    entry.refuse(error, call.on_error)
                return
            call.reservation.hold_for(len(admitted))
            for entry in admitted.values():
                entry.listener, entry.wants_progress, entry.reservation = listener, progress, call.reservation
            self._entries.update(admitted)
            self._listeners += len(admitted) if listener else 0
            self._changed.notify_all()

    def _check_process(self) -> None:
        if os.getpid() != self._process_id:
            raise EngineDeadError(
                "this engine was opened before a fork, and its threads stayed in the parent process; "
                "open one in this process, or start processes with 'spawn'"
            )

    def _check_alive(self) -> None:
        self._check_process()
        if cause := self._death or self._outage:
            raise copy(cause)

    def _make_jobs(self, entry: Entry, group: int, taken: bool) -> None:
        assert entry.prepared is not None
        self._check_alive()
        if taken or entry.request_id in self._entries:
            raise InvalidRequestError(f"request_id {entry.request_id!r} is a duplicate of one that has not finished")
        request, cost = entry.prepared.request, entry.prepared.cost
        entry.tickets = range(self._next_ticket, self._next_ticket + getattr(request, "n", 1))
        self._next_ticket = entry.tickets.stop
        entry.jobs = {ticket: Job(ticket, entry.request_id, group, cost, request.priority) for ticket in entry.tickets}
        self.scheduler.rank(entry.jobs[entry.tickets.start])  # it may refuse this one request

    def _serve_listeners(self) -> None:
        """Step while a request has a listener, and sleep otherwise, until the engine is closed or dead."""
        while not self._death:
            with self._changed:
                self._changed.wait_for(lambda: self._listeners or self._death)
                self._advance()

    def _advance(self) -> None:
        try:
            while self._entries:
                self._dispatch()
                if future := next((future for future in self._flights if future.done()), None):
                    return self._record(self._flights.pop(future), future)
                if not self._flights and not self.scheduler.down:
                    raise RuntimeError("the scheduler starts nothing, though requests are waiting")
                self._changed.wait()
        except Exception as error:  # a faulty scheduler or executor must not leave callers hanging
            self._die(EngineDeadError(f"the engine failed: {describe(error)}"))

    def _dispatch(self) -> None:
        while True:
            self._preempt()
            busy = Counter(jobs[0].replica for jobs in self._flights.values())
            free = [replica for replica in range(self._executor.replicas) if busy[replica] < self._executor.depth]
            if not (jobs := self.scheduler.schedule(free)):
                return
            future = self._executor.submit(jobs[0].replica or 0, Batch(tuple(map(self._work, jobs))))
            self._flights[future] = jobs
            future.add_done_callback(self._wake)

    def _preempt(self) -> None:
        """Free the cache that a new call needs. The jobs that held it start again later, from their seeds."""
        for job in self.scheduler.jobs_to_preempt():
            assert job.replica is not None
            self._executor.release(job.replica, Release((job.ticket,)))
            self.scheduler.restart([job])

    def _work(self, job: Job) -> Work:
        start = None if job.position else self._entries[job.request_id].start(job.ticket)
        return Work(job.ticket, job.position, start, job.span, job.carry)

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _owner(self, job: Job) -> Entry | None:
        """None once the job has ended: what comes back for it then is stale."""
        entry = self._entries.get(job.request_id)
        return entry if entry and job.ticket in entry.jobs else None

    def _record(self, jobs: list[Job], future: Future[BatchResult]) -> None:
        crash = future.exception()
        result = BatchResult(error=DeviceLostError(f"the worker died: {describe(crash)}")) if crash else future.result()
        if isinstance(result.error, DeviceLostError):
            self._die(result.error)
        elif result.error is None:
            outcomes = {outcome.ticket: outcome for outcome in result.outcomes}
            for job in jobs:
                if entry := self._owner(job):
                    self._record_outcome(entry, job, outcomes[job.ticket])
        elif len(jobs) > 1:
            self.scheduler.split([job for job in jobs if self._owner(job)], len(jobs))
        elif entry := self._owner(jobs[0]):
            self._finish(entry, "error", result.error)

    def _record_outcome(self, entry: Entry, job: Job, outcome: Outcome) -> None:
        if outcome.error:
            return self._finish(entry, "error", outcome.error)
        self.scheduler.advance(job, outcome.position)
        job.carry = outcome.carry
        entry.note_work(job, outcome)
        is_news = outcome.progress and outcome.progress > entry.progress.get(job.ticket, (-1, 0))
        if entry.listener and entry.wants_progress and outcome.progress and is_news:
            entry.progress[job.ticket] = outcome.progress
            if outcome.text or outcome.logprobs:
                entry.has_streamed = True
                job.can_restart = False
            entry.listener(entry.total_progress(outcome))
        if outcome.output:
            entry.outputs[job.ticket] = outcome.output
            self._free(entry.jobs.pop(job.ticket))
            if not entry.jobs:
                cut_short = any(output.finish_reason == "length" for output in entry.outputs.values())
                self._finish(entry, "length" if cut_short else "stop")

    def _free(self, job: Job) -> None:
        try:
            self.scheduler.remove(job)
            if job.replica is not None:
                self._executor.release(job.replica, Release((job.ticket,)))
        except Exception:  # its request must end all the same
            logging.getLogger("omni_core").exception("could not free ticket %d", job.ticket)

    def _abort(self, entries: Iterable[Entry]) -> None:
        with self._changed:
            for entry in entries:
                if self._entries.get(entry.request_id) is entry:
                    self._finish(entry, "abort")
                entry.prepared = None  # so that it is not admitted, should that be still to come

    def _on_replica(self, replica: int, error: OmniError | None) -> None:
        with self._changed:
            if error is None:
                self.scheduler.down.discard(replica)
                self._outage = None
            elif isinstance(error, DeviceLostError):
                self._start_over(replica, error)
            elif len(self.scheduler.down) == self._executor.replicas:  # else one has just come back
                self._outage = error
                for entry in list(self._entries.values()):
                    self._finish(entry, "error", error)
            self._changed.notify_all()

    def _start_over(self, replica: int, error: DeviceLostError) -> None:
        self._losses += 1
        self.scheduler.down.add(replica)
        self._flights = {future: jobs for future, jobs in self._flights.items() if jobs[0].replica != replica}
        jobs = [job for job in self.scheduler.running if job.replica == replica]
        for job in jobs:
            job.losses += 1
            if (entry := self._owner(job)) and (entry.has_streamed or job.losses > 1):
                why = (
                    "part of the reply was sent already"
                    if entry.has_streamed
                    else "it was lost twice under this request"
                )
                self._finish(entry, "error", DeviceLostError(f"{error}; {why}"))
        self.scheduler.restart([job for job in jobs if self._owner(job)])

    def _die(self, cause: OmniError) -> None:
        self._death = EngineDeadError(f"no worker is left: {cause}") if isinstance(cause, DeviceLostError) else cause
        for entry in list(self._entries.values()):
            started = any(job.replica is not None for job in entry.jobs.values())
            self._finish(entry, "error", cause if started else self._death)

    def _finish(self, entry: Entry, reason: FinishReason, error: OmniError | None = None) -> None:
        assert entry.prepared is not None
        del self._entries[entry.request_id]
        for job in entry.jobs.values():
            self._free(job)
        if error:
            error = copy(error)
            error.index = entry.index
            self.scheduler.acquit()
        outputs = [] if entry.jobs else [entry.outputs[ticket] for ticket in entry.tickets]
        entry.result = Result(entry.request_id, reason, entry.prepared.request, outputs, error)
        entry.result.steps_done = sum(entry.steps_done.values())
        entry.result.tokens_read = entry.tokens_read
        if entry.reservation:
            entry.reservation.end_request()
        if entry.listener:
            self._listeners -= 1
            entry.listener(entry.result)
        else:
            self._outbox.append(entry.result)
        self._changed.notify_all()
