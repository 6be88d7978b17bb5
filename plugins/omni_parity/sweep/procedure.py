"""Runs a sweep's targets one after another, and chooses among them. Importing this module loads no torch."""

import shlex
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from omni_core import OmniError
from omni_core.sdk import describe, load_plugins
from omni_parity.budget import MEASURES, Budget, measures_of
from omni_parity.cases import VISUAL_KINDS, Case
from omni_parity.local_paths import without_folders
from omni_parity.processes import ONE_INLINE_WORKER, GivenSettings, in_own_process, target_settings
from omni_parity.sweep.schema import Row, Sweep


def run_sweep(
    model: str,
    reference: str,
    candidates: list[str],
    given: GivenSettings,
    cases: list[Case],
    budget: Budget,
    rounds: int,
) -> Sweep:
    """`given` are the settings that all the targets share. With no `candidates`, a few presets are tried."""
    reference_settings = target_settings(reference, given)
    for candidate in candidates:
        target_settings(candidate, given)  # a typo must not wait for the reference

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reference")
        work = partial(_call_side, "measure_reference", model, reference_settings, cases, budget, rounds, path)
        sweep: Sweep = in_own_process(reference, work)
        sweep.rows[0].flags = _as_flags(reference_settings)

        def measure(target: str) -> Row:
            settings = target_settings(target, given)
            work = partial(_call_side, "measure_candidate", model, settings, budget, rounds, path)
            try:
                row = in_own_process(target, work)
            except OmniError as error:
                return Row(name=without_folders(target), role="candidate", failure=describe(error))
            row.flags = _as_flags(settings)
            return row

        rows = []
        for target in dict.fromkeys(candidates or _presets(reference, sweep.kind)):
            row = measure(target)
            rows.append(row)
            is_worth_mending = row.over_budget or not budget
            if row.exempt_patterns and is_worth_mending and "exempt" not in row.flags:
                rows.append(measure(f"{target},quantization_exempt={','.join(row.exempt_patterns)}"))

    sweep.rows += sorted(rows, key=partial(_inaccuracy, measures_of(sweep.kind)[0]))
    for row in sweep.rows:
        if row.seconds:
            row.speedup = statistics.median(sweep.rows[0].seconds) / statistics.median(row.seconds)
    if budget:
        _choose(sweep)
    return sweep


def _call_side(name: str, *arguments: object) -> Any:
    load_plugins()  # some of their hooks must run before torch is imported
    from omni_parity.sweep import sides

    return getattr(sides, name)(*arguments)


def _presets(reference: str, kind: str) -> list[str]:
    device, comma, settings = reference.partition(",")
    platform, _, dtype = device.partition("/")
    changes = ["quantization=int8", "quantization=int4"]
    if kind in VISUAL_KINDS:
        changes.append("step_cache=first_block")
    presets = [f"{reference},{change}" for change in changes if change.partition("=")[0] not in settings]
    if dtype in ("", "float32"):
        presets.insert(0, f"{platform}/bfloat16{comma}{settings}")
    return presets


def _inaccuracy(measure: str, row: Row) -> float:
    if row.failure:
        return float("inf")
    mean = row.accuracy[measure].mean
    return -mean if MEASURES[measure].is_better_high else mean


def _choose(sweep: Sweep) -> None:
    """Name the fastest target that fits the budget. One that breaks it on the held-out inputs is passed over."""
    fitting = [row for row in sweep.rows if row.speedup and not row.over_budget]
    for row in sorted(fitting, key=lambda row: -(row.speedup or 0)):
        if row.held_out_over_budget:
            sweep.notes.append(f"{row.name} fits, but not on the held-out inputs: {row.held_out_over_budget[0]}")
            continue
        sweep.choice = row.name
        break
    if not sweep.num_held_out:
        sweep.notes.append("the choice is not confirmed, as there were too few inputs to hold any back")


def _as_flags(settings: GivenSettings) -> str:
    words = []
    for name, value in settings.items():
        if name in (*ONE_INLINE_WORKER, "name_suffix"):
            continue
        flag = name.replace("_", "-")
        text = str(value)
        if text.lower() in ("true", "false"):
            words.append(f"--{flag}" if text.lower() == "true" else f"--no-{flag}")
        else:
            words += [f"--{flag}", text]
    return shlex.join(words)
