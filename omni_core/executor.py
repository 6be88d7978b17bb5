"""An executor knows where the workers live, and carries picklable messages to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from omni_core.errors import OmniError
from omni_core.runner import Batch, Outcome, RunnerSpec

# Tells the engine what has become of a replica. Hold no lock when you call it.
# - With a `DeviceLostError`, the replica has lost its state and its batches in flight, and is being restarted.
# - With None, it is ready again.
# - With an `EngineDeadError`, no replica can be started, so requests fail until one is ready.
ReplicaObserver = Callable[[int, OmniError | None], None]


@dataclass(frozen=True)
class Release:
    """Tells a worker that these jobs have ended, so that it frees what it holds for them."""

    tickets: tuple[int, ...]
    keep_state: bool = False  # the jobs are only suspended, so just their part of the KV cache is freed


@dataclass(frozen=True)
class BatchResult:
    """The answer to a batch: an outcome for each job, or one error for the batch as a whole."""

    outcomes: tuple[Outcome, ...] = ()
    error: OmniError | None = None


class Executor(ABC):
    """Starts a `Worker` for each stage of each replica, and passes messages to `Worker.handle`.

    A replica is one whole copy of the model. Each of its stages must get its messages in the order of sending.
    """

    name: str  # the value of `distributed_executor_backend` that selects it
    replicas = 1
    depth = 1  # how many batches one replica can have in flight
    cache_tokens: int | None = None  # the smallest `Runner.cache_tokens` among the workers
    is_local = True  # whether the workers' devices are this machine's
    starts_ranks = False  # whether it can run a stage on several workers

    @abstractmethod
    def __init__(self, spec: RunnerSpec, observer: ReplicaObserver) -> None:
        """Start the workers, and return when they are ready. Call `observer` whenever one is lost or restarted."""

    @abstractmethod
    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        """Send a batch to a replica, and return at once. An exception on the future ends the engine for good."""

    @abstractmethod
    def release(self, replica: int, message: Release) -> None:
        """Send the message to every stage of a replica, without waiting."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. This may be called more than once."""
