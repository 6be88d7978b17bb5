"""Times a hybrid, a mixture of experts and speculation, and holds their replies to the stock model's logits."""

import gc
from functools import partial
from pathlib import Path
from typing import Any

from hardware_report.chat.in_python import fast_paths_of, stream_in_python
from hardware_report.chat.timing import Timing, time_load
from hardware_report.checks.text_engine import judge_fast_paths
from hardware_report.context import Context
from hardware_report.models.workloads import MAX_MODEL_LEN, chat_loads
from omni_core import Omni

ARCHITECTURES = {"hybrid": "Qwen3.5 9B", "experts": "A quarter of Qwen3-30B-A3B"}
_REPEATING = {"logit_bias": {5: 100}}  # a reply of one token again and again, so that every draft is right


def measure_architecture(name: str, context: Context) -> str:
    """The check fails if a fast path is off, or a reply disagrees with stock."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.chat.agreement import LOSSY_SHORTFALL, add_greedy_agreement
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import timed_architecture_config

    model = save_model(context, timed_architecture_config(name, context.options.size))
    loads = chat_loads(context.options.size)[:2]
    with open_engine(context, model) as omni:
        ours = [time_load(partial(stream_in_python, omni), load) for load in loads]
        judge_fast_paths(context, "Ours", fast_paths_of(omni), needs_graphs=platform.kernels().graphs_by_default)
    gc.collect()
    platform.empty_cache()

    stock = StockChat(model, context.options.dtype, platform.device(index))
    # In 16 bits, rounding alone sends some tokens to another of the random experts.
    allowed = LOSSY_SHORTFALL if name == "experts" and context.options.dtype != "float32" else None
    for timing in ours:
        context.add(f"Ours, {timing.load.name}", timing.describe(), **timing.figures())
        add_greedy_agreement(context, f"Outputs, {timing.load.name}", timing.replies, stock.logits_of, allowed)
    theirs = time_load(stock.stream_replies, loads[0])
    context.add(f"Stock, {loads[0].name}", theirs.describe(), **theirs.figures())
    return f"one chat decodes at {step_speedup(theirs, ours[0]):.2f}x the speed of stock"


def measure_speculation(context: Context) -> str:
    """Time one chat with n-gram drafts and without: a free reply, and one whose drafts are all accepted."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.chat.agreement import add_greedy_agreement
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import timed_llama_config

    model = save_model(context, timed_llama_config(context.options.size, full_depth=True))
    load = chat_loads(context.options.size)[0]
    free, repeating = [], []
    for settings in ({}, {"speculative_method": "ngram"}):
        with open_engine(context, model, max_num_seqs=8, **settings) as omni:
            free.append(time_load(partial(stream_in_python, omni), load))
            repeating.append(time_load(partial(_stream_repeating, omni), load))
        gc.collect()
        platform.empty_cache()

    stock = StockChat(model, context.options.dtype, platform.device(index))
    add_greedy_agreement(context, "Outputs with drafts", free[1].replies, stock.logits_of)
    parts = []
    for label, (plain, drafted) in {"A free reply": free, "A reply that repeats": repeating}.items():
        speedup = step_speedup(plain, drafted)
        context.add(label, f"{speedup:.2f}x the speed without drafts. {drafted.describe()}", speedup=speedup)
        parts.append(f"{label.lower()}: {speedup:.2f}x")
    return "; ".join(parts)


def save_model(context: Context, config: Any) -> Path:
    from hardware_report.models.building import save_timed_chat_model

    model = context.folder / "model"
    context.add("Model", save_timed_chat_model(config, model, context.options.dtype, context.require_room))
    context.add("Requests", chat_loads(context.options.size)[0].about)
    return model


def open_engine(context: Context, model: Path, **settings: Any) -> Omni:
    options = context.options
    return Omni(model, platform=options.platform, dtype=options.dtype, max_model_len=MAX_MODEL_LEN, **settings)


def _stream_repeating(omni: Omni, requests: list[dict[str, Any]]) -> list:
    return stream_in_python(omni, [request | _REPEATING for request in requests])


def step_speedup(baseline: Timing, ours: Timing) -> float:
    return baseline.step_seconds / ours.step_seconds
