"""Checks one recorded request on the candidate, and says why the two differ.

The *reference* is the target that made the recording, and is trusted. The *candidate* is the target under test. A
*trace* holds what one run did: its random draws, the model's output at each *step* (a denoiser call, or a token), and
the final output. A *pass* is an outermost call of a module, such as one forward pass of the denoiser. The *gap* is the
largest relative error between two traces, over their steps and outputs.

The candidate runs the request several times. Each run takes away one possible source of difference:

1. It runs as deployed, with no instrument, and then again while its noise and steps are copied. If there is no gap, the
   verdict is `identical`, and only step 6 follows.
2. If its random draws differ, it runs on the recorded noise. A chat reply is also made to follow the recorded tokens.
3. It is *forced* along the recording: each pass gets the recorded inputs, so errors cannot add up. Meanwhile ops are
   computed again on the host, and each module's output is compared with the recorded one. The compiler is off, and
   compiled regions are compared with their own code uncompiled.
4. Each faulty op is moved to the host in a *free* run, one that is not forced. The gap that this closes is the proof.
   If a reply has other tokens, the sampler's ops are checked and proved in the same way.
5. It runs with *jitter*, which moves every op's result by one rounding error. That shows how far rounding alone can
   take a free run, and so gives the tolerance of each step and of the output.
6. It runs in the other ways in which it is deployed, such as in a batch and from cached prompts.

If these find a cause, the verdict is `differs`. If not, it is `rounding`, unless some doubt makes it `inconclusive`.
"""

from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT
from omni_parity.compare import verdicts
from omni_parity.compare.causes import Evidence
from omni_parity.compare.deployment import check_deployment, check_graph_sampler
from omni_parity.compare.forced_runs import check_sampler, explain_forced_run, inspect_forced_runs, prove_faulty_ops
from omni_parity.compare.free_runs import judge_free_run, judge_reply, judge_watching
from omni_parity.compare.measures.accuracy import accuracy_or_none
from omni_parity.compare.measures.outputs import are_equal_outputs, compare_outputs
from omni_parity.compare.rounding_sources import suspect_modules
from omni_parity.compare.runs import CaseRuns
from omni_parity.report.schema import CaseReport


def check_case(runs: CaseRuns, evidence: Evidence, batched: Trace | None) -> CaseReport:
    """Check one request. `evidence` starts with the differences in the setup, and gains all else that is found.

    `batched` is the candidate's run of it among the other cases of its set, if it has had one.
    """
    reference = runs.reference
    deployed = runs.run_as_deployed()
    runs.keep_parting_step(deployed)
    watched = runs.run("step by step", reference=None)
    report = CaseReport(
        verdict="identical",
        seed=reference.request.get("seed"),
        request=reference.request,
        is_equal=are_equal_outputs(runs.kind, reference, deployed),
        gap=max(runs.output_gap(deployed), runs.gap(watched)),
        output=compare_outputs(runs.kind, reference, deployed),
        setup=evidence.setup,
    )
    if runs.kind != CHAT or report.gap == 0:
        report.accuracy = report.mended_accuracy = accuracy_or_none(
            runs.kind, reference, watched if runs.kind == CHAT else deployed
        )
    if report.gap == 0:
        check_deployment(runs, deployed, watched, batched, evidence)
        verdicts.conclude_without_gap(report, reference, evidence)
        return report
    if runs.candidate.transfer_fault:
        verdicts.conclude_with_wrong_transfers(report, runs.candidate.transfer_fault)
        return report

    runs.use_recorded_prompt(watched, evidence)
    if runs.candidate.is_bit_exact:
        bit_check = runs.candidate.new_bit_check()
        runs.run("bit by bit", reference=None, record_passes=True, bit_check=bit_check)
        verdicts.conclude_bit_exact(report, reference, watched, bit_check, evidence)
        return report
    same_noise = runs.use_recorded_noise(watched, evidence)
    same_inputs = runs.use_recorded_tokens(same_noise)
    if runs.kind == CHAT:
        report.accuracy = accuracy_or_none(CHAT, reference, same_inputs)

    forced = inspect_forced_runs(runs, evidence)
    repaired = prove_faulty_ops(runs, same_inputs, forced, evidence)
    explain_forced_run(runs, watched, repaired, forced, evidence)
    if runs.kind == CHAT and reference.num_beams < 2:  # a search has no sampler
        check_sampler(runs, same_noise, evidence)
        check_graph_sampler(runs, deployed, watched, evidence)

    report.steps = judge_free_run(runs, deployed, same_inputs, repaired, forced, evidence)
    check_deployment(runs, deployed, same_inputs, batched, evidence)
    if runs.kind == CHAT:
        judge_reply(report, reference, same_noise, same_inputs, evidence)
    if not evidence.causes:
        judge_watching(runs, deployed, watched, evidence)
    report.mended_accuracy = accuracy_or_none(runs.kind, reference, repaired)
    report.suspects = suspect_modules(reference, forced.trace, runs.epsilon)
    verdicts.conclude(report, reference, deployed, forced, evidence)
    return report
