"""Every error that a caller can see. They hold only text and numbers, so they pickle and keep no tensor alive."""

from typing import Any, Self

from omni_core.sdk.oom_text import read_sizes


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
        for name, size in read_sizes(text).items():
            setattr(error, name, size)
        return error


class CacheFullError(OmniError):
    """A runner's step needs room in the KV cache that other jobs hold. The scheduler makes room; no caller sees it."""
