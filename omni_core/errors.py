"""Every error that a caller can see, and their wording. They hold only text and numbers, so they pickle."""

from __future__ import annotations

import re
import reprlib
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from pydantic import ValidationError

_MOST_PROBLEMS = 5
_NOT_FINITE_ADVICE = {
    "float16": "float16 overflows easily, so try dtype='bfloat16' or 'float32'",
    "bfloat16": "try dtype='float32'",
    "float32": "the dtype is float32 already, so check the weights and the request",
}
_SIZE = r"(\d+\.?\d*)\s*(bytes|[KMGTPE]i?B)"
# How torch-style allocators, such as CUDA's and Ascend's, give sizes when they run out of memory.
# Each pattern has two groups: a number, and its unit if it has one.
_SIZE_PATTERNS = {
    "requested_bytes": [rf"(?:to allocate|Requested(?: size)?\s*:)\s+{_SIZE}", r"to allocate size: (\d+)()"],
    "free_bytes": [rf"{_SIZE} (?:is )?free", rf"Free \(.*?\)\s*: {_SIZE}"],
    "total_bytes": [rf"(?:total capaci?ty of|Device limit\s*:) {_SIZE}", rf"{_SIZE} total capacity"],
}
_UNIT_INITIALS = "bKMGTPE"  # in rising powers of 1024


class OmniError(Exception):
    """The base class of all the runtime's errors."""

    index: int | None = None  # which input of the call failed
    results: list[Any] | None = None  # a `Result` for each input, if the call failed after it began to run


class SetupError(OmniError):
    """A setting, model, platform or plugin cannot be used."""


class UnsupportedDtypeError(SetupError):
    """The device cannot compute in the model's dtype."""


class InvalidRequestError(OmniError, ValueError):
    """The request was refused, and nothing of it was queued."""


class ContextLengthError(InvalidRequestError):
    """The input, with any reply, has more tokens than the model reads."""

    limit: int | None = None  # in tokens

    @classmethod
    def of(cls, message: str, limit: int) -> Self:
        error = cls(message)
        error.limit = limit
        return error


class QueueFullError(OmniError):
    """The queue has reached `max_waiting_queue_length` or `max_waiting_queue_bytes`."""


class GenerationError(OmniError):
    """The model raised an exception, or its output is not finite."""


class DeviceLostError(OmniError):
    """The device cannot compute until its process restarts."""


class EngineDeadError(OmniError):
    """No worker is left and none can be started now, or the engine was closed."""


class DeviceOutOfMemoryError(OmniError):
    """An allocation failed, and the device is still usable. Vendors print the sizes rounded, or not at all."""

    requested_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Make the error from the message of a torch-style allocator, with the sizes that the message gives."""
        error = cls(text or "out of host memory")
        for name, size in _read_sizes(text).items():
            setattr(error, name, size)
        return error


class CacheFullError(OmniError):
    """A runner's step needs room in the KV cache that other jobs hold. The scheduler makes room; no caller sees it."""


def describe(error: BaseException) -> str:
    """An exception's message on one line. It starts with the exception's type, unless that is an `OmniError`."""
    text = " ".join(str(error).split())
    if isinstance(error, OmniError):
        return text
    if isinstance(error, ImportError) and error.__cause__:  # a lazy import names only what was asked for
        text += f" The cause: {describe(error.__cause__)}"
    return f"{type(error).__name__}: {text}"


def list_problems(error: ValidationError) -> str:
    """The first problems of a pydantic error on one line, each with its field and the value that it got."""
    problems = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        field = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{field}: {problem['msg']} (got {reprlib.repr(problem['input'])})")
    return "; ".join(problems)


def not_finite(what: str, dtype: str) -> GenerationError:
    """The error for a value, such as "the model's output", that holds NaN or infinity, with advice for its dtype."""
    return GenerationError(f"{what} holds NaN or infinity; {_NOT_FINITE_ADVICE[dtype]}")


def _read_sizes(text: str) -> dict[str, int]:
    """Those of `requested_bytes`, `free_bytes` and `total_bytes` that a message gives."""
    sizes = {}
    for name, patterns in _SIZE_PATTERNS.items():
        for pattern in patterns:
            match = re.search(pattern, text)
            if match:
                number, unit = match.groups()
                power = _UNIT_INITIALS.index((unit or "bytes")[0])
                sizes[name] = round(float(number) * 1024**power)
                break
    return sizes
