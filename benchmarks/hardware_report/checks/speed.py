"""Times omni-core and the stock library on the same weights and device, for one request and for many."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from hardware_report.context import Context
from hardware_report.models.workloads import Requests, speed_requests
from omni_core import Omni, Output, Platform
from omni_core.sdk import format_bytes

Run = Callable[[Requests], list[np.ndarray]]  # gives the tokens, the vector or the pixels of each request

_ROUNDS = 3  # after one run that warms up
_MAX_MODEL_LEN = 1024  # without a limit, the KV cache would take much of the device, whatever the requests need


@dataclass(frozen=True)
class Timing:
    """How one library did on one list of requests."""

    first_seconds: float  # of the run that warms up
    seconds: float  # the median of the other runs
    peak_bytes: int | None  # with the weights; None if the platform does not count it
    outputs: list[np.ndarray]


def measure_speed(name: str, context: Context) -> str:
    """A speed-up is stock's time divided by ours. No speed fails the check, but unequal amounts of work do."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.models.building import save_model
    from hardware_report.models.stock import load_stock

    options = context.options
    model = context.folder / "model"
    context.add("Model", save_model(name, model, options.size, options.dtype, for_parity=False))
    about, many = speed_requests(name, options.size)
    context.add("Requests", about)
    loads = {"one request": many[:1], f"{len(many)} at once": many}

    # They take the device in turn, so that each has all its memory. Ours is first, and pays for its cold start.
    settings = {"platform": options.platform, "dtype": options.dtype}
    if name == "chat":
        settings["max_model_len"] = _MAX_MODEL_LEN
        settings["enable_prefix_caching"] = False  # the rounds repeat their prompts
    ours = _time_library(_load_omni(model, settings), loads, platform, index)
    stock = _time_library(load_stock(name, model, options.dtype, platform.device(index)), loads, platform, index)

    speedups = [f"{_add_comparison(context, label, ours[label], stock[label]):.2f}x for {label}" for label in loads]
    return f"{' and '.join(speedups)}, against stock"


@contextmanager
def _load_omni(model, settings):
    with Omni(model, **settings) as omni:
        yield lambda requests: [_as_array(result.outputs[0]) for result in omni.generate(requests)]


def _as_array(output: Output) -> np.ndarray:
    if output.image:
        return np.asarray(output.image)
    if output.frames:
        return np.stack(output.frames)
    if output.embedding is not None:
        return output.embedding
    return np.asarray(output.token_ids)


def _time_library(
    library: AbstractContextManager[Run], loads: dict[str, Requests], platform: Platform, index: int
) -> dict[str, Timing]:
    """Load a library's model, time it on each list of requests, and unload it."""
    gc.collect()
    platform.empty_cache()
    counters = platform.module
    counts_memory = hasattr(counters, "max_memory_allocated")
    bytes_before = counters.memory_allocated(index) if counts_memory else 0

    timings = {}
    with library as run:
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


def _add_comparison(context: Context, label: str, ours: Timing, stock: Timing) -> float:
    """Add the rows for one list of requests, and return the speed-up."""
    speedup = stock.seconds / ours.seconds
    context.add(
        f"Time, {label}",
        f"{speedup:.2f}x: {ours.seconds:.3g} s against stock's {stock.seconds:.3g} s. "
        f"The first runs took {ours.first_seconds:.3g} s and {stock.first_seconds:.3g} s.",
        speedup=speedup,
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
    _add_agreement(context, f"Outputs, {label}", ours.outputs, stock.outputs)
    return speedup


def _add_agreement(context: Context, name: str, ours: list[np.ndarray], stock: list[np.ndarray]) -> None:
    """Say how close the outputs are. Whether a difference is more than rounding is for parity to judge."""
    if [output.shape for output in ours] != [output.shape for output in stock]:
        context.add(name, "their shapes are not stock's, so the two did not do the same work", passed=False)
        return
    our_values = np.concatenate(ours, axis=None)
    stock_values = np.concatenate(stock, axis=None)
    if our_values.dtype == np.int64:
        equal = float(np.mean(our_values == stock_values))
        context.add(name, f"{equal:.0%} of the tokens are stock's", equal_tokens=equal)
        return
    stock_values = stock_values.astype(np.float64)
    error = float(np.linalg.norm(our_values - stock_values) / np.linalg.norm(stock_values))
    context.add(name, f"their relative difference from stock's is {error:.1e}", relative_difference=error)
