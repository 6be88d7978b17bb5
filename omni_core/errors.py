"""Every error a caller can see. They hold text and numbers only, so they pickle and pin no tensors."""

import re
import reprlib
from typing import Any, Self


class OmniError(Exception):
    index: int | None = None  # which input of the call
    results: list[Any] | None = None  # of the whole call, when it failed after it began to run


class SetupError(OmniError):
    """A setting, model, platform or plugin cannot be used."""


class InvalidRequestError(OmniError, ValueError):
    """The request was refused, and nothing of it was queued."""


class QueueFullError(OmniError):
    """`max_waiting_queue_length` calls are waiting already."""


class GenerationError(OmniError):
    """The model raised, or its output is not finite."""


class DeviceLostError(OmniError):
    """The device cannot compute until its process restarts."""


class EngineDeadError(OmniError):
    """No worker is left and none can be started now, or the engine was closed."""


_SIZE = r"(\d+\.?\d*)\s*(bytes|[KMGTPE]i?B)"
_SIZE_PATTERNS = {
    "requested_bytes": [rf"(?:to allocate|Requested(?: size)?\s*:)\s+{_SIZE}", r"to allocate size: (\d+)()"],
    "free_bytes": [rf"{_SIZE} (?:is )?free", rf"Free \(.*?\)\s*: {_SIZE}"],
    "total_bytes": [rf"(?:total capaci?ty of|Device limit\s*:) {_SIZE}", rf"{_SIZE} total capacity"],
}


class DeviceOutOfMemoryError(OmniError):
    """An allocation failed, and the device is still usable. Vendors print sizes rounded, or not at all."""

    requested_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read the sizes from the message of a torch-style allocator."""
        error = cls(text or "out of host memory")
        for name, patterns in _SIZE_PATTERNS.items():
            if match := next(filter(None, (re.search(pattern, text) for pattern in patterns)), None):
                power = "bKMGTPE".index((match[2] or "bytes")[0])
                setattr(error, name, round(float(match[1]) * 1024**power))
        return error


def not_finite(what: str, dtype: str) -> GenerationError:
    hint = {
        "float16": "float16 overflows easily, so try dtype='bfloat16' or 'float32'",
        "bfloat16": "try dtype='float32'",
        "float32": "the dtype is float32 already, so check the weights and the request",
    }
    return GenerationError(f"{what} holds NaN or infinity; {hint[dtype]}")


def describe(error: BaseException) -> str:
    """The error on one line, with its type unless it is ours."""
    text = " ".join(str(error).split())
    return text if isinstance(error, OmniError) else f"{type(error).__name__}: {text}"


def list_problems(error: Any) -> str:
    """A pydantic `ValidationError` on one line."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']} (got {reprlib.repr(problem['input'])})"
        for problem in error.errors()[:5]
    )
