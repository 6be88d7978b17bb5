"""Completes the report of one case from the evidence. There is a function for each way in which a check can end."""

from omni_parity.capture.stored.trace import Trace
from omni_parity.compare import coverage
from omni_parity.compare.budgets import declared_changes
from omni_parity.compare.causes import Evidence, noise_cause, setup_cause
from omni_parity.compare.forced_runs import ForcedRun
from omni_parity.compare.measures.metrics import step_errors
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.report.schema import CaseReport, Cause


def conclude_without_gap(report: CaseReport, reference: Trace, evidence: Evidence) -> None:
    report.not_checked = evidence.not_checked + coverage.not_shown(reference)
    if evidence.causes:
        report.verdict = "differs"
        report.causes = evidence.causes
    elif reference.steps or reference.has_output:
        report.not_checked.insert(0, "single modules and ops, as the results are equal to the bit")
    else:
        report.verdict = "inconclusive"
        report.notes = ["there is nothing to compare: the runner shows no steps, and its output no arrays or text"]


def conclude_with_wrong_transfers(report: CaseReport, transfer_fault: str) -> None:
    report.verdict = "differs"
    report.causes = [Cause(kind="kernel", op="to", evidence=f"the transfers are wrong: {transfer_fault}")]
    report.not_checked = ["weights, modules and ops, as parity cannot read the device's tensors"]


def conclude_bit_exact(
    report: CaseReport, reference: Trace, watched: Trace, bits: BitCheck, evidence: Evidence
) -> None:
    """Name the cause of a difference between two bit-exact sides, where rounding explains nothing."""
    setup = setup_cause(evidence.material_setup) if evidence.material_setup else None
    report.causes = [cause for cause in (setup, noise_cause(reference, watched, 0), bits.cause) if cause]
    if not report.causes:
        step = next((step for step, error in enumerate(step_errors(reference, watched), 1) if error), None)
        reason = "every op here has the definition's bits, so the reference's do not, or the model's code differs"
        report.causes = [Cause(kind="setup", evidence=reason, step=step)]
    report.verdict = "differs"
    report.setup = evidence.setup
    report.not_checked = ["the ops after the first whose bits differ"]


def conclude(report: CaseReport, reference: Trace, deployed: Trace, forced: ForcedRun, evidence: Evidence) -> None:
    """Fill in the report of a full check, and give the verdict. A budget may still change that."""
    report.causes = evidence.causes_in_order()
    if declared_changes(evidence.setup):  # they are held to a budget instead
        report.causes = [cause for cause in report.causes if cause.kind != "setup"]
    report.setup = evidence.setup
    report.notes = evidence.doubts[:1] + evidence.remarks
    if deployed.failure:
        report.notes.append(f"the candidate failed: {deployed.failure}")
    if not evidence.causes:
        # These are correct ops that could still matter, such as a cast that changes whole numbers.
        hazards = forced.inspection.auditor.hazards
        for hazard in filter(None, [hazards.unseeded_draw, hazards.lossy_cast]):
            report.notes.append(f"{hazard.fault.evidence} ({hazard.place.module})")
    coverage.add_coverage(report, reference, forced.modules, forced.inspection)
    report.not_checked += evidence.not_checked + coverage.not_shown(reference)

    if report.causes:
        report.verdict = "differs"
    elif evidence.doubts:
        report.verdict = "inconclusive"
    else:
        report.verdict = "rounding"
