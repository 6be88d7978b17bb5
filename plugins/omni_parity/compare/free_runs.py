"""Judges the candidate's free runs, those that follow their own path, once no op or module is found at fault."""

from omni_parity.capture import compiled
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT
from omni_parity.compare.causes import Evidence, compiler_cause, setup_cause
from omni_parity.compare.deviations import locate_compiled_change
from omni_parity.compare.forced_runs import ForcedRun
from omni_parity.compare.measures.arrays import describe_excess
from omni_parity.compare.measures.metrics import step_errors
from omni_parity.compare.measures.outputs import are_equal_outputs, output_gap
from omni_parity.compare.measures.replies import add_first_other_token, compare_distributions
from omni_parity.compare.measures.steps import FREE_RUN_MARGIN, first_drifting_step, measure_steps
from omni_parity.compare.runs import CaseRuns
from omni_parity.ops.jitter import is_half_precision, rounding_error
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import CaseReport, StepError


def judge_free_run(
    runs: CaseRuns, deployed: Trace, same_inputs: Trace, repaired: Trace, forced: ForcedRun, evidence: Evidence
) -> list[StepError]:
    """Return the error and the tolerance of each step. If no cause is known, note where rounding is exceeded."""
    # With no jitter, each step gets the least tolerance. Where a cause is known and that is enough, it saves a run.
    steps = measure_steps(runs.reference, same_inputs, repaired, None, runs.epsilon)
    if evidence.causes and not first_drifting_step(steps):
        return steps
    jittered = runs.jittered
    if jittered.failure and not repaired.failure:
        evidence.doubts.append(f"the run that measures the effect of rounding failed: {jittered.failure}")
    steps = measure_steps(runs.reference, same_inputs, repaired, jittered, runs.epsilon)

    drifting_step = first_drifting_step(steps)
    output_excess = _describe_output_excess(runs, deployed, jittered)
    if evidence.causes or not (drifting_step or output_excess or deployed.failure):
        return steps

    if evidence.material_setup and (drifting_step or output_excess):
        cause = setup_cause(evidence.material_setup)  # it acts outside the modules, as a sampler's config does
        cause.step = drifting_step
        evidence.causes.append(cause)
        return steps
    uncompiled = _run_that_is_right_uncompiled(runs, repaired, jittered)
    if uncompiled:
        seen = "the run is further from the reference than rounding explains"
        cause = compiler_cause(seen, locate_compiled_change(forced.inspection), drifting_step)
        if runs.kind == CHAT and cause.module is None:  # the compiler has changed no module's output
            cause.part = "graphs"
            cause.evidence = f"when its steps are replayed as graphs, {seen}; the plain run is right"
        elif runs.kind == CHAT:
            cause.evidence += ", or else the graph that replays it"
        cause.add_proof(max(runs.gap(repaired), runs.output_gap(deployed)), gap_after=runs.gap(uncompiled))
        evidence.causes.append(cause)
    elif deployed.failure:
        evidence.doubts.append(deployed.failure)
    elif drifting_step and not evidence.doubts:
        evidence.doubts.append(_describe_drift(runs, repaired, drifting_step))
    elif output_excess:
        evidence.doubts.append(output_excess)
    return steps


def _describe_output_excess(runs: CaseRuns, trace: Trace, jittered: Trace) -> str | None:
    reference = runs.reference
    if trace.failure:
        return None
    if runs.kind == CHAT and reference.steps and (reference.passes or reference.likely):
        # Other tokens are judged by their logits, in `judge_reply`.
        has_same_tokens = trace.token_ids() == reference.token_ids()
        return "equal tokens give another text" if has_same_tokens and trace.text != reference.text else None
    error = rounding_error(runs.epsilon)
    return describe_excess(
        runs.candidate.kind, reference, trace, jittered, FREE_RUN_MARGIN, error, runs.is_checked_inside
    )


def _run_that_is_right_uncompiled(runs: CaseRuns, free: Trace, jittered: Trace) -> Trace | None:
    """Return a run without the compiler, if it differs from the free run and is within rounding of the reference."""
    if not compiled.has_compiled() and runs.kind != CHAT:  # a replayed decoding step is compiled code too
        return None
    plain = runs.run_without_compiler()
    steps = measure_steps(runs.reference, plain, plain, jittered, runs.epsilon)
    is_wrong = plain.failure or first_drifting_step(steps) or _describe_output_excess(runs, plain, jittered)
    is_unchanged = are_equal_outputs(runs.kind, plain, free) and not any(step_errors(plain, free))
    return None if is_wrong or is_unchanged else plain


def _describe_drift(runs: CaseRuns, free: Trace, step: int) -> str:
    """Say that a free run is beyond its tolerance, and why the forced run may have missed the reason."""
    drift = f"from step {step} on, the candidate is further from the reference than rounding explains"
    if runs.reference.likely and not runs.reference.passes:
        return f"{drift}; its ops are right, and to compare its modules, record this case alone"
    if not runs.reference.passes:
        return f"{drift}, and the runner shows probes no module in which to look for the cause"
    noise_only = runs.reference.model_copy(update={"passes": []})  # with no passes, nothing is forced
    hooked = runs.run("with hooks", reference=noise_only, record_passes=True)
    if any(step_errors(free, hooked)):
        return f"{drift}; its values change when parity hooks its modules, so the hooks may hide the fault"
    return f"{drift}, although each step is within rounding when it starts from the recorded inputs"


def judge_reply(report: CaseReport, reference: Trace, free: Trace, same_tokens: Trace, evidence: Evidence) -> None:
    """Add the figures for each token. Rounding can change a reply only where two tokens were nearly tied."""
    output = report.output
    output.positions = compare_distributions(reference, same_tokens)
    add_first_other_token(output, reference, free, free, [step.band for step in report.steps])
    if reference.num_beams > 1 and output.first_other_token:  # two whole beams were nearly tied, and not two tokens
        output.near_tie = output.margin = None
        evidence.remarks.append("the search has chosen another beam, as it may wherever two have nearly equal scores")
    elif output.near_tie is False and output.is_far_from_tie and not evidence.causes:
        evidence.doubts.append("the replies differ at a token that was not a near-tie")
    elif output.margin is not None and output.near_tie is None:
        evidence.remarks.append("the replies may have parted at the edge of a filter or a penalty of the sampler")


def judge_watching(runs: CaseRuns, deployed: Trace, watched: Trace, evidence: Evidence) -> None:
    """Note a doubt if watching changes the output, since all the other evidence comes from watched runs."""
    if are_equal_outputs(runs.kind, deployed, watched):
        return
    change = MAX_DISTANCE
    if not (deployed.failure or watched.failure):
        change = output_gap(runs.kind, deployed, watched)
    if are_equal_outputs(runs.kind, deployed, runs.run_as_deployed("as deployed, again")):
        evidence.doubts.insert(0, f"watching the steps changes the output by {change:.1e}, so it may hide a fault")
    elif runs.kind == CHAT and are_equal_outputs(CHAT, runs.reference, watched) and not is_half_precision(runs.epsilon):
        evidence.doubts.append(f"as deployed, the candidate does not repeat its own reply: it differs by {change:.1e}")
    else:
        evidence.remarks.append(f"the candidate does not repeat its own output: two runs differ by {change:.1e}")
