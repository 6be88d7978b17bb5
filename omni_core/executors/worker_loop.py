"""The loop of a worker in another process. Messages go from the engine through each stage and back, in order."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from omni_core.errors import DeviceLostError, OmniError, SetupError, describe
from omni_core.executor import Release
from omni_core.executors.messages import Ping, output_not_sent, request_not_sent, smallest_cache
from omni_core.runner import Batch
from omni_core.startup.registry import Registry
from omni_core.worker import Worker


def run_worker(pickled_spec: bytes, threads: int | None, inbox: Connection, outbox: Connection) -> None:
    """Load one stage of a model, and answer messages until the engine or a neighbouring stage is gone.

    `pickled_spec` comes from `SupervisedExecutor.pickled_spec`. `threads` is the number for torch, if it is to be set.
    """
    # What is loaded now stays for good. Collecting it would slow the start, and later every collection.
    gc.disable()
    stage = _Stage(pickled_spec, threads)
    gc.freeze()
    gc.enable()

    with inbox, outbox, suppress(EOFError, OSError):
        while True:
            answer = stage.answer(_receive(inbox))
            if answer is not None:
                _send(outbox, answer)


class _Stage:
    """A worker or, if it failed to load, the error with which it answers the first ping."""

    def __init__(self, pickled_spec: bytes, threads: int | None) -> None:
        Registry()  # its hooks must run before torch is imported
        import torch

        from omni_core.model_files.hub import (
            resolved_revisions,  # the hub's library reads the environment as it is imported
        )

        if threads:
            torch.set_num_threads(threads)
        self._start_error: OmniError | None = None
        try:
            self._spec, revisions, start_logging = pickle.loads(pickled_spec)
            if start_logging:
                start_logging()
            resolved_revisions.update(revisions)
            self._worker = Worker(self._spec)
        except OmniError as error:
            self._start_error = error
        except Exception as error:
            self._start_error = SetupError(f"the worker cannot start: {describe(error)}")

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
            self._spec.platform.synchronize(self._spec.device_index)
            self._spec.platform.check_health(self._spec.device_index)
        except Exception as error:
            return Ping(error=DeviceLostError(describe(error)))
        return Ping(smallest_cache(ping.cache_tokens, self._worker.runner.cache_tokens))


def _receive(inbox: Connection) -> object:
    data = inbox.recv_bytes()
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


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes again, so this returns when the parent is gone
    os._exit(1)


def main() -> None:
    """The entry point of a `ProcessExecutor`'s child, which gets its arguments on standard input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals the whole group, and the parent drains
    sys.path[:], spec, threads, inbox, outbox = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_worker(spec, threads, Connection(inbox), Connection(outbox))
    os._exit(0)
