"""One worker on a thread of the caller's process."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from omni_core.errors import SetupError
from omni_core.executor import BatchResult, Executor, Release, ReplicaObserver
from omni_core.executors.process import device_of_worker
from omni_core.ranks.group import current_ranks
from omni_core.runner import Batch, RunnerSpec
from omni_core.settings import Settings
from omni_core.worker import Worker

_NEED_OTHER_PROCESSES = ("data_parallel_size", "pipeline_parallel_size", "step_timeout", "worker_start_timeout")


class InlineExecutor(Executor):
    """Runs the worker on its own thread, so that Ctrl-C never lands in the middle of a step."""

    name = "inline"

    def __init__(self, spec: RunnerSpec, observer: ReplicaObserver) -> None:
        for name in _NEED_OTHER_PROCESSES:
            if getattr(spec.settings, name) != Settings.model_fields[name].default:
                raise SetupError(f"{name} needs distributed_executor_backend 'process' or 'ray'")
        ranks = current_ranks()
        if ranks.count > 1:  # this process is one of `local_ranks`
            spec = replace(spec, rank=ranks.index, device_index=device_of_worker(spec, ranks.index))
        # Each message comes with the future for its answer. None ends the thread.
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
            worker = current_ranks().together("the end of loading", partial(Worker, spec), spec.platform.core_error)
            self.cache_tokens = worker.runner.cache_tokens
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)

        for message, answer in iter(self._inbox.get, None):
            try:
                answer.set_result(worker.handle(message))
            except BaseException as error:
                answer.set_exception(error)

    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        answer: Future[BatchResult] = Future()
        self._inbox.put((batch, answer))
        return answer

    def release(self, replica: int, message: Release) -> None:
        self._inbox.put((message, Future()))

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()
