"""Lists how the candidate's setup differs from the reference's, and which differences could be causes."""

from omni_core import SetupError
from omni_parity.capture.setup import Setup
from omni_parity.capture.sketch import NUM_ELEMENTS, sketch_distance
from omni_parity.compare.metrics import first_difference
from omni_parity.report.schema import SetupDifference

# A user changes these settings to ask whether the change is harmless. So they are the question, and never the answer.
_SETTINGS_IN_QUESTION = ("dtype", "tuned", "deterministic", "host_ops")
_TOKENS_SHOWN = 6


def compare_setups(reference: Setup, candidate: Setup, epsilon: float, recorded_model: str) -> list[SetupDifference]:
    """The differences, with the possible causes first. Raise `SetupError` if the two are not the same model."""
    weight_distances = _weight_distances(reference, candidate)
    # A weight may have been rounded to the less precise side's dtype.
    changed = {name: distance for name, distance in weight_distances.items() if distance > max(4 * epsilon, 1e-5)}
    differences = _transform_differences(reference, candidate)
    if not differences:  # a transform, such as quantisation, may replace most of a model's weights
        num_weights = max(len(reference.weights), len(candidate.weights))
        _check_same_model(num_weights, len(weight_distances), changed, recorded_model)

    differences += _fact_differences(reference, candidate)
    for name, distance in changed.items():
        differences.append(_certain_cause(f"weight.{name}", "as recorded", f"off by {distance:.2g} of its norm"))
    unmatched = (reference.weights.keys() | candidate.weights.keys()) - weight_distances.keys()
    for name in sorted(unmatched):
        differences.append(_certain_cause(f"weight.{name}", _size_of(reference, name), _size_of(candidate, name)))
    return sorted(differences, key=lambda difference: not difference.material)


def prompt_difference(reference_tokens: list[int], candidate_tokens: list[int]) -> SetupDifference:
    """The difference between two prompts that were tokenized from the same request."""
    start = first_difference(reference_tokens, candidate_tokens) or 0
    shown = slice(start, start + _TOKENS_SHOWN)
    name = f"input.tokens from {start} on (the template or the tokenizer)"
    return _certain_cause(name, reference_tokens[shown], candidate_tokens[shown])


def _certain_cause(name: str, reference: object, candidate: object) -> SetupDifference:
    return SetupDifference(name=name, reference=reference, candidate=candidate, material=True, is_always_a_cause=True)


def _weight_distances(reference: Setup, candidate: Setup) -> dict[str, float]:
    """The distance between the two sides, for each weight that both have in the same size."""
    distances = {}
    for name, reference_sketch in reference.weights.items():
        candidate_sketch = candidate.weights.get(name)
        if candidate_sketch and candidate_sketch[NUM_ELEMENTS] == reference_sketch[NUM_ELEMENTS]:
            distances[name] = sketch_distance(reference_sketch, candidate_sketch)
    return distances


def _check_same_model(num_weights: int, num_shared: int, changed: dict[str, float], recorded_model: str) -> None:
    num_unrelated = len([distance for distance in changed.values() if distance > 0.5])
    if num_shared < 0.9 * num_weights or num_unrelated > num_weights / 4:
        raise SetupError(
            f"the recording is for another model, {recorded_model}: only {num_shared - len(changed)} of {num_weights} "
            "weights are the same in this one; check it against the model that it was made with"
        )


def _size_of(setup: Setup, weight: str) -> str | None:
    if weight not in setup.weights:
        return None
    return f"{int(setup.weights[weight][NUM_ELEMENTS])} elements"


def _fact_differences(reference: Setup, candidate: Setup) -> list[SetupDifference]:
    differences = []
    for name, value in reference.facts.items():
        is_nan = value != value
        if name in candidate.facts and value != candidate.facts[name] and not is_nan:
            material = _can_be_a_cause(name)
            differences.append(
                SetupDifference(name=name, reference=value, candidate=candidate.facts[name], material=material)
            )
    # Newer libraries have more config keys, and older recordings have fewer settings. That explains nothing.
    for name in sorted(reference.facts.keys() ^ candidate.facts.keys()):
        differences.append(
            SetupDifference(
                name=name, reference=reference.facts.get(name), candidate=candidate.facts.get(name), material=False
            )
        )
    return differences


def _can_be_a_cause(fact: str) -> bool:
    group, _, name = fact.partition(".")
    if group == "setting":
        return name not in _SETTINGS_IN_QUESTION
    return group == "config"


def _transform_differences(reference: Setup, candidate: Setup) -> list[SetupDifference]:
    """One difference for each transform that only one side has, or that has other parameters there."""
    transforms = reference.transforms + candidate.transforms
    lossy_names = {transform.name for transform in transforms if transform.lossy}
    differences = []
    for name in dict.fromkeys(transform.name for transform in transforms):
        difference = SetupDifference(
            name=f"transform.{name}",
            reference=_describe_transform(reference, name),
            candidate=_describe_transform(candidate, name),
            material=True,
            is_always_a_cause=name in lossy_names,
        )
        if difference.reference != difference.candidate:
            differences.append(difference)
    if differences or reference.transforms == candidate.transforms:
        return differences
    reference_order = [transform.name for transform in reference.transforms]
    candidate_order = [transform.name for transform in candidate.transforms]
    return [
        SetupDifference(name="transform order", reference=reference_order, candidate=candidate_order, material=True)
    ]


def _describe_transform(setup: Setup, name: str) -> str:
    descriptions = []
    for transform in setup.transforms:
        if transform.name != name:
            continue
        if transform.lossy:
            descriptions.append(f"{transform.description} (lossy)")
        else:
            descriptions.append(transform.description)
    return " and ".join(descriptions) or "absent"
