"""Measures many cases quickly: in batches, as they are deployed, with nothing hooked.

A reply runs twice. One run is free and unwatched. The other follows the recorded tokens, while its logits are read.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from uuid import uuid4

from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT
from omni_parity.compare.causes import noise_cause
from omni_parity.compare.measures.accuracy import accuracy_or_none
from omni_parity.compare.measures.metrics import first_difference, step_errors
from omni_parity.compare.measures.outputs import are_equal_outputs, compare_outputs, output_gap
from omni_parity.compare.measures.replies import add_first_other_token, compare_distributions
from omni_parity.compare.runs import Candidate, Replay
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import CaseReport

_THUMBNAIL_SIDE = 192


class Screened(NamedTuple):
    """What the batches have shown of one case. Its verdict has yet to be confirmed."""

    report: CaseReport
    error: float  # the largest relative error of a reply's logits, or that of any other output
    is_suspect: bool  # whether something besides the size of that error calls for a closer look
    deployed: Trace


def screen(candidate: Candidate, cases: Sequence[Trace], tolerance: float, epsilon: float) -> Iterator[Screened]:
    """Yield the result of each case. Two tokens are nearly tied only within `tolerance`, which is a relative error."""
    kind = candidate.kind.name
    free_salt, forced_salt = ({"cache_salt": uuid4().hex} if kind == CHAT else {} for _ in range(2))
    for start in range(0, len(cases), candidate.batch_size):
        batch = cases[start : start + candidate.batch_size]
        label = f"{start + len(batch)} of {len(cases)} cases"
        free = candidate.replay_together([Replay(case, None, free_salt) for case in batch], label)
        if kind != CHAT:
            yield from (_screen_output(kind, *pair) for pair in zip(batch, free, strict=True))
            continue
        replays = [Replay(case, _following(case, own), forced_salt) for case, own in zip(batch, free, strict=True)]
        forced = candidate.replay_together(replays, f"{label}, under the recorded tokens")
        yield from (_screen_reply(*runs, tolerance, epsilon) for runs in zip(batch, free, forced, strict=True))


def _following(reference: Trace, free: Trace) -> RunOptions:
    tokens = reference.token_ids()
    return RunOptions(0, reference, tokens, kept_step=first_difference(tokens, free.token_ids()))


def _screen_output(kind: str, reference: Trace, deployed: Trace) -> Screened:
    report = _begin_report(kind, reference, deployed)
    report.accuracy = report.mended_accuracy = accuracy_or_none(kind, reference, deployed)
    whole_numbers = [(name, info) for name, info in reference.arrays.items() if not info.is_float]
    is_suspect = any(deployed.arrays.get(name) != info for name, info in whole_numbers)
    return Screened(report, report.gap, is_suspect or report.accuracy is None, deployed)


def _screen_reply(reference: Trace, deployed: Trace, forced: Trace, tolerance: float, epsilon: float) -> Screened:
    report = _begin_report(CHAT, reference, deployed)
    report.accuracy = report.mended_accuracy = accuracy_or_none(CHAT, reference, forced)
    error = max(step_errors(reference, forced), default=0.0)
    report.gap = max(report.gap, error)
    report.output.positions = compare_distributions(reference, forced)
    add_first_other_token(report.output, reference, deployed, forced, [tolerance] * len(reference.steps))
    has_parted_by_rounding = report.output.margin is not None and report.output.near_tie is not False
    is_sound = (report.is_equal or has_parted_by_rounding) and forced.prompt_ids == reference.prompt_ids
    is_suspect = not is_sound or report.accuracy is None or noise_cause(reference, forced, epsilon) is not None
    return Screened(report, error, is_suspect, deployed)


def _begin_report(kind: str, reference: Trace, deployed: Trace) -> CaseReport:
    return CaseReport(
        verdict="rounding",
        seed=reference.request.get("seed"),
        request=reference.request,
        is_equal=are_equal_outputs(kind, reference, deployed),
        is_examined=False,
        gap=MAX_DISTANCE if deployed.failure else output_gap(kind, reference, deployed),
        output=compare_outputs(kind, reference, deployed, _THUMBNAIL_SIDE),
        notes=[f"the candidate failed: {deployed.failure}"] if deployed.failure else [],
    )
