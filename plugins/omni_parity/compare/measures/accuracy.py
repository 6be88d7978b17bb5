"""Measures a candidate's accuracy, and judges it against a budget."""

import numpy as np

from omni_core import GenerationError
from omni_parity.budget import Accuracy, Budget, overruns, usual_budget
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS
from omni_parity.compare.measures.outputs import compare_outputs, output_gap
from omni_parity.report.schema import BudgetCheck, CaseReport, Cause, LossyChange, SetupDifference

HIGHEST_PSNR = 100  # in dB; it stands for equal pictures


def measure_accuracy(kind: str, reference: Trace, candidate: Trace) -> Accuracy:
    """A chat candidate must have followed the reference's tokens. Raise `GenerationError` if it made nothing alike."""
    if candidate.failure:
        raise GenerationError(candidate.failure)
    if kind == CHAT:
        return _compare_logits(reference, candidate)
    output = compare_outputs(kind, reference, candidate)
    if kind == EMBEDDING and output.cosine is not None:
        return {"cosine": min(output.cosine, 1)}
    if kind in VISUAL_KINDS and output.ssim is not None:
        return {"psnr": HIGHEST_PSNR if output.psnr is None else output.psnr, "ssim": output.ssim}
    if kind == EMBEDDING or kind in VISUAL_KINDS:
        raise GenerationError("its output has another shape than the reference's")
    return {"error": output_gap(kind, reference, candidate)}


def _compare_logits(reference: Trace, candidate: Trace) -> Accuracy:
    """The KL divergence in nats, and whether the likeliest token is the same. Each is the mean over the positions."""
    divergences = []
    agreements = []
    for reference_step, candidate_step in zip(reference.steps, candidate.steps, strict=False):
        expected, actual = reference.array(reference_step), candidate.array(candidate_step)
        if expected is None or actual is None:
            continue
        expected, actual = (logits - np.logaddexp.reduce(logits) for logits in (expected, actual))
        is_possible = np.isfinite(expected)
        divergences.append(np.exp(expected[is_possible]) @ (expected[is_possible] - actual[is_possible]))
        agreements.append(expected.argmax() == actual.argmax())
    if not divergences:
        raise GenerationError("no logits were kept to compare")
    return {"kl": max(float(np.mean(divergences)), 0), "top_token": float(np.mean(agreements))}


def declared_changes(setup: list[SetupDifference]) -> list[str]:
    """The lossy transforms that only one side has, if they account for every difference that could be a cause."""
    prefix = "transform."
    lossy = [each for each in setup if each.name.startswith(prefix) and each.is_always_a_cause]
    names = [each.name.removeprefix(prefix) for each in lossy]
    explained = (prefix, "weight.", "the form of", *(f"setting.{name}" for name in names))
    if any(each.is_other_weight or (each.material and not each.name.startswith(explained)) for each in setup):
        return []
    return names


def judge_accuracy(report: CaseReport, kind: str, reference: Trace, repaired: Trace, given: Budget) -> str | None:
    """Hold the candidate to the user's budget. A declared lossy change has a usual one, and is no cause within it.

    `repaired` is a run with any faulty op on the host, so that a broken kernel is not charged to the budget. Return
    the reason if the accuracy could not be measured.
    """
    names = declared_changes(report.setup)
    if not names and not given:
        return None
    budget = dict(given or usual_budget(kind))
    try:
        accuracy = measure_accuracy(kind, reference, repaired)
    except GenerationError as error:
        return f"the budget could not be checked: {error}"
    excess = overruns(budget, [accuracy])

    subject = "the change of target"
    if names:
        subject = f"the declared lossy change ({', '.join(names)})"
        report.lossy = LossyChange(transforms=names, accuracy=accuracy, budget=budget, is_within_budget=not excess)
        report.causes = [cause for cause in report.causes if cause.kind != "setup"]
        report.not_checked.append("faults outside torch's ops that the lossy change's budget leaves room for")
    else:
        report.budget = BudgetCheck(accuracy=accuracy, budget=budget, is_within_budget=not excess)
    if excess:
        evidence = f"{subject} costs too much: {'; '.join(excess)}"
        report.causes.append(Cause(kind="setup" if names else "precision", evidence=evidence))
    else:
        figures = ", ".join(f"{name} is {accuracy[name]:.4g} against {limit:g}" for name, limit in budget.items())
        report.notes.append(f"{subject} is within its budget: {figures}")
    return None
