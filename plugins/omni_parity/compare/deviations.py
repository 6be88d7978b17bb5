"""Compares a forced run with the recording, module by module, and finds errors that rounding does not explain."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omni_parity.capture.options import Inspection
from omni_parity.capture.stored.trace import Pass, PassKey, PassSketches, Trace
from omni_parity.compare.measures.metrics import tensor_distance
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.jitter import is_half_precision, rounding_error
from omni_parity.ops.sketch import NUM_ELEMENTS, sketch_distance

# A module's limit is this many times the effect of jitter. That also covers the sketches' own scatter.
_MARGIN = 4
_NEIGHBOURS = 3  # on each side; a module takes the largest effect of jitter among these
_INTEGER_LIMIT = 1e-9

ModuleCall = tuple[str, int]  # a name, and how often it came before in the pass
Rows = dict[ModuleCall, np.ndarray]


class OffInput(NamedTuple):
    """An argument of a module that was off before the module ran."""

    module: str
    argument: str
    error: float
    caller: str  # the module whose code passed it
    previous: str | None  # the last module that the caller ran before, if any

    def describe(self) -> str:
        code = f"before it calls {self.module}"
        if self.previous:
            code = f"between {self.previous} and {self.module}"
        subject = f"the argument {self.argument} of {self.module}"
        return f"{subject} is already off by {self.error:.1e}, so the fault is in the code of {self.caller} {code}"


@dataclass(frozen=True)
class Deviation:
    """A module's output, or an input of a pass, that is too far from the recorded one."""

    module: str
    step: int
    error: float
    limit: float
    pass_key: PassKey
    argument: str | None = None  # the name of the input, if it is one
    off_input: OffInput | None = None  # set if the module only hands on an error that it was given
    has_input_sketches: bool = True  # if not, that cannot be known

    @property
    def culprit(self) -> str:
        """The module in whose own code the error arose."""
        return self.off_input.caller if self.off_input else self.module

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
    unmatched_modules: set[str] = field(default_factory=set)  # recorded, but not run by the candidate under that name


def compare_modules(reference: Trace, forced: Trace, inspection: Inspection, epsilon: float) -> ModuleComparison:
    """Compare each recorded pass with the same pass of a run that was forced along the recording."""
    comparison = ModuleComparison()
    forced_passes = {model_pass.key: model_pass for model_pass in forced.passes}
    # If a recorded output was dropped, the run went on from its own, so its later inputs may rightly differ.
    has_all_outputs = has_outputs_of_passes(reference)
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


def compare_compiled(forced: Trace, inspection: Inspection, epsilon: float) -> list[Deviation]:
    """Where the compiled code first leaves the results of the same code uncompiled, in each sampled pass."""
    comparison = ModuleComparison()
    for model_pass in forced.passes:
        if model_pass.key in inspection.compiled_passes:
            plain, compiled = inspection.compiled_passes[model_pass.key]
            _SketchPair(model_pass, plain, compiled, inspection, epsilon).compare(comparison)
    return comparison.deviations


def locate_compiled_change(inspection: Inspection) -> str | None:
    """The first module whose output the compiler changes by a good part of the most that it changes any.

    This places a fault that a whole run has shown, though no single output is beyond its limit.
    """
    changes = []
    for plain, compiled in inspection.compiled_passes.values():
        for call, row in compiled.outputs.items():
            if call in plain.outputs:
                changes.append((call[0], sketch_distance(plain.outputs[call], row)))
    largest = max((change for _, change in changes), default=0)
    return next((module for module, change in changes if change > largest / 10), None)


def output_limit(module: str, inspection: Inspection, epsilon: float) -> float:
    """How far the output of a whole pass may be off."""
    return _limit(inspection.jitter_distances.get(module, {}).get(module, 0), epsilon)


def _limit(jitter_distance: float, epsilon: float) -> float:
    return _MARGIN * (jitter_distance + rounding_error(epsilon))


def has_outputs_of_passes(trace: Trace) -> bool:
    """Whether the budget had room for the outputs of all passes."""
    return all(trace.tensor(output) is not None for model_pass in trace.passes for output in model_pass.outputs)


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
            limit = self._input_limit(recorded.is_float, num_earlier_passes)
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
        is_calibrated = current.module in inspection.jitter_distances
        was_forced = current.key not in inspection.unforced_passes
        if reference_sketches is None or forced_sketches is None or not is_calibrated or not was_forced:
            comparison.num_passes_left_out += 1
            return
        comparison.unmatched_modules |= set(current.inner) - set(self.forced_pass.inner)
        _SketchPair(current, reference_sketches, forced_sketches, inspection, self.epsilon).compare(comparison)


@dataclass(frozen=True)
class _SketchPair:
    """The sketches of two runs of a pass that had the same inputs."""

    model_pass: Pass
    expected: PassSketches
    actual: PassSketches
    inspection: Inspection
    epsilon: float

    @property
    def _jitter_distances(self) -> dict[str, float]:
        return self.inspection.jitter_distances[self.model_pass.module]

    def compare(self, comparison: ModuleComparison) -> None:
        step = self.model_pass.step
        errors = self._errors(self.expected.outputs, self.actual.outputs)
        modules = [module for module, _ in errors]
        comparison.num_outputs_compared += len(modules)

        has_deviated = False
        for index, (call, error) in enumerate(errors.items()):
            module = modules[index]
            neighbours = modules[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1]
            limit = _limit(max(self._jitter_distances[neighbour] for neighbour in neighbours), self.epsilon)
            place = Place(module, step)
            comparison.error_ratios[place] = max(comparison.error_ratios.get(place, 0), error / limit)
            if error > limit and not has_deviated:  # the later modules only inherit the error
                off_input = self._find_off_input(call, error)
                has_sketches = bool(self.expected.arguments and self.actual.arguments)
                key = self.model_pass.key
                comparison.deviations.append(Deviation(module, step, error, limit, key, None, off_input, has_sketches))
                has_deviated = True

    def _errors(self, expected: Rows, actual: Rows) -> dict[ModuleCall, float]:
        """The distance between the two sides, for each row that both have in the same size."""
        errors = {}
        for call, expected_row in expected.items():
            row = actual.get(call)
            if (
                row is not None
                and row[NUM_ELEMENTS] == expected_row[NUM_ELEMENTS]
                and call[0] in self._jitter_distances
            ):
                errors[call] = sketch_distance(expected_row, row)
        return errors

    def _find_off_input(self, deviating: ModuleCall, output_error: float) -> OffInput | None:
        """The outermost argument that was off, among those of a deviating module and of the modules around it."""
        errors = self._errors(self.expected.arguments, self.actual.arguments)
        calls = list(self.actual.outputs)
        # A module returns after its children. So those around one are the next of each name that its own name extends.
        chain = {deviating[0]: deviating}
        for module, call_number in calls[calls.index(deviating) :]:
            if deviating[0].startswith(f"{module}.") or module == self.model_pass.module:
                chain.setdefault(module, (module, call_number))

        outermost_first = list(chain.values())[::-1]
        for (caller, _), (module, call_number) in pairwise(outermost_first):
            for (label, number), error in errors.items():
                owner, _, argument = label.rpartition(":")
                if (owner, number) != (module, call_number):
                    continue
                is_off = error > _limit(self._jitter_distances[label], self.epsilon)
                explains_output = module == deviating[0] and error > output_error / 2
                if is_off or explains_output:
                    previous = _last_child_before(calls, (module, call_number), caller)
                    return OffInput(module, argument, error, caller, previous)
        return None


def _last_child_before(calls: list[ModuleCall], call: ModuleCall, caller: str) -> str | None:
    """The module that a caller ran last before one of its calls."""
    for module, _ in reversed(calls[: calls.index(call)]):
        if not module.startswith(f"{call[0]}."):
            return module if module.startswith(f"{caller}.") else None
    return None
