"""The two halves of a comparison, recording and checking, as functions that can each run in a fresh process.

Torch has room for only one out-of-tree accelerator in a process, so two targets may not be able to share one.
Importing this module loads no torch.
"""

import gc
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from omni_core import DeviceLostError, SetupError
from omni_core.sdk import choose_platform, load_plugins, log_to_stderr, resolve_settings
from omni_parity.budget import Budget
from omni_parity.cases import USUAL_NUM_EXAMINED, Case
from omni_parity.remote.client import Server, is_url
from omni_parity.report.schema import Report
from omni_parity.settings import ParitySettings

if TYPE_CHECKING:
    from omni_parity.capture.stored.recording import Recording
    from omni_parity.target import Target

T = TypeVar("T")
GivenSettings = dict[str, Any]  # keywords of `Omni`
# The watcher must be in the same process as the model. A target starts any further ranks itself.
ONE_INLINE_WORKER = {"distributed_executor_backend": "inline", "data_parallel_size": 1, "pipeline_parallel_size": 1}
SET_BY_TARGET = {"platform", "dtype", *ONE_INLINE_WORKER}


def target_settings(target: str, given: GivenSettings) -> GivenSettings:
    """The keywords of a `Target` for `PLATFORM[:INDEX][/DTYPE][,NAME=VALUE...]`. A typo is an error now, not later."""
    if is_url(target):
        raise SetupError("a server can be only the candidate of `omni parity run` or `omni parity check`")
    # A value may be a list with commas of its own, as in `host_ops=gelu,silu`.
    device, *assignments = re.split(r",\s*(?=[\w-]+\s*=)", target)
    if "," in device:
        raise SetupError(f"a target's settings are NAME=VALUE, as in cpu/float32,tuned=false; {target!r} has others")
    own = _parse_assignments(assignments)
    platform, slash, dtype = device.strip().partition("/")
    settings = {**given, **own, **ONE_INLINE_WORKER, "platform": platform}
    if slash:
        settings["dtype"] = dtype
    choose_platform(resolve_settings(settings).platform)
    return {**settings, "name_suffix": "".join(f",{assignment.strip()}" for assignment in assignments)}


def _parse_assignments(assignments: list[str]) -> GivenSettings:
    settings: GivenSettings = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if name in SET_BY_TARGET:
            raise SetupError(
                f"a target cannot have the setting {name}; it is one replica, written PLATFORM[:INDEX][/DTYPE]"
            )
        if name in settings:
            raise SetupError(f"a target sets {name} twice")
        settings[name] = value
    return settings


def in_own_process(target: str, work: Callable[[], T]) -> T:
    """Call a picklable function in a new process, and return its result. `target` names it in an error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_work_and_log, work).result()
        except BrokenProcessPool:
            raise DeviceLostError(f"the process that ran {target} died") from None


def _work_and_log(work: Callable[[], T]) -> T:
    log_to_stderr()
    return work()


@dataclass(frozen=True)
class RecordingPlan:
    """What to record, besides the model and the target."""

    cases: list[Case]
    max_bytes: int
    num_examined: int = USUAL_NUM_EXAMINED
    baseline_dtype: str | None = None  # in which the reference's device runs the cases too
    tries_other_streams: bool = False  # of noise, one of which a server may be using


def record_to_file(path: Path, model: str, settings: GivenSettings, plan: RecordingPlan) -> int:
    """Load a model, run the cases, and write the recording. Return how many cases it has."""
    load_plugins()  # some of their hooks must run before torch is imported
    from omni_parity.baseline import add_other_streams, measure_baseline
    from omni_parity.capture.stored.recording import save
    from omni_parity.target import Target

    with Target(model, **settings) as reference:
        recording = reference.record(plan.cases, plan.max_bytes, plan.num_examined)
        if plan.tries_other_streams:
            add_other_streams(reference, recording)
    del reference  # two models may not fit
    if plan.baseline_dtype:
        recording.baseline = measure_baseline(partial(_open_again, model, settings), recording, plan.baseline_dtype)
    save(recording, path, plan.max_bytes)
    return len(recording.cases)


def check_file(
    path: Path,
    model: str | None,
    settings: GivenSettings,
    reproducer_folder: Path,
    budget: Budget,
    num_examined: int = USUAL_NUM_EXAMINED,
    protect: Callable[..., None] | None = None,
) -> Report:
    """Load a model, by default the one that a recording names, and check it against the recording.

    Before any model loads, `protect` is given the recording's values that may name files.
    """
    recording = _load_recording(path)
    from omni_parity.float32_trials import explain_rounding
    from omni_parity.target import Target

    recorded_model = os.path.expanduser(recording.model)
    if protect:
        protect(recorded_model, [(trace.given.text, trace.given.fields) for trace in recording.cases if trace.given])
    if model is None and os.path.isabs(recorded_model) and not os.path.exists(recorded_model):
        raise SetupError(f"the recording's model was at {recording.model}; say where it is here with --model")
    with Target(model or recorded_model, **settings) as candidate:
        report = candidate.check(recording, reproducer_folder, budget, num_examined)
        own_modules = candidate.omni.engine.settings.section(ParitySettings).float32_modules
    del candidate
    explain_rounding(report, recording, partial(_open_again, model or recorded_model, settings), own_modules)
    return report


def check_file_against_server(path: Path, server: Server, budget: Budget) -> Report:
    recording = _load_recording(path)
    from omni_parity.remote.procedure import check_server

    return check_server(server, recording, budget)


def _load_recording(path: Path) -> "Recording":
    load_plugins()
    from omni_parity.capture.stored.recording import SCRIPT_KIND, load

    recording = load(path)
    if recording.kind == SCRIPT_KIND:
        raise SetupError(f"{path} was recorded in a script; check it there, with omni_parity.check")
    return recording


def _open_again(model: str, settings: GivenSettings, **changes: object) -> "Target":
    from omni_parity.target import Target

    gc.collect()  # the last model's modules refer to each other, and may still hold the device's memory
    return Target(model, **{**settings, **changes})
