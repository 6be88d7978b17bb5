"""From what was measured to causes and a verdict, in the shape of the report's JSON."""

from typing import Any

import numpy as np

from omni_parity.capture.sketch import sketch_distance
from omni_parity.capture.trace import Trace
from omni_parity.compare.deviations import Comparison, Deviation
from omni_parity.ops.audit import Auditor, Finding

Cause = dict[str, Any]
_BEYOND_DOUBT = 3  # times the limit, for a deviation that nothing explains
_LIBRARIES = ("version.diffusers", "version.transformers")


def cause(kind: str, evidence: str, module: str | None = None, op: str | None = None, step: int | None = None) -> Cause:
    return {"kind": kind, "module": module, "op": op, "step": step, "evidence": evidence}


def noise_cause(reference: Trace, candidate: Trace, eps: float, last_step: float = np.inf) -> Cause | None:
    """Draws after `last_step` do not count, as the runs had parted by then."""
    ours, theirs = ([draw for draw in side.draws if draw[0] <= last_step] for side in (reference, candidate))
    streams = f" (streams {reference.stream!r} and {candidate.stream!r})" if reference.stream else ""
    for number, ((step, a), (other_step, b)) in enumerate(zip(ours, theirs, strict=False), 1):
        if (step, a.shape) != (other_step, b.shape):
            sides = f"{a.shape} after step {step} in the reference, and {b.shape} after step {other_step} here"
            return cause("noise", f"draw {number} is {sides}", step=min(step, other_step))
        first, second = reference.array(a), candidate.array(b)
        if first is None or second is None:
            if sketch_distance(a.sketch, b.sketch) > max(1e-4, 2 * eps):
                return cause("noise", f"draw {number} differs{streams}", step=step)
        elif len(apart := np.flatnonzero(~np.isclose(first, second, rtol=max(1e-4, eps), atol=1e-4))):
            where = f"{len(apart)} of {first.size} values, from value {apart[0]} on"
            return cause("noise", f"draw {number} differs in {where}{streams}", step=step)
    if len(ours) != len(theirs):
        step = max(ours, theirs, key=len)[min(len(ours), len(theirs))][0]
        return cause("noise", f"the reference made {len(ours)} draws, and the candidate {len(theirs)}", step=step)
    return None


def op_cause(finding: Finding) -> Cause:
    modules = list(dict.fromkeys(module for module, _ in finding.places))
    found = cause(finding.kind, finding.evidence, finding.module, finding.op, finding.step)
    if hasattr(getattr(finding.call, "op", None), "path"):
        found["evidence"] += "; something has replaced torch's function"
    return found | {"calls": finding.count, "modules": modules, "steps": sorted({step for _, step in finding.places})}


def other_causes(
    comparison: Comparison, auditor: Auditor, setup: list[dict[str, Any]], strays: list[str]
) -> tuple[list[Cause], str | None]:
    """What explains the deviations that remain with all faulty ops replaced; or else why that is in doubt."""
    material = [entry for entry in setup if entry["material"]]
    first = next(iter(comparison.deviations), None)
    certain = [entry for entry in material if first or entry["name"].startswith(("weight.", "input."))]
    causes = [setup_cause(certain, first)] if certain else []
    if first and "draw" in auditor.hazards:
        causes.append(op_cause(auditor.hazards["draw"]))
    elif first and strays:
        causes.append(cause("noise", f"{strays[0]}; {_describe(first)}", first.module, step=first.step))
    if first and "overflow" in auditor.hazards:
        causes.append(op_cause(auditor.hazards["overflow"]))
    if causes or not first:
        return causes, None
    if "cast" in auditor.hazards:
        return [op_cause(auditor.hazards["cast"])], None
    if max(one.error / one.limit for one in comparison.deviations) < _BEYOND_DOUBT:
        return [], f"{_describe(first)}, which is too close to call"
    if libraries := [entry for entry in setup if entry["name"] in _LIBRARIES]:
        return [setup_cause(libraries, first)], None
    if first.argument:
        return [cause("setup", _describe(first) + "; the code before it differs", first.module, step=first.step)], None
    suspects = "its torch ops are right here, so it is its own code, a kernel outside torch, or the reference"
    return [cause("kernel", f"{_describe(first)}; {suspects}", first.module, step=first.step)], None


def _describe(deviation: Deviation) -> str:
    what = f"the input {deviation.argument!r}" if deviation.argument else "the output"
    allowed = f"rounding allows {deviation.limit:.1e}" if deviation.limit > 1e-9 else "it should be equal"
    return f"{what} of {deviation.module} is off by {deviation.error:.1e}, where {allowed}"


def setup_cause(entries: list[dict[str, Any]], first: Deviation | None) -> Cause:
    named = [f"{entry['name']} is {entry['candidate']!s:.80}, not {entry['reference']!s:.80}" for entry in entries[:3]]
    evidence = "; ".join(named) + (f", and {len(entries) - 3} more" if len(entries) > 3 else "")
    if first:
        return cause("setup", f"{evidence}; {_describe(first)}", first.module, step=first.step)
    owner = entries[0]["name"].removeprefix("weight.").rpartition(".")[0]
    return cause("setup", evidence, owner if entries[0]["name"].startswith("weight.") else None)


def not_checked(guide: Trace, comparison: Comparison, auditor: Auditor, sampled: int) -> list[str]:
    lines = ["the reference's own ops"]
    if sampled < len(guide.passes):
        lines.append(f"single ops in {len(guide.passes) - sampled} of {len(guide.passes)} passes (their modules were)")
    if comparison.left_out:
        lines.append(f"the modules of {comparison.left_out} passes, which were not recorded whole or had other shapes")
    if auditor.skipped:
        lines.append(f"ops that the host could not repeat: {', '.join(sorted(auditor.skipped))}")
    if dropped := sum(guide.tensor(value) is None for _, value in guide.draws):
        lines.append(f"{dropped} draws were compared but not replayed, as the size budget had no room")
    return lines
