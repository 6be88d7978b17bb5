"""Matches the weights of two models as their files store them. No tolerance is needed, whatever the targets' dtypes."""

from dataclasses import dataclass, field

from omni_parity.capture.stored.weight_hashes import StoredWeight, StoredWeights

_Key = tuple[str, str]  # a component, and a name in its files
_Tensors = dict[_Key, StoredWeight]


@dataclass
class StoredComparison:
    """Weights are named as COMPONENT.NAME. Each pair of lists has the reference's first, and then the candidate's."""

    changed: list[str] = field(default_factory=list)
    recast: dict[str, tuple[str, str]] = field(default_factory=dict)  # the same but for rounding, with the two dtypes
    # No weight of the other side has their name or their values. They may be unused, or stored in another layout.
    unpaired: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    lone_components: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))  # that have such weights


def compare_stored(reference: StoredWeights, candidate: StoredWeights) -> StoredComparison:
    comparison = StoredComparison()
    recorded, own = _flatten(reference), _flatten(candidate)
    pairs = _pair_by_name(recorded, own)
    for key, other_key in pairs.items():
        before, after = recorded[key], own[other_key]
        if not before.is_same(after):
            comparison.changed.append(".".join(key))
        elif before.dtype != after.dtype:
            comparison.recast[".".join(key)] = (before.dtype, after.dtype)

    sides = [(recorded, pairs.keys(), own, candidate), (own, set(pairs.values()), recorded, reference)]
    for side, (tensors, paired, others, other_components) in enumerate(sides):
        for key in _without_equal({key: tensors[key] for key in tensors if key not in paired}, others):
            comparison.unpaired[side].append(".".join(key))
            if key[0] not in other_components:
                comparison.lone_components[side].add(key[0])
    return comparison


def _flatten(weights: StoredWeights) -> _Tensors:
    """It leaves out int64, which holds positions and counters that some versions of a library save and others don't."""
    return {
        (component, name): weight
        for component, tensors in weights.items()
        for name, weight in tensors.items()
        if weight.dtype != "int64"
    }


def _pair_by_name(recorded: _Tensors, own: _Tensors) -> dict[_Key, _Key]:
    """A model that is saved with a head has a prefix, such as `bert.`, before the names that it has without one."""
    pairs = {key: key for key in recorded if key in own}
    for key in recorded.keys() - own.keys():
        if _without_prefix(key) in own and _without_prefix(key) not in recorded:
            pairs[key] = _without_prefix(key)
    for key in own.keys() - recorded.keys():
        if _without_prefix(key) in recorded and _without_prefix(key) not in own:
            pairs[_without_prefix(key)] = key
    return {key: pairs[key] for key in recorded if key in pairs}


def _without_prefix(key: _Key) -> _Key:
    component, name = key
    return component, name.partition(".")[2]


def _without_equal(tensors: _Tensors, others: _Tensors) -> list[_Key]:
    """Those of the tensors whose values the other side has under no name. A tied weight may be stored once or twice."""
    stored_hashes = {weight.own_hash for weight in others.values()}
    all_hashes = {each for weight in others.values() for each in weight.hashes.items()}
    return [
        key
        for key, weight in tensors.items()
        if weight.own_hash not in all_hashes and stored_hashes.isdisjoint(weight.hashes.items())
    ]
