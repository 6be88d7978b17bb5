"""Sums up a whole set of cases: how many agree, and how far the others are off."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import numpy as np

from omni_parity.budget import MEASURES, worst_of
from omni_parity.report.schema import CaseReport, Checked, MeasureSummary, Summary

_RESAMPLES = 2000
_FACTS_SHOWN = ("device", "version.", "setting.")


def summarise_cases(
    cases: Sequence[CaseReport], reference_facts: Mapping[str, object], candidate_facts: Mapping[str, object]
) -> Summary:
    """The facts are those of each side's `Setup`."""
    measured = {name: [case for case in cases if name in (case.accuracy or {})] for name in MEASURES}
    checks = [case.checked for case in cases if case.checked]
    return Summary(
        num_cases=len(cases),
        num_equal=sum(bool(case.is_equal) for case in cases),
        verdicts=Counter(case.verdict for case in cases),
        measures={name: _summarise_measure(name, own) for name, own in measured.items() if own},
        checked=Checked(
            ops=sum(each.ops for each in checks), module_outputs=sum(each.module_outputs for each in checks)
        ),
        date=datetime.now(UTC).date().isoformat(),
        reference=_shown(reference_facts),
        candidate=_shown(candidate_facts),
    )


def _summarise_measure(name: str, cases: list[CaseReport]) -> MeasureSummary:
    values = [(case.accuracy or {})[name] for case in cases]
    worst = worst_of(name, values)
    interval = None
    if len(values) > 1:  # a bootstrap, as these measures are far from normal
        generator = np.random.default_rng(0)
        means = [generator.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
        interval = np.percentile(means, [2.5, 97.5]).tolist()
    worst_case = cases[values.index(worst)].number
    return MeasureSummary(
        num_cases=len(values), mean=float(np.mean(values)), interval=interval, worst=worst, worst_case=worst_case
    )


def _shown(facts: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in facts.items() if name.startswith(_FACTS_SHOWN) and value is not None}
