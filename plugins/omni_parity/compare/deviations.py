"""Compares a forced run with the recording, module by module, against the measured band of harmless rounding."""

from dataclasses import dataclass, field

import numpy as np

from omni_parity.capture.sketch import sketch_distance
from omni_parity.capture.trace import Pass, Trace, distance
from omni_parity.capture.watcher import PassKey, Plan, numbered
from omni_parity.ops.jitter import rounding_step

_MARGIN = 4  # times the band; it also covers the sketches' own scatter over thousands of comparisons
_NEIGHBOURS = 3  # a module's band is the widest of those around it


@dataclass
class Deviation:
    module: str
    step: int
    error: float
    limit: float
    key: PassKey
    argument: str | None = None  # set if it is an input of the pass that deviates


@dataclass
class Comparison:
    deviations: list[Deviation] = field(default_factory=list)  # each pass's first
    shares: dict[tuple[str | None, int], float] = field(default_factory=dict)  # error over limit, by module and step
    compared: int = 0
    left_out: int = 0  # passes


def compare_passes(guide: Trace, forced: Trace, plan: Plan, eps: float) -> Comparison:
    comparison, theirs = Comparison(), {(one.module, one.ordinal): one for one in forced.passes}
    is_whole = all(guide.tensor(value) is not None for one in guide.passes for value in one.outputs)
    for count, ours in enumerate(guide.passes):
        key = (ours.module, ours.ordinal)
        if key in theirs and (is_whole or not count):
            comparison.deviations += _inputs(guide, ours, forced, theirs[key], eps, count)[:1]
        tables = (guide.array(ours.sketches), forced.array(theirs[key].sketches) if key in theirs else None)
        if tables[0] is None or tables[1] is None or key in plan.unforced or not plan.bands[ours.module]:
            comparison.left_out += 1
            continue
        rows = dict(zip(numbered(theirs[key].inner), tables[1], strict=True))
        pairs = [
            (name, row, rows.get((name, n))) for (name, n), row in zip(numbered(ours.inner), tables[0], strict=True)
        ]
        alike = [
            (name, a, b) for name, a, b in pairs if b is not None and a[-1] == b[-1] and name in plan.bands[key[0]]
        ]
        bands = np.array([plan.bands[ours.module][name] for name, _, _ in alike])
        first = None
        for index, (name, a, b) in enumerate(alike):
            band = bands[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1].max()
            error, limit = float(sketch_distance(a, b)), float(_MARGIN * (band + rounding_step(eps)))
            comparison.shares[name, ours.step] = max(comparison.shares.get((name, ours.step), 0), error / limit)
            first = first or (Deviation(name, ours.step, error, limit, key) if error > limit else None)
        comparison.deviations += [first] if first else []
        comparison.compared += len(alike)
    return comparison


def _inputs(guide: Trace, ours: Pass, forced: Trace, theirs: Pass, eps: float, count: int) -> list[Deviation]:
    """What the code between passes made of the recorded outputs. Nothing resets its rounding, so that adds up."""
    found = []
    for name, value in ours.inputs.items():
        is_float = "float" in value.dtype
        if eps > 1e-6 and count and (ours.step > 2 or not is_float or not ours.ordinal):
            continue  # in half precision it soon outgrows any bound, and a near-tie may choose another token
        limit = max(1e-4, 8 * eps) * (count + 1) ** 0.5 if is_float else 1e-9
        if name in theirs.inputs and (error := distance(guide, value, forced, theirs.inputs[name])) > min(limit, 1):
            found.append(Deviation(ours.module, ours.step, error, limit, (ours.module, ours.ordinal), name))
    return found
