"""What the engine keeps about one request, from the time it is given until it has a result."""

import time
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal

from omni_core.admission.queue_memory import Reservation
from omni_core.errors import OmniError
from omni_core.request import SeededRequest
from omni_core.result import FinishReason, Output, Progress, Result, Timing, TransformInfo
from omni_core.runner import Outcome, Prepared
from omni_core.scheduler import Job

OnError = Literal["raise", "return"]
Listener = Callable[[Progress | Result], None]


@dataclass(eq=False)
class RequestState:
    """One request. Each of its `n` outputs is a job, and the tables here are keyed by the jobs' tickets."""

    index: int  # its place in its call
    request_id: str
    prepared: Prepared | None = None  # None before it is prepared, and after it is refused or aborted
    result: Result | None = None

    # These are set when it is admitted.
    listener: Listener | None = None
    wants_progress: bool = False
    is_driven_by_run: bool = False  # as opposed to `Engine.step`
    reservation: Reservation | None = None  # its call's share of the queue's memory
    tickets: range = range(0)
    admitted_at: float = 0

    # These change as it runs.
    jobs: dict[int, Job] = field(default_factory=dict)  # those that have not ended
    outputs: dict[int, Output] = field(default_factory=dict)
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)  # the furthest that each job has reported
    steps_done: int = 0  # over all its jobs
    total_steps: int = 0  # over all its jobs; one that has not reported counts with its estimate
    tokens_read: int = 0
    num_requeues: int = 0
    seconds_to_start: float | None = None
    seconds_to_first_step: float | None = None
    has_streamed: bool = False  # once part of an output has been sent, the request cannot start over

    def refuse(self, error: OmniError, on_error: OnError) -> None:
        """Raise the error for this request or, with `on_error="return"`, make it the request's result."""
        error = self._with_index(error)
        if on_error == "raise":
            raise error from None
        self.result = Result(self.request_id, "rejected", error=error)

    def make_jobs(self, first_ticket: int, group: int) -> list[Job]:
        """Make a job for each output, with consecutive tickets."""
        assert self.prepared is not None
        request = self.prepared.request
        self.admitted_at = time.monotonic()
        self.tickets = range(first_ticket, first_ticket + getattr(request, "n", 1))
        self.total_steps = len(self.tickets) * self.prepared.cost.steps
        for ticket in self.tickets:
            self.jobs[ticket] = Job(ticket, self.request_id, group, self.prepared.cost, request.priority)
        return list(self.jobs.values())

    def prepared_for(self, ticket: int) -> Prepared:
        """The request as the runner gets it for one job: with `n=1`, and with `seed + i` for output `i`."""
        assert self.prepared is not None
        if self.seconds_to_start is None:
            self.seconds_to_start = self._age()
        request = self.prepared.request
        if isinstance(request, SeededRequest) and request.seed is not None:
            request = request.model_copy(update={"n": 1, "seed": request.seed + self.tickets.index(ticket)})
        return replace(self.prepared, request=request)

    def record_step(self, job: Job, outcome: Outcome) -> None:
        """Count a step's work, and tell the listener. Steps that are done again after a restart count only once."""
        if self.tokens_read < job.cost.tokens:
            tokens_read = job.cost.tokens if outcome.output else min(job.cost.tokens, outcome.position)
            self.tokens_read = max(self.tokens_read, tokens_read)
        progress = outcome.progress
        last_progress = self.progress.get(job.ticket)
        if progress is None or (last_progress and progress <= last_progress):
            return

        if self.seconds_to_first_step is None:
            self.seconds_to_first_step = self._age()
        last_done, last_total = last_progress or (0, job.cost.steps)
        self.progress[job.ticket] = progress
        self.steps_done += progress[0] - last_done
        self.total_steps += progress[1] - last_total
        if self.listener and self.wants_progress:
            text, logprobs, data = outcome.text, outcome.logprobs, outcome.data
            if text or logprobs or data:
                self.has_streamed = True
                job.can_restart = False
            index = job.ticket - self.tickets.start
            counts = (self.steps_done, self.total_steps)
            self.listener(Progress(self.request_id, *counts, index, text, logprobs, data, self.tokens_read))

    def _age(self) -> float:
        return time.monotonic() - self.admitted_at

    def reason_of_outputs(self) -> FinishReason:
        """The finish reason of a request that has all its outputs: "length" if any was cut short."""
        if any(output.finish_reason == "length" for output in self.outputs.values()):
            return "length"
        return "stop"

    def finish(
        self,
        reason: FinishReason,
        error: OmniError | None,
        settings: Mapping[str, object],
        transforms: tuple[TransformInfo, ...],
    ) -> None:
        """Make the result of an admitted request, and give it to the listener."""
        assert self.prepared is not None
        assert self.listener is not None
        assert self.reservation is not None
        self.result = Result(
            self.request_id,
            reason,
            self.prepared.request,
            steps_done=self.steps_done,
            tokens_read=self.tokens_read,
            settings=dict(settings),
            transforms=transforms,
            timing=Timing(self.seconds_to_start, self.seconds_to_first_step, self._age()),
        )
        if error:
            self.result.error = self._with_index(error)
        if not self.jobs:
            self.result.outputs = [self.outputs[ticket] for ticket in self.tickets]
        self.reservation.end_request()
        self.listener(self.result)

    def _with_index(self, error: OmniError) -> OmniError:
        """A copy of the error that names this request. The original may be shared with other requests."""
        error = copy(error)
        error.index = self.index
        return error
