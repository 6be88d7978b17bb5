"""Tries the platform's attention, the replayed step, device graphs, prefix reuse and the noise for sampling."""

import logging
import statistics
import time
from logging.handlers import BufferingHandler

from hardware_report.context import Context
from hardware_report.models.workloads import Requests, speed_requests
from omni_core import Omni, Platform

_ROUNDS = 3  # after one run that warms up, and records the steps
_MAX_MODEL_LEN = 1024


def check_text_engine(context: Context) -> str:
    """The check fails if a fast path steps down, or if a repeated prompt is not found in the cache."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    from hardware_report.models.building import save_model

    options = context.options
    model = context.folder / "model"
    context.add("Model", save_model("chat", model, options.size, options.dtype, for_parity=False))
    _, requests = speed_requests("chat", options.size)
    settings = {"platform": options.platform, "dtype": options.dtype, "max_model_len": _MAX_MODEL_LEN}
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("omni_transformers").addHandler(warnings)

    ways = {"The model's own code": {"enforce_eager": True}, "Replayed": {}}
    if type(platform).capture_graph is not Platform.capture_graph:
        ways["Device graphs"] = {"device_graphs": True}
    for name, changes in ways.items():
        with Omni(model, **settings, **changes) as omni:
            _add_rate(context, f"{name}, one chat", omni, requests[:1])
            _add_rate(context, f"{name}, {len(requests)} chats", omni, requests)
            if not changes:
                _add_sampling_and_reuse(context, omni, requests)

    step_downs = [record.getMessage() for record in warnings.buffer]
    context.add("Fast paths", "; ".join(step_downs) or "each passed its start-up trial", passed=not step_downs)
    return f"{len(ways)} ways to run a step were timed"


def _add_sampling_and_reuse(context: Context, omni: Omni, requests: Requests) -> None:
    for stream in ("host", "portable"):
        sampled = [request | {"temperature": 1, "seed": 0, "generator_device": stream} for request in requests]
        _add_rate(context, f"Sampled with {stream} noise, {len(requests)} chats", omni, sampled)
    long_prompt = {"prompt": "x" * 300, "max_tokens": 1}
    omni.generate(long_prompt)
    cached_tokens = omni.generate(long_prompt)[0].outputs[0].cached_tokens
    text = f"{cached_tokens} of 300 tokens were cached"
    context.add("A repeated prompt", text, passed=cached_tokens >= 256, cached_tokens=cached_tokens)


def _add_rate(context: Context, name: str, omni: Omni, requests: Requests) -> None:
    """The prompts are cached after the first run, so this is nearly the rate of decoding alone."""
    times = []
    for _ in range(1 + _ROUNDS):
        started = time.perf_counter()
        results = omni.generate(requests)
        times.append(time.perf_counter() - started)
    rate = sum(len(result.token_ids) for result in results) / statistics.median(times[1:])
    context.add(name, f"{rate:.0f} tokens a second", tokens_per_second=rate)
