"""Splits a language model across two devices, if there are two, and holds its replies to the stock model's logits."""

from functools import partial

from hardware_report.chat.in_python import fast_paths_of, stream_in_python
from hardware_report.chat.timing import time_load
from hardware_report.checks.architectures import open_engine, save_model, step_speedup
from hardware_report.checks.text_engine import judge_fast_paths
from hardware_report.context import Context, SkipError
from hardware_report.models.workloads import chat_loads


def measure_two_ranks(context: Context) -> str:
    """The check fails if a fast path is off on two ranks, or a reply disagrees with stock."""
    platform, index = context.open_device()
    context.require_dtype(platform, index)
    if not platform.is_host and len(platform.discover()) < index + 2:
        raise SkipError("it needs a second device")
    from hardware_report.chat.agreement import add_greedy_agreement
    from hardware_report.chat.stock import StockChat
    from hardware_report.models.building import timed_llama_config

    model = save_model(context, timed_llama_config(context.options.size, full_depth=True))
    loads = chat_loads(context.options.size)[:2]
    timings = {}
    for count in (1, 2):
        with open_engine(context, model, distributed_executor_backend="process", tensor_parallel_size=count) as omni:
            timings[count] = [time_load(partial(stream_in_python, omni), load) for load in loads]
            fast_paths = fast_paths_of(omni)
    judge_fast_paths(context, "Two ranks", fast_paths, needs_graphs=platform.kernels().graphs_by_default)

    stock = StockChat(model, context.options.dtype, platform.device(index))
    for one, two in zip(timings[1], timings[2], strict=True):
        speedup = step_speedup(one, two)
        context.add(f"Two ranks, {two.load.name}", f"{speedup:.2f}x one device. {two.describe()}", speedup=speedup)
        add_greedy_agreement(context, f"Outputs, {two.load.name}", two.replies, stock.logits_of)
    return f"one chat decodes at {step_speedup(timings[1][0], timings[2][0]):.2f}x the speed of one device"
