"""Turns what was measured into the causes of a report."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from omni_parity.capture.stored.trace import Draw, Trace
from omni_parity.compare.deviations import Deviation, ModuleComparison
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.findings import Finding
from omni_parity.ops.checks.hazards import Hazards
from omni_parity.ops.sketch import sketch_distance
from omni_parity.report.schema import Cause, SetupDifference

_BEYOND_DOUBT = 3  # a deviation that nothing explains is a cause only at this many times its limit
_MODEL_LIBRARIES = ("version.diffusers", "version.transformers")
_DIFFERENCES_NAMED = 3


@dataclass
class Evidence:
    """What the check of one request has found so far."""

    setup: list[SetupDifference]
    causes: list[Cause] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # reasons not to call it rounding, though no cause is known
    remarks: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    faulty_ops: list[Finding] = field(default_factory=list)

    @property
    def material_setup(self) -> list[SetupDifference]:
        """The differences in the setup that could be causes."""
        return [difference for difference in self.setup if difference.material]

    def causes_in_order(self) -> list[Cause]:
        """The causes with those in the setup first, as they are the cheapest to fix and may lie behind the others."""
        return sorted(self.causes, key=lambda cause: cause.kind != "setup")


def noise_cause(reference: Trace, candidate: Trace, epsilon: float, last_step: float = math.inf) -> Cause | None:
    """The first difference between two runs' random draws up to `last_step`, or None if they agree."""
    reference_draws = [draw for draw in reference.draws if draw.after_step <= last_step]
    candidate_draws = [draw for draw in candidate.draws if draw.after_step <= last_step]
    for number, (recorded, own) in enumerate(zip(reference_draws, candidate_draws, strict=False), 1):
        difference = _describe_draw_difference(reference, recorded, candidate, own, epsilon)
        if difference:
            step = min(recorded.after_step, own.after_step)
            return Cause(kind="noise", evidence=f"draw {number} {difference}", step=step)

    num_shared = min(len(reference_draws), len(candidate_draws))
    extra_draws = reference_draws[num_shared:] + candidate_draws[num_shared:]
    if not extra_draws:
        return None
    evidence = f"the reference made {len(reference_draws)} draws, and the candidate {len(candidate_draws)}"
    return Cause(kind="noise", evidence=evidence, step=extra_draws[0].after_step)


def _describe_draw_difference(
    reference: Trace, recorded: Draw, candidate: Trace, own: Draw, epsilon: float
) -> str | None:
    if recorded.after_step != own.after_step or recorded.noise.shape != own.noise.shape:
        return (
            f"is {recorded.noise.shape} after step {recorded.after_step} in the reference, "
            f"and {own.noise.shape} after step {own.after_step} here"
        )
    streams = ""
    if reference.stream:
        streams = f" (streams {reference.stream!r} and {candidate.stream!r})"
    recorded_values = reference.array(recorded.noise)
    own_values = candidate.array(own.noise)
    if recorded_values is None or own_values is None:
        if sketch_distance(recorded.noise.sketch, own.noise.sketch) > max(1e-4, 2 * epsilon):
            return f"differs{streams}"
        return None
    differing = np.flatnonzero(~np.isclose(recorded_values, own_values, rtol=max(1e-4, epsilon), atol=1e-4))
    if len(differing) == 0:
        return None
    return f"differs in {len(differing)} of {recorded_values.size} values, from value {differing[0]} on{streams}"


def op_cause(finding: Finding) -> Cause:
    """The cause for a faulty op or a hazard."""
    evidence = finding.fault.evidence
    if finding.call and finding.call.replaced_function:
        evidence += "; something has replaced torch's function"
    if finding.ranks:
        evidence += f"; on rank {' and '.join(map(str, finding.ranks))}"
    return Cause(
        kind=finding.fault.kind,
        ranks=finding.ranks or None,
        module=finding.place.module,
        op=finding.op,
        step=finding.place.step,
        evidence=evidence,
        calls=finding.num_calls,
        modules=list(dict.fromkeys(place.module for place in finding.error_ratios)),
        steps=sorted({place.step for place in finding.error_ratios}),
    )


def setup_cause(differences: list[SetupDifference], deviation: Deviation | None = None) -> Cause:
    """One cause that names the first few differences, and the deviation that they led to if there is one."""
    named = differences[:_DIFFERENCES_NAMED]
    evidence = "; ".join(f"{entry.name} is {entry.shown()[1]:.80}, not {entry.shown()[0]:.80}" for entry in named)
    if len(differences) > len(named):
        evidence += f", and {len(differences) - len(named)} more"
    if deviation:
        evidence += f"; {deviation.describe()}"
        return Cause(kind="setup", evidence=evidence, module=deviation.culprit, step=deviation.step)
    module = None
    if differences[0].name.startswith("weight."):
        module, _, _ = differences[0].name.removeprefix("weight.").rpartition(".")
    return Cause(kind="setup", evidence=evidence, module=module)


class Explanation(NamedTuple):
    causes: list[Cause]
    doubt: str | None = None  # why a deviation has no cause, and yet cannot be called rounding
    blames_compiler: bool = False


def explain_deviations(
    deviations: list[Deviation], hazards: Hazards, setup: list[SetupDifference], untracked_noise: list[str]
) -> Explanation:
    """Explain the deviations that remain once every faulty op has been corrected."""
    if not deviations:
        certain = [difference for difference in setup if difference.is_always_a_cause]
        return Explanation([setup_cause(certain)] if certain else [])

    first = deviations[0]
    causes = []
    material = [difference for difference in setup if difference.material]
    if material:
        causes.append(setup_cause(material, first))
    if hazards.unseeded_draw:
        causes.append(op_cause(hazards.unseeded_draw))
    elif untracked_noise:
        evidence = f"some noise came from {untracked_noise[0]}, not from the request's stream; {first.describe()}"
        causes.append(Cause(kind="noise", evidence=evidence, module=first.module, step=first.step))
    overflow = hazards.overflow_behind(None if first.argument else first.culprit, first.step)
    if overflow:
        causes.append(op_cause(overflow))
    if causes:
        return Explanation(causes)

    # The remaining explanations are weaker, so only the first that applies is given.
    if hazards.lossy_cast:
        return Explanation([op_cause(hazards.lossy_cast)])
    if not _is_beyond_doubt(deviations):
        return _too_close(first)
    libraries = [difference for difference in setup if difference.name in _MODEL_LIBRARIES]
    if libraries:
        return Explanation([setup_cause(libraries, first)])
    if first.argument:
        evidence = f"{first.describe()}; the code that computes this input differs"
        return Explanation([Cause(kind="setup", evidence=evidence, module=first.module, step=first.step)])
    if first.off_input:
        evidence = f"{first.off_input.describe()}; the torch ops there are right"
    else:
        places = "in the module's own code, in a kernel outside torch, or in the reference"
        if not first.has_input_sketches:
            places = f"in the code that makes its input, which was not recorded, {places}"
        evidence = f"{first.describe()}; its torch ops are right here, so the fault is {places}"
    return Explanation([Cause(kind="kernel", evidence=evidence, module=first.culprit, step=first.step)])


def explain_compiled(deviations: list[Deviation]) -> Explanation:
    """Explain the deviations of compiled code from the same code uncompiled."""
    if not deviations:
        return Explanation([])
    first = deviations[0]
    if not _is_beyond_doubt(deviations):
        return _too_close(first)
    seen = first.off_input.describe() if first.off_input else first.describe()
    return Explanation([compiler_cause(seen, first.culprit, first.step)], blames_compiler=True)


def compiler_cause(seen: str, module: str | None, step: int | None) -> Cause:
    evidence = f"when compiled, {seen}; with the compiler off it is right, so the compiled code is wrong"
    return Cause(kind="kernel", evidence=evidence, module=module, step=step)


def _is_beyond_doubt(deviations: list[Deviation]) -> bool:
    return max(deviation.error / deviation.limit for deviation in deviations) >= _BEYOND_DOUBT


def _too_close(deviation: Deviation) -> Explanation:
    return Explanation([], f"{deviation.describe()}, which is too close to the limit to be sure of a fault")


def explain_inspection(
    modules: ModuleComparison,
    compiled: list[Deviation],
    auditor: Auditor,
    setup: list[SetupDifference],
    untracked_noise: list[str],
) -> Explanation:
    """All that a forced run shows besides its faulty ops."""
    deviations = modules.deviations
    if auditor.uncorrected_ops:  # their errors went on into the modules, and would be taken for further causes
        deviations = []
    explanation = explain_deviations(deviations, auditor.hazards, setup, untracked_noise)
    # Compiled code cannot be given corrected ops or replayed noise, so it is judged only once all else is right.
    if deviations or auditor.findings or explanation.causes:
        return explanation
    return explain_compiled(compiled)
