"""Measures what a run costs, and tells the user early what the whole will cost."""

import logging
import time
from collections.abc import Callable

import psutil

from omni_core import Platform, Progress
from omni_parity.capture.stored.tensor_store import TensorStore
from omni_parity.report.schema import Cost

_log = logging.getLogger("omni_core")
_LEAST_RUNS_TO_EXAMINE = 4
_USUAL_RUNS_TO_EXAMINE = 10
_BATCH_GAIN = 2  # a guess
# It is called once, after two steps, with a run's expected seconds and its number of steps.
Forecast = Callable[[float, float], None]


class Meter:
    """Follows one run, from the moment that it is made. Give it each event of the run's progress."""

    def __init__(self, platform: Platform, index: int, forecast: Forecast | None = None) -> None:
        self._platform = platform
        self._index = index
        self._forecast = forecast
        self._started = time.perf_counter()
        self._first_step_ended: float | None = None
        self._memory_bytes = 0

    def on_progress(self, event: Progress) -> None:
        now = time.perf_counter()
        self._read_memory()
        if self._first_step_ended is None:
            self._first_step_ended = now
        elif self._forecast:
            seconds_left = (now - self._first_step_ended) * (event.total - event.done)
            self._forecast(now - self._started + seconds_left, event.total / max(event.done, 1))
            self._forecast = None

    def cost(self) -> Cost:
        seconds = time.perf_counter() - self._started
        self._read_memory()
        return Cost(seconds=seconds, memory_bytes=self._memory_bytes)

    def _read_memory(self) -> None:
        if self._platform.is_host:
            in_use = psutil.Process().memory_info().rss
        else:
            free, total = self._platform.memory(self._index)
            in_use = total - free
        self._memory_bytes = max(self._memory_bytes, in_use)


def forecast_recording(
    store_of_run: Callable[[], TensorStore], num_cases: int, budget: float, seconds: float, growth: float
) -> None:
    """Say how long a recording will take and how large it will be. Its first case will grow by the factor `growth`."""
    size = store_of_run().bytes_offered * growth * num_cases
    time_taken = _duration(seconds * (num_cases + 1))  # one more run gives the cost, and another seed's output
    _log.info("recording takes about %s, and writes about %.1f MB", time_taken, min(size, budget) / 1e6)


def warn_if_over_budget(size: float, budget: float, option: str = "--max-size {}MB") -> None:
    """`option` shows how to set a budget of so many megabytes."""
    if size > budget:
        _log.warning(
            "the whole recording needs about %.1f MB, so some passes are left out and cannot be checked; "
            "%s would keep them",
            size / 1e6,
            option.format(int(size * 1.1 / 1e6 + 1)),
        )


def forecast_check(num_cases: int, num_examined: int, seconds: float, growth: float) -> None:
    num_examined = min(num_examined, num_cases)
    counts = (_LEAST_RUNS_TO_EXAMINE, _USUAL_RUNS_TO_EXAMINE)
    least, usual = (
        _duration(seconds * (num_examined * runs + (num_cases - num_examined) / _BATCH_GAIN)) for runs in counts
    )
    _log.info("the check takes about %s if the results are equal, and about %s if they are not", least, usual)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
