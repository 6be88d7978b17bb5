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


class ShuttingDownError(OmniError):
    """The server is stopping, and cannot wait for this request."""


class JobFailedError(OmniError):
    """The client asked for the video of a job that failed."""


class DamagedJobError(OmniError):
    """A job's row in the database cannot be read."""


class StorageError(OmniError):
    """The job database or a video file cannot be read or written."""


@dataclass(frozen=True)
class Answer:
    """How the API reports one type of error."""

    status: int
    code: str
    headers: dict[str, str] = field(default_factory=dict)


_NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients would try any 5xx twice more
_INTERNAL_ERROR = Answer(500, "internal_error", _NO_RETRY)
_ANSWERS: dict[type, Answer] = {
    InvalidRequestError: Answer(400, "invalid_request"),
    ContextLengthError: Answer(400, "context_length_exceeded"),
    UnauthorizedError: Answer(401, "invalid_api_key", {"WWW-Authenticate": "Bearer"}),
    NotFoundError: Answer(404, "not_found"),
    MethodNotAllowedError: Answer(405, "method_not_allowed"),
    SlowBodyError: Answer(408, "body_timeout", {"Connection": "close"}),
    TooLargeError: Answer(413, "request_too_large"),
    JobFailedError: Answer(422, "job_failed"),
    HeadersTooLargeError: Answer(431, "headers_too_large", {"Connection": "close"}),
    DisconnectedError: Answer(499, "client_disconnected"),  # only the metrics see it
    GenerationError: Answer(500, "generation_failed", _NO_RETRY),
    DeviceLostError: Answer(500, "device_lost", _NO_RETRY),
    DamagedJobError: Answer(500, "job_damaged", _NO_RETRY),
    QueueFullError: Answer(503, "queue_full", {"Retry-After": "1"}),
    EngineDeadError: Answer(503, "engine_dead", {"Retry-After": "10"}),
    ShuttingDownError: Answer(503, "shutting_down", {"Retry-After": "1"}),
    TimeLimitError: Answer(504, "time_limit", _NO_RETRY),
    DeviceOutOfMemoryError: Answer(507, "out_of_memory", _NO_RETRY),
    StorageError: Answer(507, "storage_failed", _NO_RETRY),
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
    """Turn the refusal of one of several inputs into that of the item of a field."""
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
        raise _as_field_error(error, match[1]) from None


def _as_field_error(error: InvalidRequestError, name: str) -> FieldError:
    attributed = FieldError(str(error))
    attributed.param = name
    attributed.index = error.index
    attributed.results = error.results
    return attributed


def answer_to(error: BaseException) -> Answer:
    """Look up how to report an error, by its type or by its nearest base class."""
    for error_type in type(error).__mro__:
        if error_type in _ANSWERS:
            return _ANSWERS[error_type]
    return _INTERNAL_ERROR


def message_of(error: BaseException) -> str:
    """The error's message on one line, of bounded length and in valid Unicode."""
    message = describe(error)
    if isinstance(error, ContextLengthError):  # some clients know an overflow only by these words of OpenAI's
        message += f". This model's maximum context length is {error.limit} tokens."
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def error_body(error: BaseException, without_paths: Callable[[str], str] = str) -> dict[str, Any]:
    """The JSON object that reports an error, in a response or in a stream.

    Give `without_paths` unless the server has worded the error itself.
    """
    answer = answer_to(error)
    details: dict[str, object] = {
        "message": without_paths(message_of(error)),
        "type": "invalid_request_error" if answer.status < 500 else "server_error",
        "param": error.param if isinstance(error, FieldError) else None,
        "code": answer.code,
    }
    for name in ("index", "requested_bytes", "free_bytes", "total_bytes"):
        value = getattr(error, name, None)
        if isinstance(value, int):
            details[name] = value
    return {"error": details}


def error_response(error: BaseException, without_paths: Callable[[str], str] = str) -> JSONResponse:
    answer = answer_to(error)
    return JSONResponse(error_body(error, without_paths), answer.status, answer.headers)
