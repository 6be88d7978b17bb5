"""Checks all the cases of a recording.

To *examine* a case is to put it through the whole of `procedure`, which takes many runs. So only a few are examined at
first. The others are *screened*: measured in batches. A screened case is examined too if it stands out from those that
have passed.
"""

from collections.abc import Callable, Sequence

from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, evenly_spaced
from omni_parity.compare.measures.steps import FREE_RUN_MARGIN
from omni_parity.compare.runs import Candidate
from omni_parity.compare.screening import Screened, screen
from omni_parity.ops.jitter import coarsest_epsilon, rounding_error
from omni_parity.report.schema import PASSING, CaseReport

_STANDS_OUT = 3  # times the largest error that has been shown to be rounding
_MORE_AFTER_FAILURE = 2  # cases that are still examined once one has failed
_NOT_EXAMINED = "single modules and ops in {} cases that were only screened"

# It is given a case, and its output in a batch if there is one.
Examine = Callable[[Trace, Trace | None], CaseReport]


def check_set(candidate: Candidate, recording: Recording, num_examined: int, examine: Examine) -> list[CaseReport]:
    """Return a report for each case, in the recording's order."""
    cases = recording.cases
    reports = {index: examine(cases[index], None) for index in _first_to_examine(recording, num_examined)}
    others = [index for index in range(len(cases)) if index not in reports]
    epsilon = coarsest_epsilon(recording.dtype, candidate.dtype)
    least = 0 if candidate.is_bit_exact else FREE_RUN_MARGIN * rounding_error(epsilon)
    tolerance = max([least, *(step.band for report in reports.values() for step in report.steps)])
    screened = screen(candidate, [cases[index] for index in others], tolerance, epsilon)

    examinations_left = _MORE_AFTER_FAILURE
    for index, result in sorted(zip(others, screened, strict=True), key=lambda pair: -pair[1].error):
        examined = [report for report in reports.values() if report.is_examined]
        # A case that was recorded alone may still be equal to the bit when it runs alone.
        may_be_identical = cases[index].passes and all(report.verdict == "identical" for report in examined)
        limit = 0 if may_be_identical else max(least, _rounding_level(recording.kind, examined))
        has_failed = any(report.verdict not in PASSING for report in examined)
        if result.error <= limit and not result.is_suspect:
            reports[index] = _passed(result.report)
        elif has_failed and not examinations_left:
            reports[index] = _left_unexplained(result, examined, max(tolerance, limit))
        else:
            examinations_left -= has_failed
            reports[index] = examine(cases[index], result.deployed)
    return [reports[index] for index in range(len(cases))]


def _first_to_examine(recording: Recording, count: int) -> list[int]:
    """A reply can be examined best if its modules were recorded, and cannot be screened in a format before 5."""
    if recording.kind == CHAT:
        whole = [index for index, trace in enumerate(recording.cases) if trace.passes or not trace.likely]
        if len(whole) >= count:
            return whole
        return sorted({*whole, *evenly_spaced(len(recording.cases), count)})
    return evenly_spaced(len(recording.cases), count)


def _rounding_level(kind: str, examined: Sequence[CaseReport]) -> float:
    """The largest error that needs no closer look."""
    errors = [0.0]
    for report in examined:
        has_passed = report.verdict in PASSING
        if kind == CHAT:  # with its faulty ops on the host, even a case that fails shows what rounding does
            errors += [step.mended_error for step in report.steps if has_passed or step.mended_error <= step.band]
        elif has_passed:
            errors.append(report.output.relative_error or 0)
    return _STANDS_OUT * max(errors)


def _passed(report: CaseReport) -> CaseReport:
    report.verdict = "rounding" if report.gap else "identical"
    report.add_omission(_NOT_EXAMINED, 1)
    return report


def _left_unexplained(result: Screened, examined: Sequence[CaseReport], tolerance: float) -> CaseReport:
    report = result.report
    has_cause = any(each.causes for each in examined)
    report.verdict = "differs" if has_cause and result.error > tolerance else "inconclusive"
    report.notes.append("it stands out too, and was not examined; mend what the other cases show, and check again")
    report.add_omission(_NOT_EXAMINED, 1)
    return report
