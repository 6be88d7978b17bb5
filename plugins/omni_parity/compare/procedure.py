"""The check of one case: run as deployed, replay the noise, force the path, and prove each suspect by swapping it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from omni_parity.capture.recording import Recording
from omni_parity.capture.setup import row
from omni_parity.capture.sketch import UNLIKE
from omni_parity.capture.trace import Trace
from omni_parity.capture.watcher import Plan, sample_passes
from omni_parity.compare.causes import Cause, noise_cause, not_checked, op_cause, other_causes, setup_cause
from omni_parity.compare.deviations import Comparison, compare_passes
from omni_parity.compare.outputs import (
    compare_outputs,
    first_other_token,
    output_gap,
    positions,
    step_errors,
    tokens_of,
)
from omni_parity.ops.audit import Auditor, Finding
from omni_parity.ops.jitter import Jitter, epsilon, rounding_step

Runner = Callable[[str, Plan, dict[str, Any]], Trace]  # a label, a plan, and fields that replace the request's
_ROUNDS = 3
_FREE_MARGIN = 10  # one jittered run is one sample of a trajectory that may be chaotic


class CaseCheck:
    def __init__(
        self, recording: Recording, guide: Trace, dtype: str, setup: list[dict[str, Any]], run: Runner
    ) -> None:
        self._kind, self._guide, self._setup, self._runner = recording.kind, guide, list(setup), run
        self._eps, self._jitter = epsilon(recording.dtype, dtype), Jitter(recording.dtype, dtype)
        self._plan = Plan(2 * sum(tensor.nbytes for tensor in guide._tensors.values()) + 2**24, guide)
        self._fields: dict[str, Any] = {}
        self.findings: list[Finding] = []
        self._cut_short: list[str] = []  # runs that had to finish for an acquittal

    def report(self) -> dict[str, Any]:
        guide, deployed = self._guide, self._run("as deployed", guide=None)
        report: dict[str, Any] = {"verdict": "identical", "causes": []}
        report |= {"seed": guide.request.get("seed"), "request": guide.request}
        report |= {"gap": self._gap(deployed), "output": compare_outputs(self._kind, guide, deployed)}
        report |= {"steps": [], "map": {}, "notes": [], "not_checked": [], "setup": self._setup}
        if not report["gap"]:
            return report | {"not_checked": ["single modules and ops, as every step's output is equal to the bit"]}
        if deployed.prompt_ids != guide.prompt_ids and deployed.prompt_ids:
            self._setup.insert(0, _token_row(guide.prompt_ids, deployed.prompt_ids))
            as_ids = {"prompt": guide.prompt_ids, "messages": None, "chat_template_kwargs": None}
            self._fields = as_ids if self._kind == "chat" else {"input": guide.prompt_ids, "prompt_name": None}

        base, parted = deployed, first_other_token(guide, deployed) if self._kind == "chat" else None
        last_step = len(deployed.steps) - 1 if deployed.failure else np.inf if parted is None else parted + 1
        if noise := noise_cause(guide, deployed, self._eps, last_step):
            base = self._run("with the recorded noise")
            noise |= _proof(report["gap"], self._gap(base))
        if self._kind == "chat":
            free, self._plan.tokens = base, tokens_of(guide)
            base = self._run("under the recorded tokens")

        plan, comparison = self._localise()
        assert plan.auditor is not None
        strays = [warning for warning in (*guide.warnings, *deployed.warnings) if "noise came from" in warning]
        others, doubt = other_causes(comparison, plan.auditor, self._setup, strays)
        self.findings = list(plan.auditor.findings.values())
        proved, mended = self._prove(base)
        causes = [c for c in others if c["kind"] == "setup"] + [noise] * bool(noise) + proved
        causes += [c for c in others if c["kind"] != "setup"]
        report["steps"] = steps = self._steps(base, mended)
        drifts = [step["step"] for step in steps if step["mended_error"] > step["band"]]
        if drifts and not causes and (material := [entry for entry in self._setup if entry["material"]]):
            causes, doubt = [setup_cause(material, None) | {"step": drifts[0]}], None  # it acts between the modules
        doubt = doubt or next(iter(self._cut_short), None)
        if not causes and not doubt and (deployed.failure or drifts):
            doubt = deployed.failure or self._explain_drift(base, drifts[0])
        if self._kind == "chat":
            report["output"] |= positions(guide, free, base, [step["band"] for step in steps])
            if not causes and report["output"].get("near_tie") is False:
                doubt = doubt or "the replies part at a token that was not a near-tie, though the logits agree"
        report["notes"] = [*filter(None, [doubt, deployed.failure and f"the candidate failed: {deployed.failure}"])]
        report["notes"] += [f"{one.evidence} ({one.module})" for one in plan.auditor.hazards.values() if not causes]
        return report | {
            "verdict": "differs" if causes else "inconclusive" if doubt else "rounding",
            "causes": causes,
            "map": module_map(comparison, self.findings),
            "checked": {"ops": plan.auditor.checked, "module_outputs": comparison.compared},
            "not_checked": not_checked(guide, comparison, plan.auditor, len(plan.sampled)),
        }

    def _run(self, label: str, **changes: Any) -> Trace:
        return self._runner(label, replace(self._plan, **changes), self._fields)

    def _gap(self, trace: Trace) -> float:
        if trace.failure:
            return UNLIKE
        errors = step_errors(self._guide, trace)
        if self._kind == "chat" and (parted := first_other_token(self._guide, trace)) is not None:
            errors = errors[: parted + 1]
        return max([output_gap(self._kind, self._guide, trace), *errors])

    def _localise(self) -> tuple[Plan, Comparison]:
        """Again, if an op was caught only late in the run, or a pass deviates whose ops were not looked at."""
        sampled, suspects = sample_passes(self._guide), frozenset[str]()
        for _ in range(_ROUNDS):
            auditor = Auditor(suspects)
            plan = Plan(
                self._plan.budget, self._guide, self._plan.tokens, True, frozenset(), self._jitter, auditor, sampled
            )
            forced = self._runner("op by op", plan, self._fields)
            self._cut_short = [f"the forced run failed: {forced.failure}"] if forced.failure else []
            comparison = compare_passes(self._guide, forced, plan, self._eps)
            unseen = {one.key for one in comparison.deviations[:1] if not one.argument} - sampled
            is_late = any(one.step > 1 for one in auditor.findings.values() if one.op not in suspects)
            if not unseen and not is_late:
                break
            sampled, suspects = sampled | unseen, frozenset(auditor.suspects)
        return plan, comparison

    def _prove(self, base: Trace) -> tuple[list[Cause], Trace]:
        causes = []
        for finding in self.findings:
            self._plan.host_ops |= {finding.op}
            before, base = self._gap(base), self._run(f"with {finding.op} on the host")
            causes.append(op_cause(finding) | _proof(before, self._gap(base)))
        return causes, base

    def _steps(self, base: Trace, mended: Trace) -> list[dict[str, Any]]:
        """The free run's error, before and after the swaps, and how far harmless rounding takes the same run."""
        jittered = self._run("with harmless rounding", jitter=self._jitter)
        if jittered.failure and not mended.failure:
            self._cut_short.append(f"the run that measures harmless rounding failed: {jittered.failure}")
        # This run has hooks. If those cure a fault, it lands beside the reference, and far from the candidate.
        moved = map(min, step_errors(mended, jittered), step_errors(self._guide, jittered))
        spread = np.maximum.accumulate([rounding_step(self._eps), *moved])[1:]
        columns = zip(step_errors(self._guide, base), step_errors(self._guide, mended), strict=True)
        return [
            {"step": index + 1, "error": error, "mended_error": rest, "band": _band(spread, index)}
            for index, (error, rest) in enumerate(columns)
        ]

    def _explain_drift(self, base: Trace, step: int) -> str:
        recorded = self._guide.model_copy(update={"passes": []})  # its noise, and nothing to force
        hooked = self._run("with hooks", guide=recorded, sketches=True)
        if any(step_errors(base, hooked)):
            return (
                f"the free run leaves the band at step {step}, and hooks change its values, so they may hide the fault"
            )
        return f"the free run leaves the band at step {step}, though each step by itself is within rounding"


def _band(spread: np.ndarray, index: int) -> float:
    return min(_FREE_MARGIN * float(spread[min(index + 1, len(spread) - 1)]), UNLIKE) if len(spread) else UNLIKE


def _proof(before: float, after: float) -> dict[str, float]:
    return {"gap_before": before, "gap_after": after, "gap_closed": max(1 - after / before, 0) if before else 0}


def _token_row(ours: list[int], theirs: list[int]) -> dict[str, Any]:
    first = next(
        (index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    )
    name = f"input.tokens from {first} on (the template or the tokenizer)"
    return row(name, ours[first : first + 6], theirs[first : first + 6])


def module_map(comparison: Comparison, findings: list[Finding]) -> dict[str, dict[int, float]]:
    """Error over limit, by module and step."""
    table: dict[str, dict[int, float]] = {}
    for places in (comparison.shares, *(finding.places for finding in findings)):
        for (module, step), share in places.items():
            cells = table.setdefault(module or "(between modules)", {})
            cells[step] = max(cells.get(step, 0), float(f"{share:.2g}"))
    return table
