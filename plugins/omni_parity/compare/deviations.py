"""Compares a forced run with the recording, module by module, and finds errors that rounding does not explain."""

import math
from dataclasses import dataclass, field

from omni_parity.capture.options import Inspection
from omni_parity.capture.sketch import NUM_ELEMENTS, sketch_distance
from omni_parity.capture.trace import Pass, PassKey, Trace
from omni_parity.compare.metrics import tensor_distance
from omni_parity.ops.findings import Place
from omni_parity.ops.jitter import is_half_precision, rounding_error

# A module's limit is this many times the effect of jitter. That also covers the sketches' own scatter.
_MARGIN = 4
_NEIGHBOURS = 3  # on each side; a module takes the largest effect of jitter among these
_INTEGER_LIMIT = 1e-9


@dataclass(frozen=True)
class Deviation:
    """A module's output, or an input of a pass, that is too far from the recorded one."""

    module: str
    step: int
    error: float
    limit: float
    pass_key: PassKey
    argument: str | None = None  # the name of the input, if it is one

    def describe(self) -> str:
        subject = "the output"
        if self.argument:
            subject = f"the input {self.argument!r}"
        allowance = "it should be equal"
        if self.limit > _INTEGER_LIMIT:
            allowance = f"rounding allows {self.limit:.1e}"
        return f"{subject} of {self.module} is off by {self.error:.1e}, where {allowance}"


@dataclass
class ModuleComparison:
    deviations: list[Deviation] = field(default_factory=list)  # the first input and the first output of each pass
    error_ratios: dict[Place, float] = field(default_factory=dict)  # the worst error over its limit, at each place
    num_outputs_compared: int = 0
    num_passes_left_out: int = 0


def compare_modules(reference: Trace, forced: Trace, inspection: Inspection, epsilon: float) -> ModuleComparison:
    """Compare each recorded pass with the same pass of a run that was forced along the recording."""
    comparison = ModuleComparison()
    forced_passes = {model_pass.key: model_pass for model_pass in forced.passes}
    # If a recorded output was dropped, the run went on from its own, so its later inputs may rightly differ.
    has_all_outputs = all(_has_outputs(reference, model_pass) for model_pass in reference.passes)
    for index, reference_pass in enumerate(reference.passes):
        forced_pass = forced_passes.get(reference_pass.key)
        if forced_pass is None:
            comparison.num_passes_left_out += 1
            continue
        pair = _PassPair(reference, reference_pass, forced, forced_pass, epsilon)
        if has_all_outputs or index == 0:
            pair.compare_inputs(comparison, num_earlier_passes=index)
        pair.compare_outputs(comparison, inspection)
    return comparison


def _has_outputs(trace: Trace, model_pass: Pass) -> bool:
    return all(trace.tensor(output) is not None for output in model_pass.outputs)


@dataclass(frozen=True)
class _PassPair:
    """The same pass in the two runs."""

    reference: Trace
    reference_pass: Pass
    forced: Trace
    forced_pass: Pass
    epsilon: float

    def compare_inputs(self, comparison: ModuleComparison, num_earlier_passes: int) -> None:
        """Check what the code between the passes, such as a sampler, has made of the recorded outputs."""
        current = self.reference_pass
        for name, recorded in current.inputs.items():
            limit = self._input_limit("float" in recorded.dtype, num_earlier_passes)
            if limit is None or name not in self.forced_pass.inputs:
                continue
            error = tensor_distance(self.reference, recorded, self.forced, self.forced_pass.inputs[name])
            if error > min(limit, 1):
                comparison.deviations.append(Deviation(current.module, current.step, error, limit, current.key, name))
                return

    def _input_limit(self, is_float: bool, num_earlier_passes: int) -> float | None:
        """How far an input may be off, or None if no limit would be safe."""
        if is_half_precision(self.epsilon) and num_earlier_passes > 0:
            # Rounding between the passes soon outgrows any limit, and a near-tie may choose another token.
            is_early_repeat = self.reference_pass.ordinal > 0 and self.reference_pass.step <= 2
            if not (is_float and is_early_repeat):
                return None
        if not is_float:
            return _INTEGER_LIMIT
        # Nothing resets the rounding of that code, so it adds up like a random walk.
        return max(1e-4, 8 * self.epsilon) * math.sqrt(num_earlier_passes + 1)

    def compare_outputs(self, comparison: ModuleComparison, inspection: Inspection) -> None:
        """Check the output of each module of the pass against how far jitter moves it."""
        current = self.reference_pass
        reference_sketches = self.reference.module_sketches(current)
        forced_sketches = self.forced.module_sketches(self.forced_pass)
        jitter_distances = inspection.jitter_distances.get(current.module)
        was_forced = current.key not in inspection.unforced_passes
        if reference_sketches is None or forced_sketches is None or not jitter_distances or not was_forced:
            comparison.num_passes_left_out += 1
            return

        modules = []
        errors = []
        for (module, call_number), recorded in reference_sketches.items():
            own = forced_sketches.get((module, call_number))
            if own is not None and own[NUM_ELEMENTS] == recorded[NUM_ELEMENTS] and module in jitter_distances:
                modules.append(module)
                errors.append(sketch_distance(recorded, own))
        comparison.num_outputs_compared += len(modules)

        has_deviated = False
        for index, (module, error) in enumerate(zip(modules, errors, strict=True)):
            neighbours = modules[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1]
            jitter_distance = max(jitter_distances[neighbour] for neighbour in neighbours)
            limit = _MARGIN * (jitter_distance + rounding_error(self.epsilon))
            place = Place(module, current.step)
            comparison.error_ratios[place] = max(comparison.error_ratios.get(place, 0), error / limit)
            if error > limit and not has_deviated:  # the later modules only inherit the error
                comparison.deviations.append(Deviation(module, current.step, error, limit, current.key))
                has_deviated = True
