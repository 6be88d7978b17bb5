"""One call's requests, from validation to their results."""

import secrets
import uuid
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from omni_core.errors import InvalidRequestError, OmniError, describe
from omni_core.request import Request, SeededRequest
from omni_core.result import Output, Progress, Result
from omni_core.runner import Outcome, Prepared, Preparer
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
    has_streamed: bool = False  # then it cannot start over
    tickets: range = range(0)  # one for each output
    jobs: dict[int, Job] = field(default_factory=dict)  # those that have not ended
    outputs: dict[int, Output] = field(default_factory=dict)
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)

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

    def total_progress(self, last: Outcome) -> Progress:
        assert self.prepared is not None
        done, total = map(sum, zip(*self.progress.values(), strict=True))
        unstarted = len(self.tickets) - len(self.progress)
        total += unstarted * self.prepared.cost.steps
        return Progress(self.request_id, done, total, self.tickets.index(last.ticket), last.text, last.logprobs)


def prepare_entry(
    index: int, item: Any, shared: Mapping[str, Any], preparer: Preparer, on_error: OnError, policy: Policy
) -> Entry:
    """Validate a request, a dict of its fields or a text, and fill in what it leaves open, from `shared` first."""
    given = item.get("request_id") if isinstance(item, Mapping) else getattr(item, "request_id", None)
    entry = Entry(index, given if given and isinstance(given, str) else uuid.uuid4().hex)
    try:
        item, platform = preparer.from_text(item) if isinstance(item, str) else item, preparer.platform
        if shared and isinstance(item, preparer.request_type):
            item = {name: getattr(item, name) for name in item.model_fields_set}
        request = preparer.request_type(**{**shared, **item}) if isinstance(item, Mapping) else item
        if not isinstance(request, preparer.request_type):
            raise InvalidRequestError(f"this model takes {preparer.request_type.__name__}, not {type(item).__name__}")
        filled: dict[str, Any] = {"request_id": entry.request_id}
        if isinstance(request, SeededRequest):
            filled["seed"] = secrets.randbelow(2**32) if request.seed is None else request.seed
            if request.generator_device not in ("device", platform.name):  # those need the worker's device
                platform.noise(0, request.generator_device)
        prepared = preparer.prepare(request.model_copy(update=filled))
        policy(prepared.request)
        entry.prepared = prepared
    except Exception as error:
        entry.refuse(error if isinstance(error, OmniError) else InvalidRequestError(describe(error)), on_error)
    return entry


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
