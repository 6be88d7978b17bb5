"""Proves where large rounding comes from, by loading the model again with the suspected modules in float32."""

import logging
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from omni_core import DeviceOutOfMemoryError, GenerationError, SetupError
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT
from omni_parity.compare.measures.accuracy import measure_accuracy
from omni_parity.compare.measures.outputs import output_gap
from omni_parity.report.schema import CaseReport, Report, RoundingSource
from omni_parity.report.text import has_large_rounding
from omni_parity.target import Target

_MOST_CASES = 3
_MOST_TRIED_ALONE = 3
_AS_GOOD = 1.5  # times the error that the whole group leaves
_ENOUGH = 0.5  # of the error must go, for the modules to be named as its source
_log = logging.getLogger("omni_core")


def explain_rounding(
    report: Report, recording: Recording, open_target: Callable[..., Target], already: str | None
) -> None:
    """If rounding alone breaks the budget, or is a good part of what another seed does, add where it comes from.

    `open_target` loads the candidate with further settings. `already` is its own `float32_modules`.
    """
    cases = [case for case in report.cases if case.suspects and _error_of(recording.kind, case)]
    if not (cases and has_large_rounding(report)):
        return
    if recording.dtype != "float32":
        report.cases[0].notes.append("to see where this rounding comes from, record the reference in float32")
        return
    cases = sorted(cases, key=lambda case: -_error_of(recording.kind, case))[:_MOST_CASES]
    traces = [recording.cases[(case.number or 1) - 1] for case in cases]
    before = fmean(_error_of(recording.kind, case) for case in cases)

    def attempt(modules: list[str]) -> RoundingSource | None:
        modules = [*(already.split(",") if already else ()), *modules]
        _log.info("the rounding is large; trying %s in float32", ", ".join(modules))
        try:
            with open_target(float32_modules=",".join(modules)) as target:
                source = _try_modules(target, modules, traces, before)
                if not source.is_spread_evenly and report.candidate_cost:
                    source.seconds_before = report.candidate_cost.seconds
                    source.seconds_after = target.time(recording.cases[0])
                return source
        except (SetupError, GenerationError, DeviceOutOfMemoryError) as error:
            report.cases[0].notes.append(f"{', '.join(modules)} could not be tried in float32: {error}")
            return None

    report.rounding = _search(cases[0].suspects, attempt)


def _search(groups: list[list[str]], attempt: Callable[[list[str]], RoundingSource | None]) -> RoundingSource | None:
    """The first group that removes enough, or else the one that removes the most."""
    tried = []
    for group in groups:
        source = attempt(group)
        if source and not source.is_spread_evenly:
            # One member may do it all. A module's own code does nothing without the part that it calls.
            can_be_split = 1 < len(group) <= _MOST_TRIED_ALONE and not any(name.endswith(".forward") for name in group)
            for single in (attempt([name]) for name in group if can_be_split):
                if single and not single.is_spread_evenly and single.error_after <= _AS_GOOD * source.error_after:
                    return single
            return source
        tried += [source] if source else []
    return min(tried, key=lambda source: source.error_after, default=None)


def _error_of(kind: str, case: CaseReport) -> float:
    """KL grows with the square of the logits' error, so a reply's error is its root."""
    return math.sqrt((case.accuracy or {}).get("kl", 0)) if kind == CHAT else case.output.relative_error or 0


def _try_modules(target: Target, modules: list[str], traces: Sequence[Trace], before: float) -> RoundingSource:
    after = fmean(_error_on(target, trace) for trace in traces)
    return RoundingSource(
        modules=modules,
        error_before=before,
        error_after=after,
        is_spread_evenly=after > (1 - _ENOUGH) * before,
    )


def _error_on(target: Target, reference: Trace) -> float:
    kind = target.kind.name
    options: dict[str, Any] = {"reference": reference, "tokens": reference.token_ids()} if kind == CHAT else {}
    trace = target.replay(reference, "in part in float32", RunOptions(2 * reference.store.num_bytes, **options))
    if trace.failure:
        raise GenerationError(trace.failure)
    return (
        math.sqrt(measure_accuracy(kind, reference, trace)["kl"])
        if kind == CHAT
        else output_gap(kind, reference, trace)
    )
