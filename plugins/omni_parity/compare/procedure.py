"""Checks one recorded request on the candidate, and says why the two differ.

The *reference* is the target that made the recording, and is trusted. The *candidate* is the target under test. A
*trace* holds what one run did: its random draws, the model's output at each *step* (a denoiser call, or a token), and
the final output. A *pass* is an outermost call of a module, such as one forward pass of the denoiser. The *gap* is the
largest relative error between two traces, over their steps and outputs.

The candidate runs the request several times. Each run takes away one possible source of difference:

1. It runs as deployed, with no instrument, and then again while its noise and steps are copied. If there is no gap, the
   verdict is `identical`, and nothing else runs.
2. If its random draws differ, it runs on the recorded noise. A chat reply is also made to follow the recorded tokens.
3. It is *forced* along the recording: each pass gets the recorded inputs, so errors cannot add up. Meanwhile ops are
   computed again on the host, and each module's output is compared with the recorded one. The compiler is off, and
   compiled regions are compared with their own code uncompiled.
4. Each faulty op is moved to the host in a *free* run, one that is not forced. The gap that this closes is the proof.
5. It runs with *jitter*, which moves every op's result by one rounding error. That shows how far rounding alone can
   take a free run, and so gives the tolerance of each step and of the output.

If these find a cause, the verdict is `differs`. If not, it is `rounding`, unless some doubt makes it `inconclusive`.
"""

import math
from dataclasses import replace
from typing import Protocol

from omni_core import RequestKind
from omni_parity.budget import Budget
from omni_parity.capture import compiled
from omni_parity.capture.options import RunOptions
from omni_parity.capture.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare import coverage
from omni_parity.compare.accuracy import judge_accuracy
from omni_parity.compare.arrays import describe_excess
from omni_parity.compare.causes import compiler_cause, explain_inspection, noise_cause, op_cause, setup_cause
from omni_parity.compare.deviations import locate_compiled_change
from omni_parity.compare.forced_runs import ForcedRun, inspect_forced_runs
from omni_parity.compare.metrics import first_difference, step_errors
from omni_parity.compare.outputs import are_equal_outputs, compare_outputs, fault_after_modules, output_gap
from omni_parity.compare.replies import add_first_other_token, compare_distributions
from omni_parity.compare.setups import prompt_difference
from omni_parity.compare.steps import FREE_RUN_MARGIN, first_drifting_step, measure_steps
from omni_parity.compare.weights import with_candidate_names
from omni_parity.ops.bit_check import BitCheck
from omni_parity.ops.findings import Finding
from omni_parity.ops.jitter import Jitter, coarsest_epsilon, rounding_error
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import CaseReport, Cause, OutputComparison, SetupDifference, StepError

_SPARE_BYTES = 2**24


class Candidate(Protocol):
    """The target under test, with the model loaded."""

    kind: RequestKind
    dtype: str

    @property
    def transfer_fault(self) -> str | None:
        """What goes wrong, if no values can be copied to the device and back unchanged."""

    @property
    def host_seconds(self) -> float:
        """How long the host may spend on faulty ops in one run."""

    def new_bit_check(self) -> BitCheck | None:
        """A check of each op's bits, if the candidate and the recording are both bit-exact."""

    def replay(
        self, recorded: Trace, label: str, options: RunOptions | None, changed_fields: dict[str, object]
    ) -> Trace:
        """Run the request of a recorded trace, with some fields changed. `label` names the run on a progress bar.

        With no options, nothing watches the run, and its trace has only the output.
        """


class CaseCheck:
    """The check of one request. Call `run` once."""

    def __init__(
        self, reference: Trace, reference_dtype: str, candidate: Candidate, setup: list[SetupDifference], budget: Budget
    ) -> None:
        """`setup` lists how the two sides differ in their weights, configs, settings, transforms and versions.

        `budget` is the user's, and may be empty.
        """
        self._budget = budget
        self._reference = with_candidate_names(reference, setup)
        self._candidate = candidate
        self._kind = candidate.kind.name
        self._setup = list(setup)
        self._epsilon = coarsest_epsilon(reference_dtype, candidate.dtype)
        self._jitter = Jitter(reference_dtype, candidate.dtype)

        # Each run starts from these. As a source of difference is found, they change so that later runs are free of it.
        recorded_bytes = sum(tensor.nbytes for tensor in reference.store.tensors.values())
        self._options = RunOptions(budget=2 * recorded_bytes + _SPARE_BYTES, reference=reference)
        self._changed_fields: dict[str, object] = {}

        self.faulty_ops: list[Finding] = []
        self._module_changed_by_compiler: str | None = None
        self._causes: list[Cause] = []
        self._doubts: list[str] = []  # reasons not to call the difference rounding, though no cause is known
        self._remarks: list[str] = []

    def run(self) -> CaseReport:
        deployed = self._run("as deployed", None)
        watched = self._run("step by step", replace(self._options, reference=None))
        report = CaseReport(
            verdict="identical",
            seed=self._reference.request.get("seed"),
            request=self._reference.request,
            gap=max(self._output_gap(deployed), self._gap(watched)),
            output=compare_outputs(self._kind, self._reference, deployed),
            setup=self._setup,
        )
        if report.gap == 0:
            return self._conclude_without_gap(report)
        if self._candidate.transfer_fault:
            return self._conclude_without_instruments(report, self._candidate.transfer_fault)

        self._use_recorded_prompt(watched)
        bit_check = self._candidate.new_bit_check()
        if bit_check:
            return self._conclude_bit_exact(report, bit_check, watched)
        same_noise = self._use_recorded_noise(watched)
        same_inputs = self._use_recorded_tokens(same_noise)
        forced = self._inspect_forced_run()
        repaired = self._move_faulty_ops_to_host(same_inputs, forced)
        self._explain_forced_run(forced, watched, repaired)

        # With no jitter, each step gets the least tolerance. Where a cause is known and that is enough, it saves a run.
        report.steps = measure_steps(self._reference, same_inputs, repaired, None, self._epsilon)
        if not self._causes or first_drifting_step(report.steps):
            jittered = self._run("with jitter", replace(self._options, jitter=self._jitter))
            if jittered.failure and not repaired.failure:
                self._doubts.append(f"the run that measures the effect of rounding failed: {jittered.failure}")
            report.steps = measure_steps(self._reference, same_inputs, repaired, jittered, self._epsilon)
            if not self._causes:
                self._judge_free_run(deployed, repaired, jittered, report.steps)
        if self._kind == CHAT:
            self._judge_reply(report.output, same_noise, same_inputs, report.steps)
        if not self._causes:
            self._judge_watching(deployed, watched)
        return self._conclude(report, deployed, forced, repaired)

    def _run(self, label: str, options: RunOptions | None) -> Trace:
        return self._candidate.replay(self._reference, label, options, self._changed_fields)

    def _output_gap(self, trace: Trace) -> float:
        if trace.failure:
            return MAX_DISTANCE
        return output_gap(self._kind, self._reference, trace)

    def _gap(self, trace: Trace) -> float:
        """The largest relative error of a run's steps and output. A run that failed has the largest possible."""
        if trace.failure:
            return MAX_DISTANCE
        errors = step_errors(self._reference, trace)
        last_step = self._last_comparable_step(trace)
        if last_step is not None:
            errors = errors[:last_step]
        return max([output_gap(self._kind, self._reference, trace), *errors])

    def _last_comparable_step(self, trace: Trace) -> int | None:
        """The step at which a chat reply takes another token, if it does. After it, the runs have different inputs."""
        if self._kind != CHAT:
            return None
        index = first_difference(self._reference.token_ids(), trace.token_ids())
        if index is None:
            return None
        return index + 1

    # Giving the candidate the reference's inputs

    def _use_recorded_prompt(self, deployed: Trace) -> None:
        """If the candidate made other tokens of the prompt, note that, and give later runs the recorded ones."""
        recorded_ids = self._reference.prompt_ids
        if not deployed.prompt_ids or deployed.prompt_ids == recorded_ids:
            return
        self._setup.insert(0, prompt_difference(recorded_ids, deployed.prompt_ids))
        if self._kind == CHAT:
            self._changed_fields = {"prompt": recorded_ids, "messages": None, "chat_template_kwargs": None}
        elif self._kind == EMBEDDING:
            self._changed_fields = {"input": recorded_ids, "prompt_name": None}

    def _use_recorded_noise(self, deployed: Trace) -> Trace:
        """Return a run that had the reference's noise. If the deployed run had other noise, that is a cause."""
        if deployed.failure:
            last_step: float = len(deployed.steps) - 1
        else:
            last_step = self._last_comparable_step(deployed) or math.inf
        cause = noise_cause(self._reference, deployed, self._epsilon, last_step)
        if cause is None:
            return deployed
        same_noise = self._run("with the recorded noise", self._options)
        cause.add_proof(gap_before=self._gap(deployed), gap_after=self._gap(same_noise))
        self._causes.append(cause)
        return same_noise

    def _use_recorded_tokens(self, same_noise: Trace) -> Trace:
        """Return a run in which a chat reply follows the recorded tokens, so that every step can be compared."""
        if self._kind != CHAT:
            return same_noise
        self._options = replace(self._options, tokens=self._reference.token_ids())
        return self._run("under the recorded tokens", self._options)

    # Finding where the difference arises

    def _inspect_forced_run(self) -> ForcedRun:
        forced = inspect_forced_runs(
            self._reference,
            lambda inspection: self._run("op by op", replace(self._options, record_passes=True, inspection=inspection)),
            self._jitter,
            self._epsilon,
            self._candidate.host_seconds,
            has_other_setup=any(difference.material for difference in self._setup),
        )
        self.faulty_ops = list(forced.inspection.auditor.findings.values())
        self._module_changed_by_compiler = locate_compiled_change(forced.inspection)
        if forced.trace.failure:
            self._doubts.append(f"the run that checks ops and modules failed: {forced.trace.failure}")
        return forced

    def _move_faulty_ops_to_host(self, trace: Trace, forced: ForcedRun) -> Trace:
        """Move the faulty ops to the host one by one, to prove each. Return the run that has them all there."""
        for finding in self.faulty_ops:
            cause = op_cause(finding)
            self._causes.append(cause)
            if finding.is_transfer:
                continue
            if forced.inspection.auditor.allowance.is_spent:
                cause.evidence += "; there is no proof, as the host would take too long to compute it for a whole run"
                continue
            gap_before = self._gap(trace)
            self._options = replace(self._options, host_ops=self._options.host_ops | {finding.op})
            trace = self._run(f"with {finding.op} on the host", self._options)
            cause.add_proof(gap_before, gap_after=self._gap(trace))
        return trace

    def _explain_forced_run(self, forced: ForcedRun, watched: Trace, free: Trace) -> None:
        """The forced run corrected every faulty op, so a module that still deviates has another cause.

        That may be the setup, noise from outside the request's stream, an overflow, the module's own code, or the
        compiler. If no module deviates, the code after the last one may still be wrong.
        """
        auditor = forced.inspection.auditor
        untracked_noise = self._reference.untracked_noise + watched.untracked_noise
        explanation = explain_inspection(forced.modules, forced.compiled, auditor, self._setup, untracked_noise)
        self._causes += explanation.causes
        if explanation.doubt:
            self._doubts.insert(0, explanation.doubt)  # it says more than that a run failed
        if explanation.blames_compiler:
            explanation.causes[0].add_proof(self._gap(free), gap_after=self._gap(self._run_without_compiler()))
        if explanation.causes or forced.modules.deviations or auditor.uncorrected_ops:
            return
        cause = fault_after_modules(self._kind, self._reference, forced.trace, self._epsilon)
        if cause:
            possible_causes = [difference for difference in self._setup if difference.material]
            self._causes.append(setup_cause(possible_causes) if possible_causes else cause)

    def _run_without_compiler(self) -> Trace:
        return self._run("without the compiler", replace(self._options, without_compiler=True))

    # Judging the free run

    def _judge_free_run(self, deployed: Trace, free: Trace, jittered: Trace, steps: list[StepError]) -> None:
        """No op or module is at fault. See whether the run as a whole also stays within rounding."""
        drifting_step = first_drifting_step(steps)
        output_excess = self._describe_output_excess(deployed, jittered)
        if not (drifting_step or output_excess or deployed.failure):
            return

        possible_causes = [difference for difference in self._setup if difference.material]
        may_be_compiled = compiled.has_compiled() or self._kind == CHAT  # a replayed step is compiled code too
        if possible_causes and (drifting_step or output_excess):
            cause = setup_cause(possible_causes)  # it acts outside the modules, as a sampler's config does
            cause.step = drifting_step
            self._causes.append(cause)
        elif may_be_compiled and self._blame_compiler(deployed, free, jittered, drifting_step):
            return
        elif deployed.failure:
            self._doubts.append(deployed.failure)
        elif drifting_step and not self._doubts:
            self._doubts.append(self._describe_drift(free, drifting_step))
        elif output_excess:
            self._doubts.append(output_excess)

    def _describe_output_excess(self, trace: Trace, jittered: Trace) -> str | None:
        if trace.failure:
            return None
        if self._kind == CHAT and self._reference.steps and self._reference.passes:
            # Other tokens are judged by their logits, in `_judge_reply`.
            has_same_tokens = trace.token_ids() == self._reference.token_ids()
            return "equal tokens give another text" if has_same_tokens and trace.text != self._reference.text else None
        error = rounding_error(self._epsilon)
        return describe_excess(self._candidate.kind, self._reference, trace, jittered, FREE_RUN_MARGIN, error)

    def _blame_compiler(self, deployed: Trace, free: Trace, jittered: Trace, step: int | None) -> bool:
        """If the run is right without the compiler, add that cause. No single region has shown it."""
        plain = self._run_without_compiler()
        steps = measure_steps(self._reference, plain, plain, jittered, self._epsilon)
        is_right = not (plain.failure or first_drifting_step(steps) or self._describe_output_excess(plain, jittered))
        if not is_right or (are_equal_outputs(self._kind, plain, free) and not any(step_errors(plain, free))):
            return False
        seen = "the run is further from the reference than rounding explains"
        cause = compiler_cause(seen, self._module_changed_by_compiler, step)
        cause.add_proof(max(self._gap(free), self._output_gap(deployed)), gap_after=self._gap(plain))
        self._causes.append(cause)
        return True

    def _judge_watching(self, deployed: Trace, watched: Trace) -> None:
        """All was learnt from watched runs. It holds for the deployed run only if watching does not change it."""
        if are_equal_outputs(self._kind, deployed, watched):
            return
        change = MAX_DISTANCE
        if not (deployed.failure or watched.failure):
            change = output_gap(self._kind, deployed, watched)
        if are_equal_outputs(self._kind, deployed, self._run("as deployed, again", None)):
            self._doubts.insert(0, f"watching the steps changes the output by {change:.1e}, so it may hide a fault")
        else:
            self._remarks.append(f"the candidate does not repeat its own output: two runs differ by {change:.1e}")

    def _describe_drift(self, free: Trace, step: int) -> str:
        """Say that a free run is beyond its tolerance, and why the forced run may have missed the reason."""
        drift = f"from step {step} on, the candidate is further from the reference than rounding explains"
        if not self._reference.passes:
            return f"{drift}, and the runner shows probes no module in which to look for the cause"
        noise_only = self._reference.model_copy(update={"passes": []})  # with no passes, nothing is forced
        hooked = self._run("with hooks", replace(self._options, reference=noise_only, record_passes=True))
        if any(step_errors(free, hooked)):
            return f"{drift}; its values change when parity hooks its modules, so the hooks may hide the fault"
        return f"{drift}, although each step is within rounding when it starts from the recorded inputs"

    def _judge_reply(self, output: OutputComparison, free: Trace, same_tokens: Trace, steps: list[StepError]) -> None:
        """Add the figures for each token. Rounding can change a reply only where two tokens were nearly tied."""
        output.positions = compare_distributions(self._reference, same_tokens)
        add_first_other_token(output, self._reference, free, steps)
        if output.near_tie is False and not self._causes:
            self._doubts.append("the replies differ at a token that was not a near-tie")
        elif output.margin is not None and output.near_tie is None:
            self._remarks.append("the replies may have parted at the edge of a filter or a penalty of the sampler")

    # The verdict

    def _conclude_without_gap(self, report: CaseReport) -> CaseReport:
        report.not_checked = ["single modules and ops, as the results are equal to the bit"]
        report.not_checked += coverage.not_shown(self._reference)
        if not self._reference.steps and not self._reference.has_output:
            report.verdict = "inconclusive"
            report.notes = ["there is nothing to compare: the runner shows no steps, and its output no arrays or text"]
            report.not_checked = coverage.not_shown(self._reference)
        return report

    def _conclude_bit_exact(self, report: CaseReport, bit_check: BitCheck, watched: Trace) -> CaseReport:
        """Rounding explains nothing here, so any difference has a cause."""
        self._run("bit by bit", replace(self._options, reference=None, record_passes=True, bit_check=bit_check))
        material = [difference for difference in self._setup if difference.material]
        causes = [
            setup_cause(material) if material else None,
            noise_cause(self._reference, watched, 0),
            bit_check.cause,
        ]
        report.causes = [cause for cause in causes if cause]
        if not report.causes:
            step = next((step for step, error in enumerate(step_errors(self._reference, watched), 1) if error), None)
            evidence = "every op here has the definition's bits, so the reference's do not, or the model's code differs"
            report.causes = [Cause(kind="setup", evidence=evidence, step=step)]
        report.verdict = "differs"
        report.setup = self._setup
        report.not_checked = ["the ops after the first whose bits differ"]
        return report

    def _conclude_without_instruments(self, report: CaseReport, transfer_fault: str) -> CaseReport:
        report.verdict = "differs"
        report.causes = [Cause(kind="kernel", op="to", evidence=f"the transfers are wrong: {transfer_fault}")]
        report.not_checked = ["weights, modules and ops, as parity cannot read the device's tensors"]
        return report

    def _conclude(self, report: CaseReport, deployed: Trace, forced: ForcedRun, repaired: Trace) -> CaseReport:
        inspection, modules = forced.inspection, forced.modules
        # A difference in the setup comes first, as it is the cheapest to put right and may lie behind the others.
        report.causes = sorted(self._causes, key=lambda cause: cause.kind != "setup")
        report.setup = self._setup

        report.notes = self._doubts[:1] + self._remarks
        if deployed.failure:
            report.notes.append(f"the candidate failed: {deployed.failure}")
        if not self._causes:
            # These are correct ops that could still matter, such as a cast that changes whole numbers.
            hazards = inspection.auditor.hazards
            for hazard in filter(None, [hazards.unseeded_draw, hazards.lossy_cast]):
                report.notes.append(f"{hazard.fault.evidence} ({hazard.place.module})")

        report.map = coverage.module_map(modules, inspection)
        report.checked = coverage.count_checked(modules, inspection)
        report.not_checked = coverage.not_inspected(self._reference, modules, inspection)
        report.not_checked += coverage.not_shown(self._reference)

        if not deployed.failure:
            unmeasured = judge_accuracy(report, self._kind, self._reference, repaired, self._budget)
            if unmeasured:
                self._doubts.append(unmeasured)
                report.notes.append(unmeasured)
        if report.causes:
            report.verdict = "differs"
        elif self._doubts:
            report.verdict = "inconclusive"
        else:
            report.verdict = "rounding"
        return report
