"""Forces the candidate along the recording, and checks its ops and the outputs of its modules.

Checking every op whole is slow. So ops are checked only in a sample of the passes, and a large op only in a sample of
its elements. The run is repeated if the modules show that those samples have missed something.
"""

from typing import NamedTuple

from omni_parity.capture.options import Inspection, sample_passes
from omni_parity.capture.stored.trace import PassKey, Trace
from omni_parity.compare.causes import Evidence, explain_inspection, op_cause, setup_cause
from omni_parity.compare.deviations import Deviation, ModuleComparison, compare_compiled, compare_modules
from omni_parity.compare.measures.metrics import first_difference
from omni_parity.compare.measures.outputs import fault_after_modules
from omni_parity.compare.measures.replies import add_first_other_token
from omni_parity.compare.runs import CaseRuns
from omni_parity.ops.checks.allowance import HostAllowance
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.report.schema import Cause, OutputComparison

_MAX_RUNS = 4
_SAMPLER_ROUNDING = 1e-5  # the relative error of its scores, which are in float32


class ForcedRun(NamedTuple):
    trace: Trace
    inspection: Inspection
    modules: ModuleComparison
    compiled: list[Deviation]  # of compiled code, from the same code uncompiled


def inspect_forced_runs(runs: CaseRuns, evidence: Evidence) -> ForcedRun:
    """Make forced runs, each of which learns from the one before where to look, and return the last."""
    sampled_passes = sample_passes(runs.reference)
    if runs.reference.likely and not runs.reference.passes:  # only its tokens were recorded, but its ops can be checked
        sampled_passes = sample_passes(runs.run("with hooks", record_passes=True))
    suspects: frozenset[str] = frozenset()
    close_look: frozenset[tuple[PassKey, str]] = frozenset()
    for _ in range(_MAX_RUNS):
        auditor = Auditor(suspects, HostAllowance(runs.candidate.host_seconds))
        inspection = Inspection(sampled_passes, runs.jitter, auditor, close_look=close_look)
        trace = runs.run("op by op", record_passes=True, inspection=inspection)
        modules = compare_modules(runs.reference, trace, inspection, runs.epsilon)
        if not modules.deviations or auditor.allowance.is_spent:
            break

        first = modules.deviations[0]
        places = frozenset((first.pass_key, module) for module in (first.module, first.culprit))
        if auditor.suspects != suspects:  # an op may have been wrong before it was first caught
            suspects = frozenset(auditor.suspects)
        elif first.argument or auditor.uncorrected_ops:
            break
        elif first.pass_key not in sampled_passes:
            sampled_passes |= {first.pass_key}
            close_look |= places
        elif auditor.num_sampled and not evidence.material_setup and not places <= close_look:
            close_look |= places
        else:
            break

    evidence.faulty_ops = list(auditor.findings.values())
    if trace.failure:
        evidence.doubts.append(f"the run that checks ops and modules failed: {trace.failure}")
    return ForcedRun(trace, inspection, modules, compare_compiled(trace, inspection, runs.epsilon))


def prove_faulty_ops(runs: CaseRuns, free: Trace, forced: ForcedRun, evidence: Evidence) -> Trace:
    """Move the faulty ops to the host one by one, to prove each. Return the free run that has them all there."""
    for finding in evidence.faulty_ops:
        cause = op_cause(finding)
        evidence.causes.append(cause)
        if finding.is_transfer:
            continue
        if forced.inspection.auditor.allowance.is_spent:
            cause.evidence += "; there is no proof, as the host would take too long to compute it for a whole run"
            continue
        gap_before = runs.gap(free)
        free = runs.use_host_for(finding.op)
        cause.add_proof(gap_before, gap_after=runs.gap(free))
    return free


def check_sampler(runs: CaseRuns, free: Trace, evidence: Evidence) -> None:
    """If a `free` reply has other tokens, check the ops that picked them, and then the sampler as a whole.

    Under the recorded tokens, the sampler gets logits that leave it no choice, so a fault there has no effect.
    """
    if free.failure or free.token_ids() == runs.reference.token_ids():
        return
    _check_sampler_ops(runs, free, evidence)
    if not evidence.causes:
        _check_sampler_choices(runs, evidence)


def _check_sampler_choices(runs: CaseRuns, evidence: Evidence) -> None:
    """Given the reference's logits and noise, a sampler must pick the reference's tokens."""
    reference = runs.reference
    if reference.logits(0) is None:
        return
    given = runs.run("the sampler, on the recorded logits", tokens=None, forces_steps=True)
    index = first_difference(reference.token_ids(), given.token_ids())
    if given.failure or index is None or (index < len(reference.steps) and reference.logits(index) is None):
        return
    race = OutputComparison()
    add_first_other_token(race, reference, given, reference, [_SAMPLER_ROUNDING] * len(reference.steps))
    if race.near_tie:
        return
    seen = f"given the recorded logits and noise, the sampler picks another token {index + 1}"
    if race.first_other_token is None:
        seen = "given the recorded logits and noise, the reply ends at another token"
    if evidence.material_setup:
        evidence.causes.append(setup_cause(evidence.material_setup))
    else:
        evidence.causes.append(
            Cause(kind="kernel", part="sampler", step=index + 1, evidence=f"{seen}; its ops are right")
        )


def _check_sampler_ops(runs: CaseRuns, free: Trace, evidence: Evidence) -> None:
    auditor = Auditor(allowance=HostAllowance(runs.candidate.host_seconds))
    inspection = Inspection(frozenset(), runs.jitter, auditor)  # so only the ops between the passes are checked
    runs.run("the sampler, op by op", tokens=None, inspection=inspection)
    for finding in [finding for finding in auditor.findings.values() if not finding.is_transfer]:
        cause = next((cause for cause in evidence.causes if cause.op == finding.op), None)
        if cause is None:
            cause = op_cause(finding)
            evidence.causes.append(cause)
            evidence.faulty_ops.append(finding)
        elif any(cause.modules or ()):  # it is wrong in the model too, and has its proof
            continue
        cause.part = "sampler"
        cause.evidence += "; the sampler calls it, so the error below is the share of the reply that differs"
        gap_before = runs.output_gap(free)
        free = runs.use_host_for(finding.op, tokens=None)
        cause.add_proof(gap_before, gap_after=runs.output_gap(free))


def explain_forced_run(runs: CaseRuns, watched: Trace, free: Trace, forced: ForcedRun, evidence: Evidence) -> None:
    """Find the cause of any module that still deviates, although the forced run has corrected every faulty op.

    That may be the setup, noise from outside the request's stream, an overflow, the module's own code, or the
    compiler. If no module deviates, the code after the last one may still be wrong.
    """
    auditor = forced.inspection.auditor
    untracked_noise = runs.reference.untracked_noise + watched.untracked_noise
    explanation = explain_inspection(forced.modules, forced.compiled, auditor, evidence.setup, untracked_noise)
    evidence.causes += explanation.causes
    if explanation.doubt:
        evidence.doubts.insert(0, explanation.doubt)  # it says more than that a run failed
    if explanation.blames_compiler:
        explanation.causes[0].add_proof(runs.gap(free), gap_after=runs.gap(runs.run_without_compiler()))
    if explanation.causes or forced.modules.deviations or auditor.uncorrected_ops:
        return
    cause = fault_after_modules(runs.kind, runs.reference, forced.trace, runs.epsilon)
    if cause:
        evidence.causes.append(setup_cause(evidence.material_setup) if evidence.material_setup else cause)
