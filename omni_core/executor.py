"""An executor knows where the workers live, and carries picklable messages to them."""

import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from omni_core.errors import OmniError, SetupError
from omni_core.runner import Batch, Outcome, RunnerSpec


@dataclass(frozen=True)
class Release:
    tickets: tuple[int, ...]


@dataclass(frozen=True)
class BatchResult:
    outcomes: tuple[Outcome, ...] = ()
    error: OmniError | None = None  # of the batch as a whole


class Executor(ABC):
    """Each stage of a replica must get its messages in the order in which they were sent."""

    name: str
    replicas = 1
    depth = 1  # batches that one replica can have in flight
    cache_tokens: int | None = None  # the least of its runners'
    is_local = True  # whether the workers' devices are this machine's

    @abstractmethod
    def __init__(self, spec: RunnerSpec) -> None:
        """Start the workers, and return when they are ready."""

    def observer(self, replica: int, error: OmniError | None) -> None:  # noqa: B027
        """The engine replaces this. Call it, holding no lock, if you start lost workers again.

        `DeviceLostError`: the replica's state and its batches in flight are gone. None: it is back.
        `EngineDeadError`: no replica can be started, so requests fail until one is back.
        """

    @abstractmethod
    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        """Return at once. An exception on the future means that the worker is lost for good."""

    @abstractmethod
    def release(self, replica: int, message: Release) -> None:
        """Send the message to every stage, without waiting."""

    @abstractmethod
    def close(self) -> None: ...


class InlineExecutor(Executor):
    """One worker, on a thread of this process: Ctrl-C never lands in the middle of a step."""

    name = "inline"

    def __init__(self, spec: RunnerSpec) -> None:
        for name in ("data_parallel_size", "pipeline_parallel_size", "step_timeout", "worker_start_timeout"):
            if getattr(spec.settings, name) != type(spec.settings).model_fields[name].default:
                raise SetupError(f"{name} needs distributed_executor_backend 'process' or 'ray'")
        self._inbox: SimpleQueue[tuple[Batch | Release, Future[Any]] | None] = SimpleQueue()
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._work, args=(spec, ready), name="omni-worker", daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._inbox.put(None)
            raise

    def _work(self, spec: RunnerSpec, ready: Future[None]) -> None:
        try:
            from omni_core.worker import Worker

            worker = Worker(spec)
            self.cache_tokens = worker.runner.cache_tokens
        except BaseException as error:
            return ready.set_exception(error)
        ready.set_result(None)
        for message, future in iter(self._inbox.get, None):
            try:
                future.set_result(worker.handle(message))
            except BaseException as error:
                future.set_exception(error)

    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        future: Future[BatchResult] = Future()
        self._inbox.put((batch, future))
        return future

    def release(self, replica: int, message: Release) -> None:
        self._inbox.put((message, Future()))

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()
