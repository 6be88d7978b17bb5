"""Times one request under `compile`, each level of quantisation and `bit_exact`, beside the defaults and stock."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hardware_report.chat.in_python import fast_paths_of, stream_in_python
from hardware_report.chat.timing import time_load
from hardware_report.checks.speed import LOSSY_DISTANCE, add_agreement, save_timed_model, time_ours, time_stock
from hardware_report.context import Context, is_accelerator
from hardware_report.models.workloads import MAX_MODEL_LEN, chat_loads, speed_requests
from omni_core import Omni, OmniError
from omni_core.sdk import load_plugins

_DEFAULTS = "the defaults"


class Variant(NamedTuple):
    """Settings to time, and how fast they must be on an H100."""

    settings: dict[str, Any]
    target: float | None = None  # the least speed-up; it is below 1 for settings that may take longer
    baseline: str = "stock"

    @property
    def name(self) -> str:
        return ", ".join(name if value is True else value for name, value in self.settings.items()) or _DEFAULTS


def _quantized(level: str, **settings: bool) -> dict[str, Any]:
    return {**settings, "quantization": level}


VARIANTS = {
    "chat": [
        Variant(_quantized("int8"), 1.5, _DEFAULTS),
        Variant(_quantized("int4"), None, _DEFAULTS),
        Variant(_quantized("fp8"), None, _DEFAULTS),
        Variant({"bit_exact": True}, 1 / 2, _DEFAULTS),
    ],
    "embedding": [Variant({"compile": True}), Variant({"bit_exact": True}, None, _DEFAULTS)],
    "sd": [Variant({"compile": True}), Variant({"bit_exact": True}, None, _DEFAULTS)],
    "flux": [
        Variant({"compile": True}, 1.35),
        Variant(_quantized("fp8", compile=True), 1.8),
        Variant(_quantized("int8", compile=True)),
        Variant({"bit_exact": True}, 1 / 8, _DEFAULTS),
    ],
}


def measure_speedups(name: str, context: Context) -> str:
    """A variant that cannot start, or whose output is not stock's, fails its own row, and the others still run."""
    if name == "chat":
        return _measure_chat(context)
    model = save_timed_model(name, context)
    about, requests = speed_requests(name, context.options.size)
    if name != "embedding":  # one text is too little work for a compiler or for `bit_exact` to matter
        requests = requests[:1]
    context.add("Requests", f"{len(requests)} at once: {about}")

    timings = _time_variants(name, context, partial(_time_requests, context, model, requests))
    stock, unrelated = time_stock(name, context, model, {"": requests})
    for variant, timing in timings.values():
        allowed = LOSSY_DISTANCE if "quantization" in variant.settings else None
        add_agreement(context, f"Outputs, {variant.name}", timing.outputs, stock[""].outputs, unrelated, allowed)
    seconds = {label: timing.seconds for label, (_, timing) in timings.items()}
    return add_speedups(context, [variant for variant, _ in timings.values()], seconds | {"stock": stock[""].seconds})


def _measure_chat(context: Context) -> str:
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.chat.agreement import LOSSY_SHORTFALL, add_greedy_agreement
    from hardware_report.chat.limit import ModelBytes
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import save_timed_chat_model, timed_llama_config

    options = context.options
    config = timed_llama_config(options.size, full_depth=True)
    context.require_room(ModelBytes.of(config, options.dtype).weights)
    model = context.folder / "model"
    context.add("Model", save_timed_chat_model(config, model, options.dtype))
    context.add("Requests", f"1 at once: {chat_loads(options.size)[0].about}; a decoding step is timed")

    timings = _time_variants("chat", context, partial(_time_chat, context, model))
    stock = StockChat(model, options.dtype, platform.device(index))
    for variant, timing in timings.values():
        allowed = LOSSY_SHORTFALL if "quantization" in variant.settings else None
        add_greedy_agreement(context, f"Outputs, {variant.name}", timing.replies, stock.logits_of, allowed)
    seconds = {label: timing.step_seconds for label, (_, timing) in timings.items()}
    return add_speedups(context, [variant for variant, _ in timings.values()], seconds)


def _time_variants(name: str, context: Context, measure: Callable[[Variant], Any]) -> dict[str, tuple[Variant, Any]]:
    """Each variant has a process of its own, whose end frees the device."""
    platform, _ = context.open_device()
    timings = {}
    for variant in [Variant({}), *VARIANTS[name]]:
        if variant.settings.get("compile") and not is_accelerator(platform):
            context.add(variant.name, "skipped: the compiler is timed only on a real accelerator")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), load_plugins) as other_process:
            try:
                timings[variant.name] = (variant, other_process.submit(measure, variant).result())
            except OmniError as error:
                context.add(variant.name, str(error), passed=False)
    return timings


def _settings_of(context: Context, variant: Variant) -> dict[str, Any]:
    dtype = "float32" if "bit_exact" in variant.settings else context.options.dtype
    return {"platform": context.options.platform, "dtype": dtype, **variant.settings}


def _time_requests(context: Context, model: Path, requests: list[dict[str, Any]], variant: Variant) -> Any:
    settings = _settings_of(context, variant)
    return time_ours(context, model, settings, {"": requests}, f"Fast paths, {variant.name}")[""]


def _time_chat(context: Context, model: Path, variant: Variant) -> Any:
    with Omni(model, max_model_len=MAX_MODEL_LEN, max_num_seqs=1, **_settings_of(context, variant)) as omni:
        timing = time_load(partial(stream_in_python, omni), chat_loads(context.options.size)[0])
        context.add_fast_paths(f"Fast paths, {variant.name}", fast_paths_of(omni))
    return timing


def add_speedups(context: Context, variants: list[Variant], seconds: dict[str, float]) -> str:
    """Add a row for each variant whose baseline has been timed, and return a summary. `seconds` is by name."""
    parts = []
    for variant in variants:
        if variant.baseline in seconds:
            ours, baseline = seconds[variant.name], seconds[variant.baseline]
            text = f"{baseline / ours:.3g}x the speed of {variant.baseline}: {ours:.3g} s against {baseline:.3g} s."
            context.add_speedup(f"Time, {variant.name}", text, baseline / ours, variant.target, seconds=ours)
            parts.append(f"{variant.name}: {baseline / ours:.3g}x {variant.baseline}")
    return "; ".join(parts)
