"""Matches the weights of two setups, also where their names or their forms differ."""

from collections import defaultdict
from dataclasses import dataclass, field

from omni_core import SetupError
from omni_parity.capture.compiled import plain_name
from omni_parity.capture.setup import Setup
from omni_parity.capture.trace import Trace
from omni_parity.capture.weights import UNREAD
from omni_parity.ops.sketch import NUM_ELEMENTS, sketch_distance
from omni_parity.report.schema import SetupDifference

_UNRELATED = 0.5  # two weights that are further apart than this are not versions of each other
_RENAMED = "name of weight "
Sketches = dict[str, list[float]]


@dataclass
class WeightComparison:
    """Each weight of either side is in one of these groups, or is equal on both under the same name."""

    reference: Setup
    candidate: Setup
    num_equal: int = 0
    changed: dict[str, float] = field(default_factory=dict)  # with their distances
    renamed: dict[str, str] = field(default_factory=dict)  # the candidate's name, by the reference's
    # A tied weight is sketched once. These have a sketch only on the side where they are copies, not tied.
    untied: dict[str, tuple[str, str]] = field(default_factory=dict)  # with what they are on each side
    unmatched: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # with their sizes on each side
    # The weights of modules that the two sides store in different forms, with their distances where those are known.
    in_other_form: dict[str, float | None] = field(default_factory=dict)

    def require_same_model(self, recorded_model: str) -> None:
        """Raise `SetupError` if the two sides are not even versions of one model."""
        num_same = self.num_equal + len(self.renamed)
        distances = [*self.changed.values(), *filter(None, self.in_other_form.values())]
        num_unrelated = len([distance for distance in distances if distance > _UNRELATED])
        num_missing = max(len([sizes for sizes in self.unmatched.values() if sizes[side]]) for side in (0, 1))
        total = num_same + len(distances) + num_missing
        if num_missing > total / 10 or num_unrelated > total / 4:
            raise SetupError(
                f"the recording is for another model, {recorded_model}: only {num_same} of {total} "
                "weights are the same in this one; check it against the model that it was made with"
            )

    def differences(self) -> list[SetupDifference]:
        differences = self._form_differences()
        for name, distance in self.changed.items():
            differences.append(certain_cause(f"weight.{name}", "as recorded", f"off by {distance:.2g} of its norm"))
        for name, sizes in sorted(self.unmatched.items()):
            differences.append(certain_cause(f"weight.{name}", *sizes))
        for name, other in self.renamed.items():
            differences.append(
                SetupDifference(name=f"{_RENAMED}{name}", reference=name, candidate=other, material=False)
            )
        for name, (before, after) in self.untied.items():
            differences.append(
                SetupDifference(name=f"tie of {name}", reference=before, candidate=after, material=False)
            )
        return differences

    def _form_differences(self) -> list[SetupDifference]:
        """One difference that sums up each change of form, and then one for each module."""
        modules_by_change = defaultdict(list)
        for module in _modules_in_other_form(self.reference, self.candidate):
            forms = [setup.weight_forms.get(module, "plain floats") for setup in (self.reference, self.candidate)]
            modules_by_change[tuple(forms)].append(module)

        differences = []
        for (before, after), modules in modules_by_change.items():
            distances = [distance for name, distance in self.in_other_form.items() if _module_of(name) in modules]
            known = [distance for distance in distances if distance is not None]
            effect = f"off by up to {max(known):.2g}" if known and known == distances else "not compared"
            summary = certain_cause(f"the form of {len(modules)} modules' weights", before, f"{after} ({effect})")
            summary.material = summary.is_always_a_cause = UNREAD not in (before, after)
            differences.append(summary)
            for module in modules:
                differences.append(
                    SetupDifference(name=f"form of {module}", reference=before, candidate=after, material=False)
                )
        return differences


def certain_cause(name: str, reference: object, candidate: object) -> SetupDifference:
    return SetupDifference(name=name, reference=reference, candidate=candidate, material=True, is_always_a_cause=True)


def compare_weights(reference: Setup, candidate: Setup, epsilon: float) -> WeightComparison:
    comparison = WeightComparison(reference, candidate)
    tolerance = max(4 * epsilon, 1e-5)  # a weight may have been rounded to the less precise side's dtype
    other_form = set(_modules_in_other_form(reference, candidate))
    recorded = {plain_name(name): sketch for name, sketch in reference.weights.items()}
    own = dict(candidate.weights)

    for name in [name for name in recorded if name in own and own[name][NUM_ELEMENTS] == recorded[name][NUM_ELEMENTS]]:
        distance = sketch_distance(recorded.pop(name), own.pop(name))
        if _module_of(name) in other_form:
            comparison.in_other_form[name] = distance
        elif distance > tolerance:
            comparison.changed[name] = distance
        else:
            comparison.num_equal += 1

    comparison.renamed = _match_by_values(recorded, own, tolerance)
    for name in {**recorded, **own}:
        if _module_of(name) in other_form:
            comparison.in_other_form[name] = None
        elif not _note_if_untied(comparison, name, recorded.get(name), own.get(name), tolerance):
            comparison.unmatched[name] = (_size_of(recorded, name), _size_of(own, name))
    return comparison


def with_candidate_names(reference: Trace, setup: list[SetupDifference]) -> Trace:
    """A recorded trace whose modules are named as on the candidate, as far as the renamed weights show how."""
    moves = {}  # the new start of a name, by the old one
    for difference in setup:
        if difference.name.startswith(_RENAMED):
            old, new = (_module_of(str(name)).split(".") for name in (difference.reference, difference.candidate))
            moves[".".join(old)] = ".".join(new)
            while min(len(old), len(new)) > 1 and old[-1] == new[-1]:  # then their parents correspond too
                old, new = old[:-1], new[:-1]
                moves.setdefault(".".join(old), ".".join(new))
    if not moves:
        return reference

    def rename(label: str) -> str:
        name, colon, argument = label.partition(":")
        start = name
        while start and start not in moves:
            start = _module_of(start)
        return moves.get(start, "") + name.removeprefix(start) + colon + argument

    passes = []
    for model_pass in reference.passes:
        inner = [name if name == model_pass.module else rename(name) for name in model_pass.inner]
        passes.append(model_pass.model_copy(update={"inner": inner, "arguments": [*map(rename, model_pass.arguments)]}))
    return reference.model_copy(update={"passes": passes})


def _match_by_values(recorded: Sketches, own: Sketches, tolerance: float) -> dict[str, str]:
    """Pair the weights that have equal values under other names, and take them out of both dicts."""
    names_by_size = defaultdict(list)
    for name, sketch in own.items():
        names_by_size[sketch[NUM_ELEMENTS]].append(name)
    renamed = {}
    for name, sketch in list(recorded.items()):
        others = names_by_size[sketch[NUM_ELEMENTS]]
        match = next((other for other in others if sketch_distance(sketch, own[other]) <= tolerance), None)
        if match:
            renamed[name] = match
            others.remove(match)
            del recorded[name], own[match]
    return renamed


def _note_if_untied(
    comparison: WeightComparison, name: str, recorded: list[float] | None, own: list[float] | None, tolerance: float
) -> bool:
    """Note a weight of only one side if it equals one of the other side's. Moving to some devices undoes a tie."""
    if recorded and own:
        return False
    sketch = recorded or own or []
    other_side = comparison.candidate if recorded else comparison.reference
    for original, other in other_side.weights.items():
        if other[NUM_ELEMENTS] == sketch[NUM_ELEMENTS] and sketch_distance(sketch, other) <= tolerance:
            copied, tied = f"a copy of {original}", "no weight of its own"
            comparison.untied[name] = (copied, tied) if recorded else (tied, copied)
            return True
    return False


def _modules_in_other_form(reference: Setup, candidate: Setup) -> list[str]:
    modules = {**reference.weight_forms, **candidate.weight_forms}
    return [module for module in modules if reference.weight_forms.get(module) != candidate.weight_forms.get(module)]


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _size_of(sketches: Sketches, weight: str) -> str | None:
    if weight not in sketches:
        return None
    return f"{int(sketches[weight][NUM_ELEMENTS])} elements"
