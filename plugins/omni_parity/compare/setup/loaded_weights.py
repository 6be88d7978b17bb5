"""Matches the loaded weights of two setups, also where their names or their forms differ."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from omni_core import SetupError
from omni_parity.capture.compiled import plain_name
from omni_parity.capture.stored.setup import Setup
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.stored.weight_sketches import UNREAD
from omni_parity.ops.jitter import coarsest_epsilon, is_half_precision
from omni_parity.ops.sketch import NUM_ELEMENTS, sketch_distance
from omni_parity.report.schema import SetupDifference

_UNRELATED = 0.5  # two weights that are further apart than this are not versions of each other
_SAME_AFTER_CAST = 1e-4  # machines may differ in a weight's last bit, which sends a few elements the other way
_RENAMED = "name of weight "
Sketches = dict[str, list[float]]


@dataclass
class WeightComparison:
    """Each weight of either side is in one of these groups, or is equal on both under the same name."""

    reference: Setup
    candidate: Setup
    num_equal: int = 0
    changed: dict[str, float] = field(default_factory=dict)  # with their distances
    in_doubt: list[str] = field(default_factory=list)  # counted as equal, though a light fine-tune would look the same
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


def compare_weights(reference: Setup, candidate: Setup, dtypes: tuple[str, str]) -> WeightComparison:
    """`dtypes` are the least precise ones that the reference and the candidate use."""
    comparison = WeightComparison(reference, candidate)
    matcher = _Matcher(reference, candidate, dtypes)
    other_form = set(_modules_in_other_form(reference, candidate))
    recorded, own = dict(matcher.recorded), dict(matcher.own)

    def judge(name: str, own_name: str) -> bool:
        if matcher.is_same(name, own_name):
            return True
        if matcher.is_cast_twice and matcher.is_close(name, own_name):
            comparison.in_doubt.append(name)
            return True
        comparison.changed[name] = matcher.distance(name, own_name)
        return False

    for name in [name for name in recorded if name in own and own[name][NUM_ELEMENTS] == recorded[name][NUM_ELEMENTS]]:
        del recorded[name], own[name]
        if _module_of(name) in other_form:
            comparison.in_other_form[name] = matcher.distance(name, name)
        elif judge(name, name):
            comparison.num_equal += 1

    for is_match in (matcher.is_same, matcher.is_close):
        for name, own_name in _match_by_values(recorded, own, is_match).items():
            comparison.renamed[name] = own_name
            judge(name, own_name)
    for name in {**recorded, **own}:
        if _module_of(name) in other_form:
            comparison.in_other_form[name] = None
        elif (name in recorded and name in own) or not _note_if_untied(comparison, matcher, name, name in recorded):
            comparison.unmatched[name] = (_size_of(recorded, name), _size_of(own, name))
    return comparison


def weight_tolerance(dtypes: tuple[str, str]) -> float:
    """How far a cast to the less precise of two dtypes may move a weight's sketch."""
    return max(4 * coarsest_epsilon(*dtypes), 1e-5)


class _Matcher:
    """Says how alike a weight of the reference and one of the candidate are. Its methods take their names."""

    def __init__(self, reference: Setup, candidate: Setup, dtypes: tuple[str, str]) -> None:
        self.recorded = {plain_name(name): sketch for name, sketch in reference.weights.items()}
        self.own = candidate.weights
        self._tolerance = weight_tolerance(dtypes)
        self._recorded_casts = reference.rounded_weights or {}
        self._own_casts = candidate.rounded_weights or {}
        self._has_cast = is_half_precision(coarsest_epsilon(*dtypes))
        # Both sides may have rounded the same float32 weights, and then neither can be made from the other.
        self.is_cast_twice = set(dtypes) == {"bfloat16", "float16"}

    def distance(self, name: str, own_name: str) -> float:
        return sketch_distance(self.recorded[name], self.own[own_name])

    def is_close(self, name: str, own_name: str) -> bool:
        """Whether a cast could explain the distance."""
        has_same_size = self.recorded[name][NUM_ELEMENTS] == self.own[own_name][NUM_ELEMENTS]
        return has_same_size and self.distance(name, own_name) <= self._tolerance

    def is_same(self, name: str, own_name: str) -> bool:
        """Whether a cast does explain it, where the recording can tell."""
        if not self.is_close(name, own_name):
            return False
        if not self._has_cast or name not in self._recorded_casts:
            return True
        recorded, own = self.recorded[name], self.own[own_name]
        pairs = [(cast, own) for cast in [recorded, *self._recorded_casts[name]]]
        pairs += [(recorded, cast) for cast in self._own_casts.get(own_name, ())]
        return any(sketch_distance(*pair) <= _SAME_AFTER_CAST for pair in pairs)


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


def _match_by_values(recorded: Sketches, own: Sketches, is_match: Callable[[str, str], bool]) -> dict[str, str]:
    """Pair the weights that match under other names, and take them out of both dicts."""
    renamed = {}
    for name in list(recorded):
        match = next((other for other in own if is_match(name, other)), None)
        if match:
            renamed[name] = match
            del recorded[name], own[match]
    return renamed


def _note_if_untied(comparison: WeightComparison, matcher: _Matcher, name: str, is_recorded: bool) -> bool:
    """Note a weight of only one side if it equals one of the other side's. Moving to some devices undoes a tie."""
    for original in matcher.own if is_recorded else matcher.recorded:
        names = (name, original) if is_recorded else (original, name)
        if matcher.is_same(*names):
            copied, tied = f"a copy of {original}", "no weight of its own"
            comparison.untied[name] = (copied, tied) if is_recorded else (tied, copied)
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
