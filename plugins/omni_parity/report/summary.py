"""Sums up a whole set of cases: how many agree, and how far the others are off."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import numpy as np

from omni_parity.budget import MEASURES, worst_of
from omni_parity.capture.stored.recording import Recording
from omni_parity.local_paths import without_folders
from omni_parity.report.schema import BudgetCheck, CaseReport, Checked, MeasureSummary, Report, Summary, summarise

_RESAMPLES = 2000
Identity = dict[str, object]  # what a side is, by name: its weights, device, versions and settings


def report_on(
    recording: Recording,
    cases: Sequence[CaseReport],
    candidate: str,
    identity: Identity,
    dtype: str | None,
    budget: BudgetCheck | None,
) -> Report:
    """The report of a recording's cases, which are in its order. `dtype` is the candidate's, if that is known."""
    for number, (case, trace) in enumerate(zip(cases, recording.cases, strict=True), start=1):
        case.number = number
        case.id = trace.id
        if case.output.relative_error is not None:
            case.output.two_seeds_error = recording.two_seeds_error
        for position in case.output.positions or ():
            position.text = recording.token_texts.get(position.token)
    accuracies = {case.number or 0: case.accuracy for case in cases}
    if cases[0].calls:
        accuracies = {number: call.accuracy for number, call in enumerate(cases[0].calls, 1)}
    summary = Summary(
        num_cases=len(cases),
        num_equal=sum(bool(case.is_equal) for case in cases),
        num_examined=sum(case.is_examined for case in cases),
        verdicts=Counter(case.verdict for case in cases),
        measures=summarise_measures(accuracies),
        budget=budget,
        checked=Checked(
            ops=sum(case.checked.ops for case in cases if case.checked),
            module_outputs=sum(case.checked.module_outputs for case in cases if case.checked),
        ),
        date=datetime.now(UTC).date().isoformat(),
        reference=recording.setup.identity(),
        candidate=identity,
    )
    if recording.baseline and dtype in (None, recording.baseline.dtype):
        summary.baseline = recording.baseline
    model, reference = without_folders(recording.model), without_folders(recording.target)
    report = summarise(cases, summary, kind=recording.kind, model=model, reference=reference, candidate=candidate)
    report.reference_cost = recording.cost
    report.reference_fast_paths = recording.fast_paths
    return report


def summarise_measures(accuracies: Mapping[int, Mapping[str, float] | None]) -> dict[str, MeasureSummary]:
    """`accuracies` are by the case's number."""
    summaries = {}
    for name in MEASURES:
        values = {number: accuracy[name] for number, accuracy in accuracies.items() if accuracy and name in accuracy}
        if values:
            summaries[name] = _summarise_measure(name, list(values), list(values.values()))
    return summaries


def _summarise_measure(name: str, numbers: list[int], values: list[float]) -> MeasureSummary:
    worst = worst_of(name, values)
    interval = None
    if len(values) > 1:  # a bootstrap, as these measures are far from normal
        generator = np.random.default_rng(0)
        means = [generator.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
        interval = np.percentile(means, [2.5, 97.5]).tolist()
    worst_case = numbers[values.index(worst)]
    return MeasureSummary(
        num_cases=len(values), mean=float(np.mean(values)), interval=interval, worst=worst, worst_case=worst_case
    )
