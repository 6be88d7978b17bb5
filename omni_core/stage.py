"""The loop of a worker in another process. Messages go from the engine through each stage and back, in order."""

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from omni_core.errors import DeviceLostError, GenerationError, InvalidRequestError, OmniError, SetupError, describe
from omni_core.registry import Registry


@dataclass(frozen=True)
class Ping:
    """Asks each stage whether its device works. The first one comes back when all have loaded."""

    cache_tokens: int | None = None  # the least so far
    error: OmniError | None = None


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))  # `Connection.send` would put tensors in shared memory


def cannot_send_request(error: Exception) -> OmniError:
    return InvalidRequestError(f"the request holds a value that cannot be sent to a worker: {describe(error)}")


def cannot_send_output(error: Exception) -> OmniError:
    return GenerationError(f"the output holds a value that cannot be sent back from a worker: {describe(error)}")


def serve(pickled_spec: bytes, threads: int | None, inbox: Connection, outbox: Connection) -> None:
    """Until the engine or a neighbour is gone."""
    gc.disable()  # what is loaded now stays, so collecting it would only slow the start, and later every collection
    Registry()  # its hooks come before torch
    import torch

    from omni_core.executor import BatchResult, Release
    from omni_core.models import resolved_revisions
    from omni_core.runner import Batch
    from omni_core.worker import Worker

    if threads:
        torch.set_num_threads(threads)
    worker: Any = None
    try:
        spec, revisions = pickle.loads(pickled_spec)
        resolved_revisions.update(revisions)
        worker, failure = Worker(spec), None
    except Exception as error:
        failure = error if isinstance(error, OmniError) else SetupError(f"the worker cannot start: {describe(error)}")
    gc.freeze()
    gc.enable()
    with inbox, outbox, suppress(EOFError, OSError):
        while True:
            data = inbox.recv_bytes()
            try:
                message = pickle.loads(data)
            except Exception as error:  # only a batch holds objects of the caller's, such as of a class in its script
                message = BatchResult(error=cannot_send_request(error))
            del data
            if isinstance(message, Ping):
                message = Ping(error=cause) if (cause := failure or message.error) else _pinged(worker, spec, message)
            elif isinstance(message, Batch):
                message = worker.handle(message)
            elif isinstance(message, Release):
                worker.handle(message)
                if spec.stage[0] + 1 == spec.stage[1]:
                    continue
            try:
                data = pickle.dumps(message)  # also an earlier stage's failure, which only passes through
            except Exception as error:
                data = pickle.dumps(BatchResult(error=cannot_send_output(error)))
            outbox.send_bytes(data)


def _pinged(worker: Any, spec: Any, ping: Ping) -> Ping:
    try:
        spec.platform.synchronize(spec.device_index)
        spec.platform.check_health(spec.device_index)
    except Exception as error:
        return Ping(error=DeviceLostError(describe(error)))
    return Ping(min(filter(None, (ping.cache_tokens, worker.runner.cache_tokens)), default=None))


def _exit_with_parent() -> None:
    os.read(0, 1)  # it never writes again, so this returns when it is gone
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals the whole group, and the parent drains
    sys.path[:], spec, threads, inbox, outbox = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    serve(spec, threads, Connection(inbox), Connection(outbox))
    os._exit(0)
