"""The one table from errors to HTTP statuses, and OpenAI's envelope around them."""

import re
from typing import Any, NamedTuple

from fastapi.responses import JSONResponse

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OmniError,
    QueueFullError,
)
from omni_core.sdk import describe


class UnauthorizedError(OmniError): ...


class NotFoundError(OmniError): ...


class MethodNotAllowedError(OmniError): ...


class TooLargeError(OmniError): ...


class JobFailedError(OmniError): ...


class DisconnectedError(OmniError): ...


class TimeLimitError(OmniError): ...


class StorageError(OmniError): ...


class DamagedJobError(OmniError): ...


class SlowBodyError(OmniError): ...


class ShuttingDownError(OmniError): ...


class Answer(NamedTuple):
    status: int
    code: str
    headers: dict[str, str] = {}  # noqa: RUF012


_FINAL = {"x-should-retry": "false"}  # OpenAI's clients would try any 5xx twice more
_ANSWERS: dict[type, Answer] = {
    InvalidRequestError: Answer(400, "invalid_request"),
    UnauthorizedError: Answer(401, "invalid_api_key", {"WWW-Authenticate": "Bearer"}),
    NotFoundError: Answer(404, "not_found"),
    MethodNotAllowedError: Answer(405, "method_not_allowed"),
    SlowBodyError: Answer(408, "body_timeout", {"Connection": "close"}),
    TooLargeError: Answer(413, "request_too_large"),
    JobFailedError: Answer(422, "job_failed"),
    DisconnectedError: Answer(499, "client_disconnected"),  # only the metrics see it
    GenerationError: Answer(500, "generation_failed", _FINAL),
    DeviceLostError: Answer(500, "device_lost", _FINAL),
    DamagedJobError: Answer(500, "job_damaged", _FINAL),
    QueueFullError: Answer(503, "queue_full", {"Retry-After": "1"}),
    EngineDeadError: Answer(503, "engine_dead", {"Retry-After": "10"}),
    ShuttingDownError: Answer(503, "shutting_down", {"Retry-After": "1"}),
    TimeLimitError: Answer(504, "time_limit", _FINAL),
    DeviceOutOfMemoryError: Answer(507, "out_of_memory", _FINAL),
    StorageError: Answer(507, "storage_failed", _FINAL),
    BaseException: Answer(500, "internal_error", _FINAL),
}
_LEADING_FIELD = re.compile(r"(\w+)[\w.\[\]-]*: ")


def answer_to(error: BaseException) -> Answer:
    return next(_ANSWERS[kind] for kind in type(error).__mro__ if kind in _ANSWERS)


def message_of(error: BaseException) -> str:
    return describe(error)[:2000].encode(errors="replace").decode()  # it may quote the request


def envelope(error: BaseException) -> dict[str, Any]:
    answer, message = answer_to(error), message_of(error)
    field = _LEADING_FIELD.match(message) if answer.status == 400 else None
    body = {
        "message": message,
        "type": "invalid_request_error" if answer.status < 500 else "server_error",
        "param": field and field[1],
        "code": answer.code,
    }
    for name in ("index", "requested_bytes", "free_bytes", "total_bytes"):
        if (value := getattr(error, name, None)) is not None:
            body[name] = value
    return {"error": body}


def error_response(error: BaseException) -> JSONResponse:
    answer = answer_to(error)
    return JSONResponse(envelope(error), answer.status, answer.headers)
