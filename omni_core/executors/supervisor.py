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

from omni_core.errors import DeviceLostError, EngineDeadError, SetupError, describe
from omni_core.executor import BatchResult, Executor, Release, ReplicaObserver
from omni_core.executors.messages import Ping, output_not_sent, request_not_sent, send, smallest_cache
from omni_core.model_files.hub import resolved_revisions
from omni_core.model_files.integrity import FileSnapshot
from omni_core.runner import Batch, RunnerSpec
from omni_core.startup.logs import log_setup_for_worker

_TICK_SECONDS = 0.2  # how often a replica is checked while no answer comes
_PING_SECONDS = 1.0  # how long a replica may be idle before it is pinged
_PING_TIMEOUT = 60.0  # for the answer to a ping, unless `step_timeout` is shorter
_ATTEMPTS = 3  # to start each replica again, before an engine that has none left fails its requests
_LONGEST_RETRY_PAUSE = 30
# These two apply without a `worker_start_timeout`. A first start may have to download the model.
_FIRST_START_SECONDS = 7200.0
_SHORTEST_RESTART_SECONDS = 30.0
_log = logging.getLogger("omni_core")


@dataclass
class ReplicaHandle:
    """The running stages of one replica, as `SupervisedExecutor.launch` returns them."""

    first: Connection  # leads to the first stage
    last: Connection  # comes from the last stage
    stop: Callable[[], None]  # ends all the stages now; it may be called more than once
    exit_reason: Callable[[], str | None]  # says how a stage ended, or gives None while all are running

    def close(self) -> None:
        self.stop()
        self.first.close()
        self.last.close()


@dataclass
class _Channel:
    """The messages that are on their way to one replica, and the answers that are expected from it."""

    # Each message comes with the future for its answer, if it is a batch. None ends the sending thread.
    outgoing: SimpleQueue[tuple[object, Future[BatchResult] | None] | None] = field(default_factory=SimpleQueue)
    expected: deque[Future[BatchResult] | None] = field(default_factory=deque)  # in order; None stands for a ping
    quiet_since: float = field(default_factory=time.monotonic)  # the last answer, or the end of an idle time

    def post(self, message: Batch | Ping, answer: Future[BatchResult] | None) -> None:
        if not self.expected:
            self.quiet_since = time.monotonic()
        self.expected.append(answer)
        self.outgoing.put((message, answer))


class SupervisedExecutor(Executor):
    """An executor whose workers are other processes, which it watches and restarts. A subclass writes `launch`.

    Each replica has a thread that reads its answers, and one that sends it messages.
    """

    def __init__(self, spec: RunnerSpec, observer: ReplicaObserver) -> None:
        self.observer = observer
        self.spec = spec
        self.replicas = spec.settings.data_parallel_size
        self.depth = spec.settings.pipeline_parallel_size
        self.closed = threading.Event()
        self._lock = threading.Lock()  # guards the channels
        self._channels: dict[int, _Channel] = {}  # of the replicas that are up
        self._failed_starts = [0] * self.replicas
        self._files = FileSnapshot([Path(spec.model), *spec.extra_files])
        self._start_timeout = spec.settings.worker_start_timeout or _FIRST_START_SECONDS

        began = time.monotonic()
        handles = self._start_all()
        if not spec.settings.worker_start_timeout:
            self._start_timeout = max(3 * (time.monotonic() - began), _SHORTEST_RESTART_SECONDS)

        self._threads = [_start_thread(self._files.hash_contents, self.closed)]
        for replica, handle in enumerate(handles):
            self._channels[replica] = _Channel()
            self._threads.append(_start_thread(self._supervise, replica, handle))

    @abstractmethod
    def launch(self, replica: int) -> ReplicaHandle:
        """Start `run_worker` for each stage, with its outbox joined to the next one's inbox, and return at once."""

    def pickled_spec(self, stage: int, device_index: int, rank: int = 0) -> bytes:
        """The first argument of `run_worker`, for one stage on one device."""
        spec = replace(
            self.spec, stage=(stage, self.depth), rank=rank, device_index=device_index, cache_tokens=self.cache_tokens
        )
        try:
            return pickle.dumps((spec, dict(resolved_revisions), log_setup_for_worker()))
        except Exception as error:
            message = f"a plugin, a probe or a transform cannot be sent to a worker: {describe(error)}"
            raise SetupError(message) from None

    def submit(self, replica: int, batch: Batch) -> Future[BatchResult]:
        answer: Future[BatchResult] = Future()
        with self._lock:
            channel = self._channels.get(replica)
            if channel:  # otherwise the replica has just been lost, and the observer is about to hear of it
                channel.post(batch, answer)
        return answer

    def release(self, replica: int, message: Release) -> None:
        channel = self._channels.get(replica)
        if channel:
            channel.outgoing.put((message, None))

    def close(self) -> None:
        self.closed.set()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    # Starting

    def _start_all(self) -> list[ReplicaHandle]:
        """Start the replicas side by side. If one fails, stop the others."""
        with ThreadPoolExecutor(self.replicas) as pool:
            starts = [pool.submit(self._start, replica) for replica in range(self.replicas)]
            try:
                started = [start.result() for start in starts]
            except BaseException:
                self.closed.set()
                for start in starts:
                    if not start.exception():
                        handle, _ = start.result()
                        handle.close()
                raise
        self.cache_tokens = smallest_cache(*(size for _, size in started))
        return [handle for handle, _ in started]

    def _start(self, replica: int) -> tuple[ReplicaHandle, int | None]:
        """Launch a replica and wait until it has loaded. Return its handle and the size of its KV cache."""
        handle = self.launch(replica)
        try:
            ping = self._wait_until_loaded(handle)
            if ping.error:
                raise ping.error
        except BaseException:
            handle.close()
            raise
        return handle, ping.cache_tokens

    def _wait_until_loaded(self, handle: ReplicaHandle) -> Ping:
        timeout = self._start_timeout
        deadline = time.monotonic() + timeout
        with suppress(OSError):  # if the worker has died already, `_receive` says how
            send(handle.first, Ping())
        while True:
            answer = _receive(handle)
            if isinstance(answer, Ping):
                return answer
            if answer is not None and answer.error:
                raise answer.error
            if self.closed.is_set():
                raise EngineDeadError("the engine is closed")
            if time.monotonic() > deadline:
                if not self.spec.settings.worker_start_timeout:
                    self._start_timeout = 2 * timeout  # it may only be slow, as when the weights have left the cache
                raise SetupError(f"the worker did not start within {timeout:.0f} s (worker_start_timeout)")

    # Watching

    def _supervise(self, replica: int, handle: ReplicaHandle | None) -> None:
        """Serve a replica, and start it again each time that it is lost, until the executor closes."""
        while handle:
            channel = self._channels[replica]
            sender = _start_thread(self._send_messages, channel, handle.first)
            try:
                self._read_answers(handle, channel)
                return
            except Exception as error:
                with self._lock:
                    del self._channels[replica]
                _log.warning(
                    "replica %d of %s is lost, and starts again: %s", replica, self.spec.model, describe(error)
                )
                self.observer(replica, DeviceLostError(describe(error)))
            finally:
                channel.outgoing.put(None)
                handle.stop()  # this unblocks the sender, which must end before its connection is closed
                sender.join(5)
                handle.close()
            handle = self._restart(replica)

    def _send_messages(self, channel: _Channel, connection: Connection) -> None:
        """Send a channel's messages. This has a thread of its own, because a busy worker does not read."""
        with suppress(OSError):
            for message, answer in iter(channel.outgoing.get, None):
                try:
                    data = pickle.dumps(message, protocol=5)  # it copies arrays once less
                except Exception as error:
                    # The batch fails like any other, so the engine finds the request that is at fault.
                    assert answer is not None
                    with self._lock:
                        channel.expected.remove(answer)
                    answer.set_result(request_not_sent(error))
                    continue
                connection.send_bytes(data)
                del data  # it may be large, and the next message far off

    def _read_answers(self, handle: ReplicaHandle, channel: _Channel) -> None:
        """Pass each answer to its future. Return when the executor closes, and raise when the replica is lost."""
        while not self.closed.is_set():
            answer = _receive(handle)
            if answer is None:
                self._check_silence(channel)
                continue
            if isinstance(answer.error, DeviceLostError):
                raise answer.error
            with self._lock:
                future = channel.expected.popleft()
                channel.quiet_since = time.monotonic()
            if future and isinstance(answer, BatchResult):
                future.set_result(answer)

    def _check_silence(self, channel: _Channel) -> None:
        """Ping a replica that is idle, and raise if one that owes an answer has been silent for too long."""
        step_timeout = self.spec.settings.step_timeout
        with self._lock:
            silence = time.monotonic() - channel.quiet_since
            if not channel.expected:
                if silence > _PING_SECONDS:
                    channel.post(Ping(), None)
            elif step_timeout and silence > step_timeout:
                raise DeviceLostError(f"the worker did not answer within step_timeout, {step_timeout:g} s")
            elif channel.expected[0] is None and silence > _PING_TIMEOUT:
                raise DeviceLostError(f"the idle worker did not answer within {_PING_TIMEOUT:g} s")

    # Restarting

    def _restart(self, replica: int) -> ReplicaHandle | None:
        """Start a lost replica. This keeps trying, as a node or a device may come back, until the executor closes."""
        while True:
            pause = min(2 ** self._failed_starts[replica] - 1, _LONGEST_RETRY_PAUSE)
            if self.closed.wait(pause):
                return None
            try:
                handle = self._start_on_same_files(replica)
            except Exception as error:
                self._failed_starts[replica] += 1
                _log.warning("replica %d of %s did not start: %s", replica, self.spec.model, describe(error))
                if min(self._failed_starts) >= _ATTEMPTS:
                    self.observer(replica, EngineDeadError(f"no worker can be started: {describe(error)}"))
                continue
            self._failed_starts[replica] = 0
            self._channels[replica] = _Channel()
            self.observer(replica, None)
            return handle

    def _start_on_same_files(self, replica: int) -> ReplicaHandle:
        self._files.check(self.closed)
        handle, _ = self._start(replica)
        try:
            self._files.check(self.closed)  # they may have changed while it loaded
        except BaseException:
            handle.close()
            raise
        return handle


def _receive(handle: ReplicaHandle) -> BatchResult | Ping | None:
    """The replica's next answer, or None if none comes within a tick. Raises `DeviceLostError` if a stage has died."""
    try:
        if handle.last.poll(_TICK_SECONDS):
            return _unpickle_answer(handle.last.recv_bytes())
        reason = handle.exit_reason()
    except (EOFError, OSError):
        time.sleep(0.05)  # for its exit status
        reason = handle.exit_reason() or "it closed its connection"
    if reason:
        raise DeviceLostError(f"the worker died: {reason}")
    return None


def _unpickle_answer(data: bytes) -> BatchResult | Ping:
    try:
        return pickle.loads(data)
    except Exception as error:  # only the result of a batch holds a plugin's objects
        return output_not_sent(error)


def _start_thread(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"omni-{work.__name__.strip('_')}", daemon=True)
    thread.start()
    return thread
