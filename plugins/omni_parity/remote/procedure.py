"""Checks each case of a recording against a server, and holds the set to a budget."""

import time
from collections.abc import Callable, Sequence

from omni_core import GenerationError, Progress, SetupError
from omni_core.sdk import describe, progress_bar
from omni_parity.budget import Budget, measures_of, overruns, require_measures
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.budgets import hold_to_budget
from omni_parity.local_paths import without_folders
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.remote.client import RefusedError, Server
from omni_parity.remote.outputs import PictureCheck, VectorCheck
from omni_parity.remote.replies import ReplyCheck
from omni_parity.report.schema import CaseReport, Cause, Report
from omni_parity.report.summary import report_on

# No tolerance can be measured from outside. These leave room for half precision, and none for 4-bit weights.
_USUAL_BUDGET = {"kl": 0.003, "cosine": 0.999, "psnr": 30}
_ANOTHER_MODEL = {"kl": 1, "cosine": 0.9}  # beyond what quantisation does
_UNSEEN = "the server's weights, modules and ops, which cannot be seen from outside"


def check_server(server: Server, recording: Recording, budget: Budget) -> Report:
    kind = recording.kind
    require_measures(budget, kind)
    budget = budget or _limits_for(kind, _USUAL_BUDGET)
    check_case = _check_for(server, recording, budget)
    started = time.perf_counter()
    server.choose_model(without_folders(recording.model))

    cases = []
    with progress_bar(server.url) as draw_progress:
        for done, reference in enumerate(recording.cases, 1):
            cases.append(_report_case(check_case, reference))
            draw_progress(Progress("", done, len(recording.cases)))
    _note_another_model(cases, kind)
    held = hold_to_budget(cases, kind, budget, subject="the server's difference")
    model = without_folders(server.model)
    report = report_on(recording, cases, server.url, {"server": server.url, "served model": model}, None, held)
    report.candidate_model = model
    report.seconds = time.perf_counter() - started
    return report


def _check_for(server: Server, recording: Recording, budget: Budget) -> Callable[[Trace, CaseReport], None]:
    if recording.kind == CHAT:
        return ReplyCheck(server, recording)
    if recording.kind == EMBEDDING:
        return VectorCheck(server, recording, budget)
    if recording.kind == PictureCheck.kind:
        return PictureCheck(server, recording, budget)
    raise SetupError(f"a server is compared on replies, vectors or pictures, and this model's kind is {recording.kind}")


def _report_case(check_case: Callable[[Trace, CaseReport], None], reference: Trace) -> CaseReport:
    request = reference.request
    report = CaseReport(verdict="rounding", seed=request.get("seed"), request=request, gap=MAX_DISTANCE)
    report.is_examined = False
    report.not_checked = [_UNSEEN]
    try:
        check_case(reference, report)
    except RefusedError as error:
        report.verdict = "inconclusive"
        report.notes.append(str(error))
    except (LookupError, TypeError, AttributeError, ValueError, OSError) as error:
        raise GenerationError(f"the server's answer does not have OpenAI's form: {describe(error)}") from None
    if report.causes:
        report.verdict = "differs"
    return report


def _note_another_model(cases: Sequence[CaseReport], kind: str) -> None:
    measured = [case for case in cases if case.mended_accuracy]
    limits = _limits_for(kind, _ANOTHER_MODEL)
    excess = overruns(limits, [case.mended_accuracy or {} for case in measured]) if measured else []
    for case in measured:
        if excess and overruns(limits, [case.mended_accuracy or {}]):
            figure = excess[0].partition(",")[0]
            evidence = f"on the same tokens, {figure}; so the server has another model, or a fault inside it"
            case.causes.append(Cause(kind="setup", evidence=evidence))
            case.verdict = "differs"


def _limits_for(kind: str, limits: Budget) -> Budget:
    return {name: limit for name, limit in limits.items() if name in measures_of(kind)}
