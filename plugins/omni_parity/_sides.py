"""Runs each target in a process of its own: torch has room for one accelerator."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np

from omni_core import DeviceLostError, Omni
from omni_core.cli_support import progress_bar
from omni_core.registry import Registry
from omni_core.settings import load_settings
from omni_parity._trace import Trace


def target_settings(target: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings for `PLATFORM[:INDEX][/DTYPE]`, checked now so that a typo costs no run."""
    platform, slash, dtype = target.partition("/")
    settings = {**settings, "platform": platform, "distributed_executor_backend": "inline"}
    settings |= {"dtype": dtype} if slash else {}
    registry = Registry()
    registry.choose_platform(load_settings(registry.sections(), settings).platform)
    return settings


def run_side(
    label: str, model: str, settings: dict[str, Any], request: dict[str, Any], guide: Trace | None = None
) -> list[Trace]:
    """The free run and, given a guide, a second one that is forced along it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_trace, label, model, settings, request, guide).result()
        except BrokenProcessPool:
            raise DeviceLostError(f"the process that ran {label} died") from None


def _trace(
    label: str, model: str, settings: dict[str, Any], request: dict[str, Any], guide: Trace | None
) -> list[Trace]:
    Registry()  # its hooks come before torch, which the recorder imports
    from omni_parity._probe import Recorder

    recorder, traces = Recorder(), []
    with Omni(model, probes=[recorder], **settings) as omni:
        for recorder.guide in [None, guide] if guide else [None]:
            with progress_bar(f"{label}, forced" if recorder.guide else label) as on_progress:
                [result] = omni.generate(request, on_progress=on_progress)
            trace = result.outputs[0].probe_data.get(recorder.name, Trace())
            trace.picture, trace.seed, trace.dtype = (
                np.asarray(result.images[0]),
                result.seed,
                omni.engine.settings.dtype,
            )
            trace.stream, trace.warnings = result.generator_device, result.warnings
            traces.append(trace)
    return traces
