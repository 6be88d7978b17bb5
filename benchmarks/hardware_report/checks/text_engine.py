"""Compares the text engine's default path with `enforce_eager`, and tries prefix reuse and the noise for sampling."""

import gc
from dataclasses import replace
from functools import partial

from hardware_report.chat.in_python import fast_paths_of, stream_in_python
from hardware_report.chat.timing import Timing, time_load
from hardware_report.context import Context
from hardware_report.models.workloads import MAX_MODEL_LEN, ChatLoad, chat_loads, token_text
from omni_core import Omni

_GRAPHS = "decoding graphs"  # their name in the record of fast paths


def check_text_engine(context: Context) -> str:
    """The check fails if a fast path is off, a reply disagrees with stock, or a repeated prompt is not cached."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.chat.agreement import add_reply_agreement
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import save_timed_chat_model, timed_llama_config

    options = context.options
    model = context.folder / "model"
    context.add(
        "Model", save_timed_chat_model(timed_llama_config(options.size, full_depth=False), model, options.dtype)
    )
    one, several, *_ = chat_loads(options.size)
    context.add("Requests", one.about)
    # A seed makes `host` the default noise, and no seed `portable`.
    sampled = [replace(several, temperature=1), replace(several, temperature=1, is_seeded=True)]
    settings = {"platform": options.platform, "dtype": options.dtype, "max_model_len": MAX_MODEL_LEN}

    with Omni(model, **settings) as omni:
        default = _time_loads(context, "Default", omni, [one, several, *sampled])
        _add_prefix_reuse(context, omni)
        judge_fast_paths(context, "Default", fast_paths_of(omni), needs_graphs=platform.kernels().graphs_by_default)
    gc.collect()
    platform.empty_cache()
    with Omni(model, **settings, enforce_eager=True) as omni:
        eager = _time_loads(context, "Eager", omni, [one, several])
        judge_fast_paths(context, "Eager", fast_paths_of(omni), needs_graphs=False)

    stock = StockChat(model, options.dtype, platform.device(index))
    for name, timing in (default | eager).items():
        add_reply_agreement(context, f"Outputs: {name}", timing.replies, stock.logits_of)
    speedup = eager[f"Eager, {one.name}"].step_seconds / default[f"Default, {one.name}"].step_seconds
    return f"for one chat, the default path has {speedup:.2f}x the speed of enforce_eager"


def judge_fast_paths(context: Context, way: str, fast_paths: dict[str, str], needs_graphs: bool) -> None:
    """Add a row that fails unless every fast path is on. Graphs count only if they are needed, even if never tried."""
    judged = {name: state for name, state in fast_paths.items() if name != _GRAPHS}
    if needs_graphs:
        judged[_GRAPHS] = fast_paths.get(_GRAPHS, "off: they were never tried")
    context.add_fast_paths(f"{way}, fast paths", fast_paths | judged, all(state == "on" for state in judged.values()))


def _time_loads(context: Context, way: str, omni: Omni, loads: list[ChatLoad]) -> dict[str, Timing]:
    """Add a row for each load, and return the timings by the names of their rows."""
    timings = {}
    for load in loads:
        name = f"{way}, {load.name}"
        timings[name] = time_load(partial(stream_in_python, omni), load)
        context.add(name, timings[name].describe(), **timings[name].figures())
    return timings


def _add_prefix_reuse(context: Context, omni: Omni) -> None:
    """Only whole pages are reused, so the prompt is longer than the largest page, of 256 tokens."""
    request = {"prompt": token_text(range(300)), "max_tokens": 1}
    omni.generate(request)
    cached_tokens = omni.generate(request)[0].outputs[0].cached_tokens
    text = f"{cached_tokens} of 300 tokens were cached"
    context.add("A repeated prompt", text, passed=cached_tokens >= 256, cached_tokens=cached_tokens)
