"""The loop of a worker in another process. Messages go from the engine through each stage and back, in order."""

from __future__ import annotations

import gc
import pickle
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from omni_core.errors import DeviceLostError, OmniError, SetupError, describe
from omni_core.executor import Release
from omni_core.executors.messages import Ping, output_not_sent, request_not_sent, smallest_cache
from omni_core.ranks.group import Ranks, set_current_ranks
from omni_core.runner import Batch
from omni_core.startup.registry import Registry
from omni_core.worker import Worker


def run_worker(
    pickled_spec: bytes, threads: int | None, inbox: Connection, outbox: Connection, ranks: Ranks | None = None
) -> None:
    """Load one stage of a model, and answer messages until the engine or a neighbouring stage is gone.

    `pickled_spec` comes from `SupervisedExecutor.pickled_spec`. `threads` is the number for torch, if it is to be set.
    With `ranks`, this worker is their leader, and passes each message on to the followers.
    """
    ranks = ranks or Ranks()
    stage = _start(pickled_spec, threads, ranks)
    with inbox, outbox, suppress(EOFError, OSError):
        while True:
            data = inbox.recv_bytes()
            for follower in ranks.connections if stage.has_started else ():
                follower.send_bytes(data)
            message = _unpickled(data)
            del data  # it may be large
            answer = stage.answer(message)
            del message
            if answer is not None:
                _send(outbox, answer)


def run_follower(pickled_spec: bytes, threads: int | None, ranks: Ranks) -> None:
    """Load a rank other than the first, and do what its leader does, until that is gone. Only the leader answers."""
    stage = _start(pickled_spec, threads, ranks)
    with ranks.connections[0] as leader, suppress(EOFError, OSError):
        while True:
            stage.answer(_unpickled(leader.recv_bytes()))


def _start(pickled_spec: bytes, threads: int | None, ranks: Ranks) -> _Stage:
    set_current_ranks(ranks)
    # What is loaded now stays for good. Collecting it would slow the start, and later every collection.
    gc.disable()
    stage = _Stage(pickled_spec, threads, ranks)
    gc.freeze()
    gc.enable()
    return stage


class _Stage:
    """A worker or, if it failed to load, the error with which it answers the first ping."""

    def __init__(self, pickled_spec: bytes, threads: int | None, ranks: Ranks) -> None:
        Registry()  # its hooks must run before torch is imported
        import torch

        if threads:
            torch.set_num_threads(threads)
        self._ranks = ranks
        self._start_error: OmniError | None = None
        try:
            ranks.together("the end of loading", partial(self._load, pickled_spec), _start_error)
        except Exception as error:
            self._start_error = _start_error(error)
        ranks.is_starting = False

    def _load(self, pickled_spec: bytes) -> None:
        # The hub's library reads the environment as it is imported.
        from omni_core.model_files.hub import resolved_revisions

        self._spec, revisions, start_logging = pickle.loads(pickled_spec)
        if start_logging and self._ranks.index == 0:
            start_logging()
        resolved_revisions.update(revisions)
        self._worker = Worker(self._spec)

    @property
    def has_started(self) -> bool:
        return self._start_error is None

    def answer(self, message: object) -> object:
        """What to pass on to the next stage, or from the last one to the engine. None if there is nothing."""
        if isinstance(message, Ping):
            return self._answer_ping(message)
        if isinstance(message, Batch):
            return self._worker.handle(message)
        if isinstance(message, Release):
            self._worker.handle(message)
            index, count = self._spec.stage
            if index == count - 1:
                return None
        return message  # a release, or the result of a batch that failed at an earlier stage

    def _answer_ping(self, ping: Ping) -> Ping:
        if self._start_error or ping.error:
            return Ping(error=self._start_error or ping.error)
        try:
            self._ranks.together("a ping", self._check_device, _device_loss)
        except Exception as error:
            return Ping(error=_device_loss(error))
        return Ping(smallest_cache(ping.cache_tokens, self._worker.runner.cache_tokens))

    def _check_device(self) -> None:
        self._spec.platform.synchronize(self._spec.device_index)
        self._spec.platform.check_health(self._spec.device_index)


def _start_error(error: Exception) -> OmniError:
    return error if isinstance(error, OmniError) else SetupError(f"the worker cannot start: {describe(error)}")


def _device_loss(error: Exception) -> DeviceLostError:
    return DeviceLostError(describe(error))


def _unpickled(data: bytes) -> object:
    try:
        return pickle.loads(data)
    except Exception as error:  # only a batch holds the caller's objects, such as those of a class in its script
        return request_not_sent(error)


def _send(outbox: Connection, answer: object) -> None:
    try:
        data = pickle.dumps(answer)
    except Exception as error:
        data = pickle.dumps(output_not_sent(error))
    outbox.send_bytes(data)
