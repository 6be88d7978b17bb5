"""Tries a fast path against the plain one, and keeps the record of what was chosen, which every result shows."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from omni_core.errors import DeviceLostError, DeviceOutOfMemoryError, OmniError, describe
from omni_core.ranks.group import current_ranks

FastPaths = dict[str, str]  # by the name of each: "on", or "off: " and the reason
Trial = Callable[[], object]  # it fails by raising
_log = logging.getLogger("omni_core")


class TrialError(Exception):
    """A fast path is wrong, or does not suit the model. The message is a clause that says why."""


class _Recording(NamedTuple):
    fast_paths: FastPaths
    translate_error: Callable[[BaseException], OmniError | None]


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_failures_of_process: dict[str, str | None] = {}  # of the trials that run only once


@contextmanager
def recording_fast_paths(
    fast_paths: FastPaths, translate_error: Callable[[BaseException], OmniError | None]
) -> Iterator[None]:
    """Write this thread's choices into a worker's record. `translate_error` is its platform's."""
    token = _recording.set(_Recording(fast_paths, translate_error))
    try:
        yield
    finally:
        _recording.reset(token)


def try_fast_path(name: str, trial: Trial, once: bool = False, together: bool = False) -> bool:
    """Run a trial, record the outcome, and return whether the fast path may be used. If not, a warning says why.

    With `once`, the outcome holds for the whole process, so the trial runs at the first call with this name.
    `together` is as for `trial_failure`.
    """
    if not once:
        failure = trial_failure(trial, together)
    elif name in _failures_of_process:
        failure = _failures_of_process[name]
    else:
        failure = _failures_of_process[name] = trial_failure(trial)
    record_fast_path(name, failure)
    return failure is None


def trial_failure(trial: Trial, together: bool = False) -> str | None:
    """Run a trial, and return why it failed, or None if it passed.

    A lost device or a lack of memory says nothing about the fast path, so such an error is raised.
    With `together`, every rank must run the trial now, and it fails on all if it fails on one. A trial needs that if it
    runs a model that may be split, or decides how often that runs.
    """
    try:
        if together:
            current_ranks().together("a trial", trial, _judged)
        else:
            trial()
    except Exception as error:
        judged = _judged(error)
        if isinstance(judged, TrialError):
            return str(judged)
        raise
    return None


def _judged(error: Exception) -> TrialError | OmniError:
    """What an exception in a trial stands for: the trial's failure, or a fault of the device."""
    if isinstance(error, TrialError | DeviceLostError | DeviceOutOfMemoryError):
        return error
    recording = _recording.get()
    return (recording and recording.translate_error(error)) or TrialError(f"{describe(error):.300}")


def record_fast_path(name: str, why_off: str | None, level: int = logging.WARNING) -> None:
    """Record that a fast path is on, or why it is off. Once it is off for any part of a model, it stays so recorded."""
    recording = _recording.get()
    fast_paths = recording.fast_paths if recording else {}
    if why_off is None:
        fast_paths.setdefault(name, "on")
    elif fast_paths.get(name, "on") == "on":
        fast_paths[name] = f"off: {why_off}"
        _log.log(level, "the fast path %r is off, so slower code runs: %s", name, why_off)
