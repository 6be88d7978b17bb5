"""Times an encoder or a pipeline beside the stock library, for one request and for many, and compares the outputs."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hardware_report.context import Context
from hardware_report.models.workloads import Requests, speed_requests, unrelated_request
from omni_core import Omni, Output, Platform
from omni_core.sdk import format_bytes

Run = Callable[[Requests], list[np.ndarray]]  # gives the vector or the pixels of each request

_ROUNDS = 3  # after one run that warms up
# How far an output may be from stock's, as a share of the distance between stock's outputs for unrelated requests.
_MAX_DISTANCE = {"float32": 0.02, "float16": 0.15, "bfloat16": 0.15}
LOSSY_DISTANCE = 0.5  # under quantisation
_TARGETS = {"embedding": (4, 2), "sd": (2, None)}  # the least speed-ups on an H100, for one request and for many


@dataclass(frozen=True)
class Timing:
    """How one library did on one list of requests."""

    first_seconds: float  # of the run that warms up
    seconds: float  # the median of the other runs
    peak_bytes: int | None  # with the weights; None if the platform does not count it
    outputs: list[np.ndarray]


def measure_speed(name: str, context: Context) -> str:
    """A speed-up is stock's time divided by ours."""
    model = save_timed_model(name, context)
    about, many = speed_requests(name, context.options.size)
    context.add("Requests", about)
    loads = {"one request": many[:1], f"{len(many)} at once": many}

    # They take the device in turn, so that each has all its memory. Ours is first, and pays for its cold start.
    settings = {"platform": context.options.platform, "dtype": context.options.dtype}
    ours = time_ours(context, model, settings, loads, "Fast paths")
    stock, unrelated = time_stock(name, context, model, loads)

    speedups = []
    for (label, requests), target in zip(loads.items(), _TARGETS.get(name, (None, None)), strict=True):
        speedups.append(f"{_add_times(context, label, ours[label], stock[label], target):.2f}x for {label}")
        outputs = (ours[label].outputs, stock[label].outputs, unrelated[: len(requests)])
        add_agreement(context, f"Outputs, {label}", *outputs)
    return f"{' and '.join(speedups)}, against stock"


def save_timed_model(name: str, context: Context) -> Path:
    """Open the device, save the model in the check's folder, and return its path."""
    context.require_dtype(*context.open_device())
    from hardware_report.models.building import save_model

    options = context.options
    model = context.folder / "model"
    about = save_model(name, model, options.size, options.dtype, for_parity=False, require_room=context.require_room)
    context.add("Model", about)
    return model


def time_ours(
    context: Context, model: Path, settings: dict[str, object], loads: dict[str, Requests], fast_paths_row: str
) -> dict[str, Timing]:
    """Time omni-core on each list of requests, and add a row of its fast paths."""
    platform, index = context.open_device()
    bytes_before = _free_unused_memory(platform, index)
    fast_paths: dict[str, str] = {}
    with Omni(model, **settings) as omni:
        timings = _time_loads(partial(_run_omni, omni, fast_paths), loads, platform, index, bytes_before)
    context.add_fast_paths(fast_paths_row, fast_paths)
    return timings


def time_stock(
    name: str, context: Context, model: Path, loads: dict[str, Requests]
) -> tuple[dict[str, Timing], list[np.ndarray]]:
    """Time stock on each list of requests. Also return its outputs for requests that are unrelated to the last list."""
    from hardware_report.models.stock import load_stock

    platform, index = context.open_device()
    bytes_before = _free_unused_memory(platform, index)
    with load_stock(name, model, context.options.dtype, platform.device(index)) as run:
        timings = _time_loads(run, loads, platform, index, bytes_before)
        return timings, run([unrelated_request(request) for request in list(loads.values())[-1]])


def _run_omni(omni: Omni, fast_paths: dict[str, str], requests: Requests) -> list[np.ndarray]:
    results = omni.generate(requests)
    fast_paths.update(results[-1].fast_paths)
    return [_as_array(result.outputs[0]) for result in results]


def _as_array(output: Output) -> np.ndarray:
    if output.image:
        return np.asarray(output.image)
    if output.frames:
        return np.stack(output.frames)
    return output.embedding


def _free_unused_memory(platform: Platform, index: int) -> int | None:
    """Free what the last library left, and return the bytes still in use, or None if the platform does not count."""
    gc.collect()
    platform.empty_cache()
    if not hasattr(platform.module, "max_memory_allocated"):
        return None
    return platform.module.memory_allocated(index)


def _time_loads(
    run: Run, loads: dict[str, Requests], platform: Platform, index: int, bytes_before: int | None
) -> dict[str, Timing]:
    """Time a library on each list of requests. `bytes_before` is what the device held before its model was loaded."""
    counters = platform.module
    counts_memory = bytes_before is not None
    timings = {}
    for label, requests in loads.items():
        if counts_memory:
            counters.reset_peak_memory_stats(index)
        times = []
        for _ in range(1 + _ROUNDS):
            platform.synchronize(index)
            started = time.perf_counter()
            outputs = run(requests)
            platform.synchronize(index)
            times.append(time.perf_counter() - started)
        peak_bytes = counters.max_memory_allocated(index) - bytes_before if counts_memory else None
        timings[label] = Timing(times[0], statistics.median(times[1:]), peak_bytes, outputs)
    return timings


def _add_times(context: Context, label: str, ours: Timing, stock: Timing, target: float | None) -> float:
    """Add the rows of time and memory for one list of requests, and return the speed-up."""
    speedup = stock.seconds / ours.seconds
    context.add_speedup(
        f"Time, {label}",
        f"{speedup:.2f}x: {ours.seconds:.3g} s against stock's {stock.seconds:.3g} s. "
        f"The first runs took {ours.first_seconds:.3g} s and {stock.first_seconds:.3g} s.",
        speedup,
        target,
        seconds=ours.seconds,
        stock_seconds=stock.seconds,
        first_seconds=ours.first_seconds,
        stock_first_seconds=stock.first_seconds,
    )
    if ours.peak_bytes is None:
        context.add(f"Peak memory, {label}", "the platform does not count it")
    else:
        text = f"{format_bytes(ours.peak_bytes)} against stock's {format_bytes(stock.peak_bytes)}"
        context.add(f"Peak memory, {label}", text, peak_bytes=ours.peak_bytes, stock_peak_bytes=stock.peak_bytes)
    return speedup


def add_agreement(
    context: Context,
    name: str,
    ours: list[np.ndarray],
    stock: list[np.ndarray],
    unrelated: list[np.ndarray],
    allowed: float | None = None,
) -> None:
    """Add a row that fails unless each output is far nearer to stock's than stock's for an unrelated request is.

    All the outputs of a model with random weights can be much alike, so a small difference alone would prove little.
    """
    if [output.shape for output in ours] != [output.shape for output in stock]:
        context.add(name, "their shapes are not stock's, so the two did not do the same work", passed=False)
        return
    errors = _distances(ours, stock)
    scales = _distances(unrelated, stock)
    if not np.isfinite([errors, scales]).all():
        context.add(name, "some values are not finite", passed=False)
        return
    if not scales.all():
        context.add(name, "stock gives the same output for an unrelated request, so nothing is tested", passed=False)
        return

    worst = float(np.max(errors / scales))
    allowed = allowed or _MAX_DISTANCE[context.options.dtype]
    difference = float(np.linalg.norm(errors) / np.linalg.norm(np.concatenate(stock, axis=None).astype(np.float64)))
    text = (
        f"The worst is {worst:.2g} as far from stock's as an unrelated output is, and {allowed} is allowed. "
        f"Their relative difference from stock's is {difference:.1e}."
    )
    context.add(name, text, passed=worst <= allowed, share_of_unrelated=worst, relative_difference=difference)


def _distances(outputs: list[np.ndarray], others: list[np.ndarray]) -> np.ndarray:
    pairs = zip(outputs, others, strict=True)
    return np.array([np.linalg.norm(output.astype(np.float64) - other) for output, other in pairs])
