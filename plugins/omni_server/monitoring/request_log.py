"""The server's log, which has one line for each request. No text of a request or of its reply goes into it."""

import logging
import re
from contextvars import ContextVar
from dataclasses import dataclass

from omni_core.sdk import log_with_times

_log = logging.getLogger("omni_server")
_POLLED_ROUTES = ("/health", "/ready", "/metrics")
_USABLE_ID = re.compile(r"[!-~]{1,200}")


@dataclass
class RequestRecord:
    """What becomes known about a request while it is served."""

    id: str  # as the client knows it
    model: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    error_code: str | None = None


current_record: ContextVar[RequestRecord] = ContextVar("current_record")


def record_of_request() -> RequestRecord:
    """The record of the request that is being served. Outside a request, it is one that nobody reads."""
    return current_record.get(None) or RequestRecord("")


def id_for(given: str, own: str) -> str:
    """The client's `x-request-id` if it is one word of printable ASCII, and otherwise the server's own."""
    return given if _USABLE_ID.fullmatch(given) else own


def start_logging(level: str) -> None:
    """Send the logs of the server and of its workers to standard error, from the level of this name up."""
    number = logging.getLevelNamesMapping()[level.upper()]
    log_with_times(number)
    _log.setLevel(number)


def log_request(record: RequestRecord, method: str, route: str, status: int, seconds: float) -> None:
    level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
    if status >= 500 and status != 503:
        level = logging.WARNING
    if _log.isEnabledFor(level):
        details = " ".join(f"{name}={value}" for name, value in vars(record).items() if value)
        _log.log(level, "%s %s %d %.3fs %s", method, route, status, seconds, details)
