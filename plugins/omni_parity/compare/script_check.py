"""Judges a script's block, which has run once, forced along a recording."""

import math

import numpy as np

from omni_parity.budget import Accuracy
from omni_parity.capture.options import Inspection
from omni_parity.capture.stored.trace import Pass, TensorInfo, Trace
from omni_parity.capture.watched_run import WatchedRun
from omni_parity.compare.causes import (
    Evidence,
    Explanation,
    explain_compiled,
    explain_inspection,
    noise_cause,
    op_cause,
)
from omni_parity.compare.coverage import add_coverage
from omni_parity.compare.deviations import Deviation, compare_compiled, compare_modules, output_limit
from omni_parity.compare.measures.accuracy import mean_divergence
from omni_parity.compare.measures.arrays import compare_values
from omni_parity.compare.measures.distributions import divergence_of_logits
from omni_parity.compare.measures.metrics import tensor_distance
from omni_parity.compare.setup.loaded_weights import with_candidate_names
from omni_parity.compare.verdicts import conclude_with_wrong_transfers
from omni_parity.ops.backend import Backend
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import CallFigures, CaseReport, OutputComparison, SetupDifference

_UNKNOWN_COMPILED_CODE = (
    "the block calls compiled code that parity was not given, and which therefore ran uncompiled; "
    "pass the compiled module as the model, or move that code out of the block"
)


def judge_script(
    reference: Trace,
    run: WatchedRun,
    inspection: Inspection,
    setup: list[SetupDifference],
    epsilon: float,
    backend: Backend,
) -> CaseReport:
    """Return the report of the block. `setup` lists how the two sides differ in their weights, configs and versions."""
    report = CaseReport(verdict="rounding", gap=MAX_DISTANCE)
    if backend.transfer_fault:
        conclude_with_wrong_transfers(report, backend.transfer_fault)
        return report

    reference = with_candidate_names(reference, setup)
    forced = run.trace
    modules = compare_modules(reference, forced, inspection, epsilon)
    deployed = _DeployedOutputs(reference, forced, inspection)
    noise = noise_cause(reference, forced, epsilon)
    causes = [noise] if noise else []
    causes += [op_cause(finding) for finding in inspection.auditor.findings.values()]
    compiled_deviations = [] if noise else compare_compiled(forced, inspection, epsilon)
    explanation = explain_inspection(modules, compiled_deviations, inspection.auditor, setup, untracked_noise=[])
    if not (causes or explanation.causes or explanation.doubt):
        explanation = deployed.explain(epsilon)
    report.causes = Evidence(setup, causes + explanation.causes).causes_in_order()

    doubts = [explanation.doubt] if explanation.doubt else []
    if _called_modules(reference) != _called_modules(forced):
        counts = f"{len(forced.passes)}, where the recording has {len(reference.passes)}"
        doubts = [f"the block made other calls of the model: {counts}"]
    if run.has_unknown_compiled_caller:
        doubts.append(_UNKNOWN_COMPILED_CODE)

    gap = max(deployed.errors.values(), default=0.0)
    if report.causes:
        report.verdict = "differs"
    elif doubts:
        report.verdict = "inconclusive"
    elif gap == 0 and _have_equal_passes(reference, forced):
        report.verdict = "identical"
    report.gap = max([gap, *(deviation.error for deviation in modules.deviations)])
    report.output = deployed.compare_last()
    report.calls = deployed.figures()
    report.is_equal = gap == 0
    report.notes = doubts + backend.remarks
    report.setup = setup
    report.not_checked = ["how errors add up from one call to the next, as the block runs only once"]
    add_coverage(report, reference, modules, inspection)
    return report


class _DeployedOutputs:
    """What each call of the model returned on the recorded inputs, with no instrument attached."""

    def __init__(self, reference: Trace, forced: Trace, inspection: Inspection) -> None:
        self._reference = reference
        self._forced = forced
        self._inspection = inspection
        self._passes = [model_pass for model_pass in reference.passes if model_pass.key in inspection.deployed_outputs]
        self.errors = {model_pass.key: self._error(model_pass, of_floats=True) for model_pass in self._passes}

    def _pairs(self, model_pass: Pass, of_floats: bool) -> list[tuple[TensorInfo, TensorInfo]]:
        recorded = model_pass.outputs if of_floats else model_pass.other_outputs
        own = self._inspection.deployed_outputs[model_pass.key]
        return list(zip(recorded, [info for info in own if info.is_float == of_floats], strict=False))

    def _error(self, model_pass: Pass, of_floats: bool) -> float:
        pairs = self._pairs(model_pass, of_floats)
        return max(
            (tensor_distance(self._reference, first, self._forced, second) for first, second in pairs), default=0
        )

    def explain(self, epsilon: float) -> Explanation:
        """With instruments, all was within rounding. Say what it means if the deployed outputs are not."""
        deviations = []
        forced_passes = [each for each in self._passes if each.key not in self._inspection.unforced_passes]
        for model_pass in forced_passes:
            error = self.errors[model_pass.key]
            limit = output_limit(model_pass.module, self._inspection, epsilon)
            if error > limit:
                deviations.append(Deviation(model_pass.module, model_pass.step, error, limit, model_pass.key))
        if deviations and self._inspection.has_regions:
            return explain_compiled(deviations)
        if deviations:
            seen = deviations[0].describe()
            return Explanation([], f"as deployed, {seen}; watching changes that output, so it hides the fault")
        for model_pass in forced_passes:
            if self._error(model_pass, of_floats=False):
                return Explanation([], f"call {model_pass.step} of {model_pass.module} returns other integers")
        return Explanation([])

    def figures(self) -> list[CallFigures]:
        return [
            CallFigures(module=model_pass.module, number=model_pass.ordinal + 1, accuracy=self._accuracy(model_pass))
            for model_pass in self._passes
        ]

    def _accuracy(self, model_pass: Pass) -> Accuracy:
        """The error is that of the call's worst output. The other measures are of its first, if both sides kept it."""
        accuracy = {"error": self.errors[model_pass.key]}
        for recorded, own in self._pairs(model_pass, of_floats=True)[:1]:
            expected, actual = self._reference.array(recorded), self._forced.array(own)
            if expected is None or actual is None or expected.shape != actual.shape or not expected.size:
                break
            norms = np.linalg.norm(expected) * np.linalg.norm(actual)
            accuracy["cosine"] = (
                min(float(np.vdot(expected, actual) / norms), 1) if norms else float(not accuracy["error"])
            )
            if model_pass.key in self._inspection.passes_with_logits:
                rows = zip(*(logits.reshape(-1, logits.shape[-1]) for logits in (expected, actual)), strict=True)
                accuracy |= mean_divergence([divergence_of_logits(0, 0, *pair) for pair in rows])
        return {name: value for name, value in accuracy.items() if math.isfinite(value)}

    def compare_last(self) -> OutputComparison:
        """The figures for the final output, which is that of the last call."""
        if not self._passes:
            return OutputComparison()
        last = self._passes[-1]
        arrays = []
        pairs = self._pairs(last, of_floats=True) + self._pairs(last, of_floats=False)
        for number, (recorded, own) in enumerate(pairs, 1):
            values = self._reference.array(recorded), self._forced.array(own)
            if all(array is not None for array in values):
                arrays.append(compare_values(f"output {number} of the last call of {last.module}", *values))
        return OutputComparison(relative_error=self.errors[last.key], arrays=arrays)


def _called_modules(trace: Trace) -> list[str]:
    return [model_pass.module for model_pass in trace.passes]


def _have_equal_passes(reference: Trace, candidate: Trace) -> bool:
    pairs = zip(reference.passes, candidate.passes, strict=True)
    return all(first.inputs == second.inputs and first.outputs == second.outputs for first, second in pairs)
