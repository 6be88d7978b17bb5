"""What the supervisor and its workers send each other, besides batches, and how they send it."""

import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection

from omni_core.errors import GenerationError, InvalidRequestError, OmniError, describe
from omni_core.executor import BatchResult


@dataclass(frozen=True)
class Ping:
    """Asks each stage in turn whether its device works. The first ping comes back when all stages have loaded."""

    cache_tokens: int | None = None  # the smallest KV cache of the stages so far
    error: OmniError | None = None


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))  # `Connection.send` would put tensors in shared memory


def smallest_cache(*sizes: int | None) -> int | None:
    """The smallest of the cache sizes, leaving out the workers that have no cache."""
    return min((size for size in sizes if size), default=None)


def request_not_sent(error: Exception) -> BatchResult:
    """The answer to a batch that could not be pickled or unpickled on its way to a worker."""
    message = f"the request holds a value that cannot be sent to a worker: {describe(error)}"
    return BatchResult(error=InvalidRequestError(message))


def output_not_sent(error: Exception) -> BatchResult:
    """The answer to a batch whose result could not be pickled or unpickled on its way back."""
    message = f"the output holds a value that cannot be sent back from a worker: {describe(error)}"
    return BatchResult(error=GenerationError(message))
