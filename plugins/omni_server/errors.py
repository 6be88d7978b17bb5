"""The server's own errors, the HTTP status of every error, and the JSON in which OpenAI's API reports one."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse

from omni_core import (
    ContextLengthError,
    DeviceLostError,
    DeviceOutOfMemoryError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OmniError,
    QueueFullError,
)
from omni_core.sdk import describe

_MAX_MESSAGE_LENGTH = 2000  # characters; a message may quote the request
_LEADING_FIELD = re.compile(r"(\w+)[\w.\[\]-]*: ")


class FieldError(InvalidRequestError):
    """One field of the body is at fault. `field_error` makes it."""

    param: str | None = None  # the field's name


class _FieldLengthError(FieldError, ContextLengthError):
    """One of a field's inputs has more tokens than the model reads."""


class UnauthorizedError(OmniError):
    """The request has none of the server's keys."""


class NotFoundError(OmniError):
    """There is no such route, model, job or video."""


class MethodNotAllowedError(OmniError):
    """The route exists, but not for this HTTP method."""


class TooLargeError(OmniError):
    """The body is over `max_body_size`."""


class HeadersTooLargeError(OmniError):
    """The request has too many headers, or too large ones."""


class SlowBodyError(OmniError):
    """The body stalled, or came too slowly."""


class DisconnectedError(OmniError):
    """The client left before it had its answer."""


class TimeLimitError(OmniError):
    """The request took longer than `request_time_limit`."""


class LoadingError(OmniError):
    """The model has not loaded yet."""


class ShuttingDownError(OmniError):
    """The server is stopping, and cannot wait for this request."""


class VideoJobFailedError(OmniError):
    """The client asked for the video of a job that failed."""


class DamagedVideoJobError(OmniError):
    """A job's row in the database cannot be read."""


class StorageError(OmniError):
    """The job database or a video file cannot be read or written."""


@dataclass(frozen=True)
class ErrorInfo:
    """How the API reports one type of error."""

    status: int
    code: str
    headers: dict[str, str] = field(default_factory=dict)


_NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients would try any 5xx twice more
_INTERNAL_ERROR = ErrorInfo(500, "internal_error", _NO_RETRY)
_ERROR_INFO: dict[type, ErrorInfo] = {
    InvalidRequestError: ErrorInfo(400, "invalid_request"),
    ContextLengthError: ErrorInfo(400, "context_length_exceeded"),
    UnauthorizedError: ErrorInfo(401, "invalid_api_key", {"WWW-Authenticate": "Bearer"}),
    NotFoundError: ErrorInfo(404, "not_found"),
    MethodNotAllowedError: ErrorInfo(405, "method_not_allowed"),
    SlowBodyError: ErrorInfo(408, "body_timeout", {"Connection": "close"}),
    TooLargeError: ErrorInfo(413, "request_too_large"),
    VideoJobFailedError: ErrorInfo(422, "job_failed"),
    HeadersTooLargeError: ErrorInfo(431, "headers_too_large", {"Connection": "close"}),
    DisconnectedError: ErrorInfo(499, "client_disconnected"),  # only the metrics see it
    GenerationError: ErrorInfo(500, "generation_failed", _NO_RETRY),
    DeviceLostError: ErrorInfo(500, "device_lost", _NO_RETRY),
    DamagedVideoJobError: ErrorInfo(500, "job_damaged", _NO_RETRY),
    QueueFullError: ErrorInfo(503, "queue_full", {"Retry-After": "1"}),
    EngineDeadError: ErrorInfo(503, "engine_dead", {"Retry-After": "10"}),
    LoadingError: ErrorInfo(503, "model_loading", {"Retry-After": "5"}),
    ShuttingDownError: ErrorInfo(503, "shutting_down", {"Retry-After": "1"}),
    TimeLimitError: ErrorInfo(504, "time_limit", _NO_RETRY),
    DeviceOutOfMemoryError: ErrorInfo(507, "out_of_memory", _NO_RETRY),
    StorageError: ErrorInfo(507, "storage_failed", _NO_RETRY),
}


def field_error(name: str, problem: str, *, item: int | None = None) -> FieldError:
    """Make the refusal of a field, whose message reads `name: problem`.

    With `item`, the field is a list, and the message reads `name[item]: problem`.
    """
    label = name if item is None else f"{name}[{item}]"
    error = FieldError(f"{label}: {problem}")
    error.param = name
    error.index = item
    return error


def item_error(name: str, error: InvalidRequestError, item: int | None) -> FieldError:
    """Reword the refusal of one input so that it names its place in the field `name`, as in `input[2]: ...`."""
    attributed = field_error(name, str(error), item=item)
    if not isinstance(error, ContextLengthError):
        return attributed
    too_long = _FieldLengthError(str(attributed))
    vars(too_long).update(vars(attributed), limit=error.limit)
    return too_long


@contextmanager
def attributing_to_fields(field_names: Collection[str]) -> Iterator[None]:
    """Turn an engine's refusal into a `FieldError`, if its message begins with one of the request's fields.

    An engine's errors hold only text. Checking the name against the request keeps other words from passing for a field.
    """
    try:
        yield
    except FieldError:
        raise
    except InvalidRequestError as error:
        match = _LEADING_FIELD.match(str(error))
        if match is None or match[1] not in field_names:
            raise
        attributed = FieldError(str(error))
        attributed.param = match[1]
        attributed.index = error.index
        attributed.results = error.results
        raise attributed from None


def error_info(error: BaseException) -> ErrorInfo:
    """Look up how to report an error, by its type or by its nearest base class."""
    for error_type in type(error).__mro__:
        if error_type in _ERROR_INFO:
            return _ERROR_INFO[error_type]
    return _INTERNAL_ERROR


def message_of(error: BaseException) -> str:
    """The error's message on one line, of bounded length and in valid Unicode."""
    message = describe(error)
    if isinstance(error, ContextLengthError):  # some clients know an overflow only by these words of OpenAI's
        message += f". This model's maximum context length is {error.limit} tokens."
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def error_body(error: BaseException, without_paths: Callable[[str], str] = str) -> dict[str, Any]:
    """The JSON object that reports an error, in a response or in a stream.

    `without_paths` removes local paths from the message. It is needed for any error that a library may have worded.
    """
    info = error_info(error)
    details: dict[str, object] = {
        "message": without_paths(message_of(error)),
        "type": "invalid_request_error" if info.status < 500 else "server_error",
        "param": error.param if isinstance(error, FieldError) else None,
        "code": info.code,
    }
    for name in ("index", "requested_bytes", "free_bytes", "total_bytes"):
        value = getattr(error, name, None)
        if isinstance(value, int):
            details[name] = value
    return {"error": details}


def error_response(error: BaseException, without_paths: Callable[[str], str] = str) -> JSONResponse:
    info = error_info(error)
    return JSONResponse(error_body(error, without_paths), info.status, info.headers)
