"""Times the whole language model, beside the stock library and the limit that the device's memory sets.

1. Measure the device's bandwidth, and save the model.
2. Time omni-core in Python, and then over HTTP. Each has a process of its own, whose end frees the device.
3. Time stock's `generate`, and hold omni-core's replies to stock's logits.
"""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hardware_report.chat.in_python import fast_paths_of, stream_in_python
from hardware_report.chat.over_http import serving
from hardware_report.chat.timing import StreamReplies, Timing, time_load
from hardware_report.context import Context, SkipError, is_accelerator
from hardware_report.models.workloads import MAX_MODEL_LEN, ChatLoad, chat_loads
from omni_core import Omni, Platform
from omni_core.sdk import format_bytes, load_plugins

if TYPE_CHECKING:
    from transformers import LlamaConfig

    from hardware_report.chat.limit import ModelBytes
    from hardware_report.chat.stock import StockChat

TARGET_SHARE = 0.8  # of the memory's limit
_COPY_BYTES = {"full": 2**31, "small": 2**26}  # the full size is far beyond any cache

Timings = dict[ChatLoad, Timing]


@dataclass(frozen=True)
class Target:
    """What a decoding step is measured against."""

    model_bytes: ModelBytes
    bandwidth: float  # in bytes a second
    is_enforced: bool

    def limit_seconds(self, timing: Timing) -> float:
        return self.model_bytes.read_by_step(timing.load.num_chats, timing.mean_context) / self.bandwidth

    def share(self, timing: Timing) -> float:
        return self.limit_seconds(timing) / timing.step_seconds


def measure_chat_speed(context: Context) -> str:
    """The check fails if a reply disagrees with stock, or if the full model on an accelerator misses the target."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import save_timed_chat_model, timed_llama_config

    options = context.options
    config = timed_llama_config(options.size, full_depth=True)
    target = _measure_target(context, platform, index, config)
    loads = _loads_that_fit(context, target.model_bytes, platform.memory(index).free)
    context.require_room(target.model_bytes.weights)
    model = context.folder / "model"
    context.add("Model", save_timed_chat_model(config, model, options.dtype))
    context.add("Requests", f"{loads[0].about}; stock generates them as one batch")

    settings = {"platform": options.platform, "dtype": options.dtype, "max_model_len": MAX_MODEL_LEN}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), load_plugins) as other_process:
        ours = {"Python": other_process.submit(_time_in_python, context, model, settings, loads, target).result()}
    try:
        with serving(model, settings, context.log_file) as stream_replies:
            ours["HTTP"] = _time_loads(context, "HTTP", stream_replies, loads, target)
    except SkipError as reason:
        context.add("HTTP", f"skipped: {reason}")

    _compare_with_stock(context, StockChat(model, options.dtype, platform.device(index)), loads, ours)
    return _summary(ours, target)


def _measure_target(context: Context, platform: Platform, index: int, config: LlamaConfig) -> Target:
    from hardware_report.chat.limit import ModelBytes, measure_bandwidth

    options = context.options
    copy_bytes = _COPY_BYTES[options.size]
    bandwidth = measure_bandwidth(platform, index, copy_bytes)
    platform.empty_cache()
    text = f"{format_bytes(int(bandwidth))}/s, reads plus writes, in copies of {format_bytes(copy_bytes)}"
    context.add("Bandwidth", text, bytes_per_second=bandwidth)

    sizes = ModelBytes.of(config, options.dtype)
    text = (
        f"{format_bytes(sizes.step_weights)} of weights, and {format_bytes(sizes.cached_token)} for each cached token"
    )
    context.add("A step reads", text, weight_bytes=sizes.step_weights, cached_token_bytes=sizes.cached_token)

    is_enforced = options.size == "full" and is_accelerator(platform)
    text = f"{TARGET_SHARE:.0%} of the memory's limit, for greedy replies"
    if not is_enforced:
        text += "; it passes or fails a row only at the full size on a real accelerator"
    context.add("Target", text, share_of_limit=TARGET_SHARE)
    return Target(sizes, bandwidth, is_enforced)


def _loads_that_fit(context: Context, sizes: ModelBytes, free_bytes: int) -> list[ChatLoad]:
    """The loads for which the device has room. By default, the KV cache gets half of what the weights leave."""
    loads = []
    for load in chat_loads(context.options.size):
        needed = sizes.weights + 2 * load.num_chats * (load.prompt_tokens + load.reply_tokens) * sizes.cached_token
        if needed <= free_bytes:
            loads.append(load)
        else:
            context.add(load.name, f"skipped: it needs {format_bytes(needed)}, and {format_bytes(free_bytes)} is free")
    if not loads:
        raise SkipError(f"the model does not fit in the device's {format_bytes(free_bytes)} of free memory")
    return loads


def _time_in_python(
    context: Context, model: Path, settings: dict[str, object], loads: list[ChatLoad], target: Target
) -> Timings:
    with Omni(model, **settings) as omni:
        timings = _time_loads(context, "Python", partial(stream_in_python, omni), loads, target)
        context.add_fast_paths("Fast paths", fast_paths_of(omni))
    return timings


def _time_loads(
    context: Context, way: str, stream_replies: StreamReplies, loads: list[ChatLoad], target: Target
) -> Timings:
    timings = {}
    for load in loads:
        timings[load] = time_load(stream_replies, load)
        add_timing(context, f"{way}, {load.name}", timings[load], target)
    return timings


def add_timing(context: Context, name: str, timing: Timing, target: Target) -> None:
    """Add the row for one of omni-core's timings, with its share of the memory's limit."""
    text = timing.describe()
    figures = timing.figures()
    share = 0.0
    if timing.step_seconds:
        share = target.share(timing)
        limit_ms = 1000 * target.limit_seconds(timing)
        text = f"{share:.1%} of the memory's limit of {limit_ms:.2f} ms. {text}"
        figures |= {"limit_ms": limit_ms, "share_of_limit": share}
    passed = None
    if target.is_enforced and not timing.load.is_sampled:
        passed = share >= TARGET_SHARE
    context.add(name, text, passed=passed, **figures)


def _compare_with_stock(context: Context, stock: StockChat, loads: list[ChatLoad], ours: dict[str, Timings]) -> None:
    from hardware_report.chat.agreement import add_reply_agreement

    for load in loads:
        timings = {way: by_load[load] for way, by_load in ours.items()}
        for way, timing in timings.items():
            add_reply_agreement(context, f"Outputs, {way}, {load.name}", timing.replies, stock.logits_of)
        if not load.is_sampled:
            _add_stock_timing(context, time_load(stock.stream_replies, load), timings)


def _add_stock_timing(context: Context, stock: Timing, ours: dict[str, Timing]) -> None:
    text = stock.describe()
    figures = stock.figures()
    for way, timing in ours.items():
        if timing.step_seconds:
            speedup = stock.step_seconds / timing.step_seconds
            text += f" omni-core's steps ({way}) have {speedup:.2f}x this speed."
            figures[f"{way.lower()}_speedup"] = speedup
    context.add(f"Stock, {stock.load.name}", text, **figures)


def _summary(ours: dict[str, Timings], target: Target) -> str:
    parts = []
    for way, timings in ours.items():
        greedy = [timing for timing in timings.values() if timing.step_seconds and not timing.load.is_sampled]
        shares = ", ".join(f"{target.share(timing):.0%} at {timing.load.name}" for timing in greedy)
        parts.append(f"{way}: {shares}")
    if "HTTP" not in ours:
        parts.append("HTTP was skipped")
    return f"share of the memory's limit; {'; '.join(parts)}"
