"""One call's requests as the engine keeps them, the forms that its inputs may take, and its results."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from omni_core.errors import OmniError
from omni_core.queue_memory import Reservation
from omni_core.request import Request, SeededRequest
from omni_core.result import Output, Progress, Result
from omni_core.runner import Outcome, Prepared
from omni_core.scheduler import Job

OnError = Literal["raise", "return"]
Policy = Callable[[Any], None]
Listener = Callable[[Progress | Result], None]


@dataclass(eq=False)
class Entry:
    """One request, as the engine keeps it."""

    index: int  # in its call
    request_id: str
    prepared: Prepared | None = None
    result: Result | None = None
    listener: Listener | None = None
    wants_progress: bool = False
    reservation: Reservation | None = None  # of its call
    has_streamed: bool = False  # then it cannot start over
    tickets: range = range(0)  # one for each output
    jobs: dict[int, Job] = field(default_factory=dict)  # those that have not ended
    outputs: dict[int, Output] = field(default_factory=dict)
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)  # as last sent to the listener
    steps_done: dict[int, int] = field(default_factory=dict)
    tokens_read: int = 0

    def refuse(self, error: OmniError, on_error: OnError) -> None:
        error = copy(error)
        error.index = self.index
        if on_error == "raise":
            raise error from None
        self.result = Result(self.request_id, "rejected", error=error)

    def start(self, ticket: int) -> Prepared:
        """What the runner gets for one output."""
        assert self.prepared is not None
        request = self.prepared.request
        if isinstance(request, SeededRequest) and request.seed is not None:
            request = request.model_copy(update={"n": 1, "seed": request.seed + self.tickets.index(ticket)})
        return replace(self.prepared, request=request)

    def note_work(self, job: Job, outcome: Outcome) -> None:
        """Work that is done again after a restart counts once."""
        read = job.cost.tokens if outcome.output else min(job.cost.tokens, outcome.position)
        self.tokens_read = max(self.tokens_read, read)
        if outcome.progress:
            self.steps_done[job.ticket] = max(self.steps_done.get(job.ticket, 0), outcome.progress[0])

    def total_progress(self, last: Outcome) -> Progress:
        assert self.prepared is not None
        done, total = map(sum, zip(*self.progress.values(), strict=True))
        unstarted = len(self.tickets) - len(self.progress)
        total += unstarted * self.prepared.cost.steps
        return Progress(self.request_id, done, total, self.tickets.index(last.ticket), last.text, last.logprobs)


def as_list(requests: Any) -> list[Any]:
    single = isinstance(requests, Request | Mapping | str) or not isinstance(requests, Iterable)
    return [requests] if single else list(requests)


def as_conversations(inputs: Any) -> list[Any]:
    """A list of messages is one conversation, wherever it stands."""
    items = as_list(inputs)
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        items = [items]
    return [{"messages": item} if isinstance(item, list | tuple) else item for item in items]


def as_texts(inputs: Any) -> list[Any]:
    """A list of token ids is one text, wherever it stands."""
    items = as_list(inputs)
    if items and all(isinstance(item, int) for item in items):
        items = [items]
    return [{"input": item} if isinstance(item, list | tuple) else item for item in items]


def collect(entries: list[Entry], on_error: OnError) -> list[Result]:
    """The results in input order, or the first failure with all the results on it."""
    results = [entry.result for entry in entries if entry.result]
    failure = next((result.error for result in results if result.error), None)
    if failure and on_error == "raise":
        failure = copy(failure)
        failure.results = results
        raise failure
    return results
