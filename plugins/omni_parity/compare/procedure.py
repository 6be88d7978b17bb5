"""Checks one recorded request on the candidate, and says why the two differ.

The *reference* is the target that made the recording, and is trusted. The *candidate* is the target under test. A
*trace* holds what one run did: its random draws, the model's output at each *step* (a denoiser call, or a token), and
the final output. A *pass* is an outermost call of a module, such as one forward pass of the denoiser. The *gap* is the
largest relative error between two traces, over their steps and outputs.

The candidate runs the request several times. Each run takes away one possible source of difference:

1. It runs as deployed. If there is no gap, the verdict is `identical`, and nothing else runs.
2. If its random draws differ, it runs on the recorded noise. A chat reply is also made to follow the recorded tokens.
3. It is *forced* along the recording: each pass gets the recorded inputs, so errors cannot add up. Meanwhile ops are
   computed again on the host, and each module's output is compared with the recorded one.
4. Each faulty op is moved to the host in a *free* run, one that is not forced. The gap that this closes is the proof.
5. It runs with *jitter*, which moves every op's result by one rounding error. That shows how far rounding alone can
   take a free run, and so gives the tolerance of each step.

If these find a cause, the verdict is `differs`. If not, it is `rounding`, unless some doubt makes it `inconclusive`.
"""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

from omni_core import RequestKind
from omni_parity.capture.options import Inspection, RunOptions, sample_passes
from omni_parity.capture.sketch import MAX_DISTANCE
from omni_parity.capture.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare import coverage
from omni_parity.compare.arrays import describe_excess
from omni_parity.compare.causes import explain_deviations, noise_cause, op_cause, setup_cause
from omni_parity.compare.deviations import ModuleComparison, compare_modules
from omni_parity.compare.metrics import first_difference, step_errors
from omni_parity.compare.outputs import compare_outputs, output_gap
from omni_parity.compare.replies import add_first_other_token, compare_distributions
from omni_parity.compare.setups import prompt_difference
from omni_parity.ops.audit import Auditor
from omni_parity.ops.findings import Finding
from omni_parity.ops.jitter import Jitter, coarsest_epsilon, rounding_error
from omni_parity.report.schema import CaseReport, Cause, OutputComparison, SetupDifference, StepError

_MAX_FORCED_RUNS = 3
# A free run may be this many times further off than jitter took it. One jittered run is only one sample.
_FREE_RUN_MARGIN = 10
_SPARE_BYTES = 2**24


class Candidate(Protocol):
    """The target under test, with the model loaded."""

    kind: RequestKind
    dtype: str

    def replay(self, recorded: Trace, label: str, options: RunOptions, changed_fields: dict[str, object]) -> Trace:
        """Run the request of a recorded trace, with some fields changed. `label` names the run on a progress bar."""


class CaseCheck:
    """The check of one request. Call `run` once."""

    def __init__(
        self, reference: Trace, reference_dtype: str, candidate: Candidate, setup: list[SetupDifference]
    ) -> None:
        """`setup` lists how the two sides differ in their weights, configs, settings, transforms and versions."""
        self._reference = reference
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
        self._causes: list[Cause] = []
        self._doubts: list[str] = []  # reasons not to call the difference rounding, though no cause is known

    def run(self) -> CaseReport:
        deployed = self._run("as deployed", replace(self._options, reference=None))
        report = CaseReport(
            verdict="identical",
            seed=self._reference.request.get("seed"),
            request=self._reference.request,
            gap=self._gap(deployed),
            output=compare_outputs(self._kind, self._reference, deployed),
            setup=self._setup,
        )
        if report.gap == 0:
            return self._conclude_without_gap(report)

        self._use_recorded_prompt(deployed)
        same_noise = self._use_recorded_noise(deployed)
        same_inputs = self._use_recorded_tokens(same_noise)
        inspection, modules = self._inspect_forced_run()
        repaired = self._move_faulty_ops_to_host(same_inputs)
        self._explain_deviating_modules(modules, inspection, deployed)

        jittered = self._run("with jitter", replace(self._options, jitter=self._jitter))
        if jittered.failure and not repaired.failure:
            self._doubts.append(f"the run that measures the effect of rounding failed: {jittered.failure}")
        report.steps = self._measure_steps(same_inputs, repaired, jittered)
        if not self._causes:
            self._judge_free_run(deployed, repaired, jittered, report.steps)
        if self._kind == CHAT:
            self._judge_reply(report.output, same_noise, same_inputs, report.steps)
        return self._conclude(report, deployed, inspection, modules)

    def _run(self, label: str, options: RunOptions) -> Trace:
        return self._candidate.replay(self._reference, label, options, self._changed_fields)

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

    def _inspect_forced_run(self) -> tuple[Inspection, ModuleComparison]:
        """Force the candidate along the recording, and check its ops and the outputs of its modules.

        Checking every op is slow, so it is done only in a sample of the passes. An op that has been wrong once is a
        suspect, and is checked in all of them. The run is repeated if it shows that the sample missed something.
        """
        sampled_passes = sample_passes(self._reference)
        suspects: frozenset[str] = frozenset()
        for _ in range(_MAX_FORCED_RUNS):
            inspection = Inspection(sampled_passes, self._jitter, Auditor(suspects))
            forced = self._run("op by op", replace(self._options, record_passes=True, inspection=inspection))
            modules = compare_modules(self._reference, forced, inspection, self._epsilon)
            self.faulty_ops = list(inspection.auditor.findings.values())

            # An op that was first caught late in the run may have been wrong in earlier passes too.
            needs_another_run = any(found.place.step > 1 and found.op not in suspects for found in self.faulty_ops)
            suspects = frozenset(inspection.auditor.suspects)
            # If the first module to deviate is in a pass outside the sample, its ops have not been checked yet.
            if modules.deviations:
                first = modules.deviations[0]
                if first.argument is None and first.pass_key not in sampled_passes:
                    sampled_passes |= {first.pass_key}
                    needs_another_run = True
            if not needs_another_run:
                break
        if forced.failure:
            self._doubts.append(f"the run that checks ops and modules failed: {forced.failure}")
        return inspection, modules

    def _move_faulty_ops_to_host(self, trace: Trace) -> Trace:
        """Move the faulty ops to the host one by one, to prove each. Return the run that has them all there."""
        for finding in self.faulty_ops:
            gap_before = self._gap(trace)
            self._options = replace(self._options, host_ops=self._options.host_ops | {finding.op})
            trace = self._run(f"with {finding.op} on the host", self._options)
            cause = op_cause(finding)
            cause.add_proof(gap_before, gap_after=self._gap(trace))
            self._causes.append(cause)
        return trace

    def _explain_deviating_modules(self, modules: ModuleComparison, inspection: Inspection, deployed: Trace) -> None:
        """The forced run corrected every faulty op, so a module that still deviates has another cause.

        That may be the setup, noise from outside the request's stream, an overflow, or the module's own code.
        """
        untracked_noise = self._reference.untracked_noise + deployed.untracked_noise
        explanation = explain_deviations(modules.deviations, inspection.auditor.hazards, self._setup, untracked_noise)
        self._causes += explanation.causes
        if explanation.doubt:
            self._doubts.insert(0, explanation.doubt)  # it says more than that a run failed

    # Judging the free run

    def _measure_steps(self, same_inputs: Trace, repaired: Trace, jittered: Trace) -> list[StepError]:
        """The error at each step, before and after the faulty ops were moved to the host, and its tolerance."""
        # The jittered run has hooks on its modules. If hooks happen to cure a fault, it lands near the reference and
        # far from the candidate. So the smaller of the two distances is taken as the effect of jitter.
        from_candidate = step_errors(repaired, jittered)
        from_reference = step_errors(self._reference, jittered)
        jitter_effects = [min(pair) for pair in zip(from_candidate, from_reference, strict=False)]
        largest_so_far = list(accumulate(jitter_effects, max))

        errors = step_errors(self._reference, same_inputs)
        repaired_errors = step_errors(self._reference, repaired)
        steps = []
        for index, (error, repaired_error) in enumerate(zip(errors, repaired_errors, strict=True)):
            tolerance = MAX_DISTANCE
            if largest_so_far:
                # Two runs may begin to diverge one step apart, so a step gets the effect of jitter up to the next.
                effect = largest_so_far[min(index + 1, len(largest_so_far) - 1)]
                tolerance = min(_FREE_RUN_MARGIN * max(effect, rounding_error(self._epsilon)), MAX_DISTANCE)
            steps.append(StepError(step=index + 1, error=error, mended_error=repaired_error, band=tolerance))
        return steps

    def _judge_free_run(self, deployed: Trace, free: Trace, jittered: Trace, steps: list[StepError]) -> None:
        """No op or module is at fault. See whether the run as a whole also stays within rounding."""
        drifting_step = next((step.step for step in steps if step.mended_error > step.band), None)
        output_excess = None
        if self._must_judge_output() and not free.failure:
            output_excess = describe_excess(
                self._candidate.kind, self._reference, free, jittered, _FREE_RUN_MARGIN, rounding_error(self._epsilon)
            )

        possible_causes = [difference for difference in self._setup if difference.material]
        if possible_causes and (drifting_step or output_excess):
            cause = setup_cause(possible_causes)  # it acts outside the modules, as a sampler's config does
            cause.step = drifting_step
            self._causes.append(cause)
        elif deployed.failure:
            self._doubts.append(deployed.failure)
        elif drifting_step and not self._doubts:
            self._doubts.append(self._describe_drift(free, drifting_step))
        elif output_excess:
            self._doubts.append(output_excess)

    def _must_judge_output(self) -> bool:
        """Whether the output could be wrong though every step and module that parity saw is right.

        A built-in kind's output follows from its steps and modules. But a plugin's kind may make its output in any
        way, and a runner need not show probes its steps or its modules at all.
        """
        is_built_in_output = self._reference.output is not None
        return not (is_built_in_output and self._reference.steps and self._reference.passes)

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
            self._doubts.append("the logits agree, yet the replies differ at a token that was not a near-tie")

    # The verdict

    def _conclude_without_gap(self, report: CaseReport) -> CaseReport:
        report.not_checked = ["single modules and ops, as the results are equal to the bit"]
        report.not_checked += coverage.not_shown(self._reference)
        if not self._reference.steps and not self._reference.has_output:
            report.verdict = "inconclusive"
            report.notes = ["there is nothing to compare: the runner shows no steps, and its output no arrays or text"]
            report.not_checked = coverage.not_shown(self._reference)
        return report

    def _conclude(
        self, report: CaseReport, deployed: Trace, inspection: Inspection, modules: ModuleComparison
    ) -> CaseReport:
        if self._causes:
            report.verdict = "differs"
        elif self._doubts:
            report.verdict = "inconclusive"
        else:
            report.verdict = "rounding"
        # A difference in the setup comes first, as it is the cheapest to put right and may lie behind the others.
        report.causes = sorted(self._causes, key=lambda cause: cause.kind != "setup")
        report.setup = self._setup

        report.notes = self._doubts[:1]
        if deployed.failure:
            report.notes.append(f"the candidate failed: {deployed.failure}")
        if not self._causes:
            # These are correct ops that could still matter, such as a cast that changes whole numbers.
            for hazard in inspection.auditor.hazards.found:
                report.notes.append(f"{hazard.fault.evidence} ({hazard.place.module})")

        report.map = coverage.module_map(modules, inspection)
        report.checked = coverage.count_checked(modules, inspection)
        report.not_checked = coverage.not_inspected(self._reference, modules, inspection)
        report.not_checked += coverage.not_shown(self._reference)
        return report
