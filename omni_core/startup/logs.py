"""Tells users what the runtime is doing. Plugins write to the log "omni_core" too, at the level INFO."""

import logging
import sys
from collections.abc import Callable
from functools import partial

from rich.filesize import decimal

_log = logging.getLogger("omni_core")


class _ToStandardError(logging.Handler):
    """Prints a line for each record, to whatever `sys.stderr` is at that time, such as a progress bar's proxy."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "omni: warning: " if record.levelno >= logging.WARNING else "omni: "
        print(prefix + self.format(record), file=sys.stderr, flush=True)


_handler = _ToStandardError()
_timed_handler = logging.StreamHandler()
_timed_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))


def log_to_stderr(level: int = logging.INFO) -> None:
    """Print the runtime's log on standard error, as the `omni` command does."""
    _log.addHandler(_handler)
    _log.setLevel(level)


def log_with_times(level: int) -> None:
    """Print every log on standard error as a server does, with times and levels. Libraries show only their warnings."""
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[_timed_handler])
    _log.removeHandler(_handler)
    _log.setLevel(level)


def log_setup_for_worker() -> Callable[[], None] | None:
    """A function that makes another process log as this one does. It can be pickled."""
    level = _log.getEffectiveLevel()
    if _timed_handler in logging.root.handlers:
        return partial(log_with_times, level)
    return partial(log_to_stderr, level) if level <= logging.INFO else None


def wants_loading_bars() -> bool:
    """Whether a library may draw its progress bars while a model loads: at a terminal, if the log is being shown."""
    return _log.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty()


def format_bytes(size: int) -> str:
    """A size for people to read, such as "16.1 GB"."""
    return decimal(size)
