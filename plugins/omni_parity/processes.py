"""The two halves of the work, and running each in a process of its own: torch has room for one accelerator."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from omni_core import DeviceLostError, SetupError
from omni_core.sdk import choose_platform, load_plugins, resolve_settings

T = TypeVar("T")


def target_settings(target: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings for `PLATFORM[:INDEX][/DTYPE]`, checked now so that a typo costs no run."""
    platform, slash, dtype = target.partition("/")
    alone = {"distributed_executor_backend": "inline", "data_parallel_size": 1, "pipeline_parallel_size": 1}
    settings = {**settings, "platform": platform, **alone} | ({"dtype": dtype} if slash else {})
    choose_platform(resolve_settings(settings).platform)
    return settings


def in_own_process(label: str, work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(work, *arguments).result()
        except BrokenProcessPool:
            raise DeviceLostError(f"the process that ran {label} died") from None


def record_to(path: Path, model: str, settings: dict[str, Any], cases: list[tuple[Any, Any]], budget: int) -> None:
    load_plugins()  # its hooks come before torch
    from omni_parity.capture.recording import save
    from omni_parity.target import Side

    with Side(model, **settings) as side:
        save(side.record(cases, budget), path, budget)


def check_file(path: Path, model: str | None, settings: dict[str, Any], reproducers: Path) -> dict[str, Any]:
    load_plugins()
    from omni_parity.capture.recording import load
    from omni_parity.target import Side

    recording = load(path)
    if recording.kind == "script":
        raise SetupError(f"{path} was recorded in a script; check it there, with omni_parity.check")
    if model is None and Path(recording.model).is_absolute() and not Path(recording.model).is_dir():
        raise SetupError(f"the recording's model was at {recording.model}; say where it is here with --model")
    with Side(model or recording.model, **settings) as side:
        return side.check(recording, reproducers)
