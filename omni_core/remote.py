"""Supervises workers in other processes: notices one that is dead, lost or stuck, and starts another."""

import logging
import pickle
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from omni_core.checkpoint_files import FileSnapshot
from omni_core.errors import DeviceLostError, EngineDeadError, SetupError, describe
from omni_core.executor import BatchResult, Executor, Release
from omni_core.models import resolved_revisions
from omni_core.runner import Batch, RunnerSpec
from omni_core.stage import Ping, cannot_send_output, cannot_send_request, send

_TICK_SECONDS, _PING_SECONDS = 0.2, 1.0
_PING_TIMEOUT = 60.0  # with no `step_timeout`
_ATTEMPTS = 3  # to start each replica again, before an engine that has none left fails its requests
# With no `worker_start_timeout`. A first start may have to download the model.
_FIRST_START_SECONDS = 7200.0
_SHORTEST_RESTART_SECONDS = 30.0
_log = logging.getLogger("omni_core")


@dataclass
class Chain:
    """The running stages of one replica."""

    first: Connection
    last: Connection
    stop: Callable[[], None]  # ends them now
    obituary: Callable[[], str | None]  # how one of them ended, if one has


@dataclass
class _Line:
    """What is on its way to and from a chain."""

    outgoing: SimpleQueue[Any] = field(default_factory=SimpleQueue)  # each message, with the future of its answer
    expected: deque[Future[BatchResult] | None] = field(default_factory=deque)  # None for a ping
    since: float = field(default_factory=time.monotonic)  # the last answer, or the end of an idle time

    def post(self, message: Any, answer: Future[BatchResult] | None) -> None:
        if not self.expected:
            self.since = time.monotonic()
        self.expected.append(answer)
        self.outgoing.put((message, answer))


class RemoteExecutor(Executor):
    """Write `launch`. A thread for each replica does the rest."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.spec, self.replicas, self.depth = (
            spec,
            spec.settings.data_parallel_size,
            spec.settings.pipeline_parallel_size,
        )
        self._lock, self.closed = threading.Lock(), threading.Event()
        self._lines: dict[int, _Line] = {}  # of the replicas that serve
        self._failed_starts = [0] * self.replicas
        self._threads: list[threading.Thread] = []
        self._files = FileSnapshot([Path(spec.model), *spec.family.extra_files(spec.settings)])
        self._start_limit = spec.settings.worker_start_timeout or _FIRST_START_SECONDS
        began = time.monotonic()
        with ThreadPoolExecutor(self.replicas) as pool:
            starts = [pool.submit(self._start, replica) for replica in range(self.replicas)]
            try:
                self.cache_tokens = min(filter(None, (start.result()[1] for start in starts)), default=None)
            except BaseException:
                self.closed.set()
                for start in starts:
                    if not start.exception():
                        _end(start.result()[0])
                raise
        usual_limit = max(3 * (time.monotonic() - began), _SHORTEST_RESTART_SECONDS)
        self._start_limit = spec.settings.worker_start_timeout or usual_limit
        self._threads.append(_run_thread(self._files.hash_contents, self.closed))
        for replica, start in enumerate(starts):
            self._lines[replica] = _Line()
            self._threads.append(_run_thread(self._supervise, replica, start.result()[0]))

    @abstractmethod
    def launch(self, replica: int) -> Chain:
        """Start each stage on `omni_core.stage.serve`, with its outbox joined to the next one's inbox."""

    def pickled_spec(self, stage: int, device_index: int) -> bytes:
        try:
            place: Any = {"stage": (stage, self.depth), "device_index": device_index}
            spec = replace(self.spec, **place, cache_tokens=self.cache_tokens)
            return pickle.dumps((spec, dict(resolved_revisions)))
        except Exception as error:
            raise SetupError(f"a plugin or a probe cannot be sent to a worker: {describe(error)}") from None

    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        future: Future[BatchResult] = Future()  # if the replica has just been lost, the observer is about to hear
        with self._lock:
            if line := self._lines.get(replica):
                line.post(batch, future)
        return future

    def release(self, replica: int, message: Release) -> None:
        if line := self._lines.get(replica):
            line.outgoing.put((message, None))

    def close(self) -> None:
        self.closed.set()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, replica: int) -> tuple[Chain, int | None]:
        chain = self.launch(replica)
        limit = self._start_limit
        deadline = time.monotonic() + limit
        try:
            with suppress(OSError):  # what became of it is found out below
                send(chain.first, Ping())
            while (ready := _receive(chain)) is None:
                if self.closed.is_set():
                    raise EngineDeadError("the engine is closed")
                if time.monotonic() > deadline:
                    if not self.spec.settings.worker_start_timeout:
                        self._start_limit = 2 * limit  # it may only be slow, as when the weights have left the cache
                    raise SetupError(f"the worker did not start within {limit:.0f} s (worker_start_timeout)")
            if ready.error:
                raise ready.error
            return chain, ready.cache_tokens
        except BaseException:
            _end(chain)
            raise

    def _supervise(self, replica: int, chain: Chain | None) -> None:
        while chain:
            line = self._lines[replica]
            sender = _run_thread(self._forward, line, chain.first)
            try:
                return self._listen(chain, line)
            except Exception as error:
                with self._lock:
                    del self._lines[replica]
                _log.warning("replica %d is lost, and starts again: %s", replica, describe(error))
                self.observer(replica, DeviceLostError(describe(error)))
            finally:
                line.outgoing.put(None)
                chain.stop()
                sender.join(5)
                _end(chain)
            chain = self._restart(replica)

    def _forward(self, line: _Line, connection: Connection) -> None:
        """Send the line's messages. This has a thread of its own, as a busy worker does not read."""
        with suppress(OSError):
            for message, answer in iter(line.outgoing.get, None):
                try:
                    data = pickle.dumps(message)
                except Exception as error:  # the batch fails like any other, so the engine finds the request at fault
                    with self._lock:
                        line.expected.remove(answer)
                    answer.set_result(BatchResult(error=cannot_send_request(error)))
                    continue
                connection.send_bytes(data)

    def _listen(self, chain: Chain, line: _Line) -> None:
        """Until the executor closes, or with an exception, until the replica is lost."""
        while not self.closed.is_set():
            if (answer := _receive(chain)) is not None:
                if isinstance(answer.error, DeviceLostError):
                    raise answer.error
                with self._lock:
                    future, line.since = line.expected.popleft(), time.monotonic()
                if future:
                    future.set_result(answer)
                continue
            with self._lock:
                waited, limit = time.monotonic() - line.since, self.spec.settings.step_timeout
                if not line.expected and waited > _PING_SECONDS:
                    line.post(Ping(), None)
                elif line.expected and limit and waited > limit:
                    raise DeviceLostError(f"the worker did not answer within step_timeout, {limit:g} s")
                elif line.expected and line.expected[0] is None and waited > _PING_TIMEOUT:
                    raise DeviceLostError(f"the idle worker did not answer within {_PING_TIMEOUT:g} s")

    def _restart(self, replica: int) -> Chain | None:
        """It keeps trying until the executor closes: a node or a device may come back."""
        while not self.closed.wait(min(2 ** self._failed_starts[replica] - 1, 30)):
            try:
                chain = self._start_on_same_files(replica)
            except Exception as error:
                self._failed_starts[replica] += 1
                _log.warning("replica %d did not start: %s", replica, describe(error))
                if min(self._failed_starts) >= _ATTEMPTS:
                    self.observer(replica, EngineDeadError(f"no worker can be started: {describe(error)}"))
                continue
            self._failed_starts[replica], self._lines[replica] = 0, _Line()
            self.observer(replica, None)
            return chain
        return None

    def _start_on_same_files(self, replica: int) -> Chain:
        self._files.check(self.closed)
        chain, _ = self._start(replica)
        try:
            self._files.check(self.closed)  # they may have changed while it loaded
        except BaseException:
            _end(chain)
            raise
        return chain


def _receive(chain: Chain) -> Any:
    """None if nothing came for a tick."""
    try:
        if chain.last.poll(_TICK_SECONDS):
            return _unpickle_answer(chain.last.recv_bytes())
        ended = chain.obituary()
    except (EOFError, OSError):
        time.sleep(0.05)  # for its exit status
        ended = chain.obituary() or "it closed its connection"
    if ended:
        raise DeviceLostError(f"the worker died: {ended}")
    return None


def _unpickle_answer(data: bytes) -> BatchResult | Ping:
    try:
        return pickle.loads(data)
    except Exception as error:  # only the result of a batch holds objects of a plugin's
        return BatchResult(error=cannot_send_output(error))


def _end(chain: Chain) -> None:
    chain.stop()
    chain.first.close()
    chain.last.close()


def _run_thread(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"omni-{work.__name__.strip('_')}", daemon=True)
    thread.start()
    return thread
