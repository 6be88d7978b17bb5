"""A runner knows one family of models. Its preparer stays with the engine; the runner lives in a worker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_core.errors import OmniError
from omni_core.platform import Platform
from omni_core.probe import Probe
from omni_core.request import Request
from omni_core.result import Logprob, Output
from omni_core.scheduler import Cost
from omni_core.settings import Settings


@dataclass(frozen=True)
class Prepared:
    request: Any  # with its defaults filled in
    cost: Cost  # of one output
    payload: Any = None  # whatever else the runner needs


@dataclass(frozen=True)
class Work:
    ticket: int
    position: int
    start: Prepared | None = None  # at position 0. The request has n=1, and this output's seed.
    span: int = 1  # tokens that this step may take
    carry: Any = None  # from its last outcome


@dataclass(frozen=True)
class Batch:
    work: tuple[Work, ...]


@dataclass(frozen=True)
class StageOutput(Batch):
    """A batch on its way from one stage of a pipeline to the next."""

    activations: Any


@dataclass(frozen=True)
class Outcome:
    """What a step did for one ticket. With `output` or `error`, the ticket has ended."""

    ticket: int
    position: int  # where its next step begins
    progress: tuple[int, int] | None = None  # done, total
    output: Output | None = None
    error: OmniError | None = None
    text: str = ""  # what this step adds to a stream
    logprobs: tuple[Logprob, ...] = ()
    carry: Any = None  # what every stage needs for the next step, such as the sampled token


class Preparer(ABC):
    """Holds no weights."""

    request_type: type[Request]
    max_num_seqs = 8  # unless the user sets it
    max_num_batched_tokens: int | None = None  # the same
    platform: Platform  # set by the engine, as is the next
    cache_tokens: int | None = None  # what the runner's cache holds
    thread_safe = False  # if True, several threads may be in `prepare` at once, so a large input delays no other

    def from_text(self, text: str) -> dict[str, Any]:
        """The fields that a bare string stands for."""
        return {"prompt": text}

    def memory_needed(self, request: Any) -> int:
        """The host bytes that `prepare` will add to the request and keep, such as for decoded pictures.

        The engine asks before it calls `prepare`, to keep the queue within `max_waiting_queue_bytes`. So it must be
        cheap, and an estimate will do.
        """
        return 0

    def check_limits(self, request: Any) -> None:  # noqa: B027
        """Raise if the request is over a limit of whoever runs the engine, such as a server's largest picture.

        The engine replaces this method, and calls it on every prepared request. A preparer may call it earlier, with
        the sizes filled in, to have a request refused before costly work.
        """

    @abstractmethod
    def prepare(self, request: Any) -> Prepared:
        """Validate a request, whose seed is set, or raise `InvalidRequestError` saying what would do."""


class Runner(ABC):
    cache_tokens: int | None = None  # the scheduler keeps the running jobs' `Cost.cache_tokens` within it

    @abstractmethod
    def step(self, batch: Batch) -> list[Outcome] | StageOutput:
        """Advance each ticket by one step: an outcome for each, or activations for the next stage.

        If this or a later stage raises, the tickets come again at the same position, in smaller
        batches. Their noise and caches must then be as they were at that position.
        """

    @abstractmethod
    def release(self, ticket: int) -> None:
        """Free all that is held for a ticket, which may be unknown."""


@dataclass(frozen=True)
class RunnerSpec:
    """All that a worker needs to build its runner. It pickles."""

    family: "RunnerFamily"
    model: str
    settings: Settings
    platform: Platform
    device_index: int = 0
    stage: tuple[int, int] = (0, 1)  # index, count
    probes: tuple[Probe, ...] = ()
    cache_tokens: int | None = None  # what a worker that is started again must hold, as requests were admitted for it


class RunnerFamily(ABC):
    """What a plugin registers. Keep its module light, and import the model library in the methods."""

    name: str
    priority = 0  # the highest that serves a model gets it

    @abstractmethod
    def serves(self, model: str) -> bool: ...

    @abstractmethod
    def preparer(self, model: str, settings: Settings) -> Preparer: ...

    @abstractmethod
    def runner(self, spec: RunnerSpec) -> Runner: ...

    def extra_files(self, settings: Settings) -> list[Path]:
        """The local files or folders, other than the model's own, that a worker loads, such as LoRA adapters.

        A lost worker is not started again if they have changed.
        """
        return []
