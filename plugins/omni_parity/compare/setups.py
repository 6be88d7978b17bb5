"""Lists how the candidate's setup differs from the reference's, and which differences could be causes."""

from omni_parity.capture.setup import Setup
from omni_parity.compare.metrics import first_difference
from omni_parity.compare.weights import certain_cause, compare_weights
from omni_parity.report.schema import SetupDifference

# A user changes these settings to ask whether the change is harmless. So they are the question, and never the answer.
_SETTINGS_IN_QUESTION = ("dtype", "tuned", "deterministic", "host_ops", "compile", "bit_exact")
_TOKENS_SHOWN = 6


def compare_setups(
    reference: Setup, candidate: Setup, epsilon: float, recorded_model: str, with_weights: bool = True
) -> list[SetupDifference]:
    """The differences, with the possible causes first. Raise `SetupError` if the two are not the same model."""
    differences = _transform_differences(reference, candidate)
    weights = compare_weights(reference, candidate, epsilon)
    if with_weights and not differences:  # a transform may replace most of a model's weights
        weights.require_same_model(recorded_model)
    differences += _fact_differences(reference, candidate)
    if with_weights:
        differences += weights.differences()
    return sorted(differences, key=lambda difference: not difference.material)


def prompt_difference(reference_tokens: list[int], candidate_tokens: list[int]) -> SetupDifference:
    """The difference between two prompts that were tokenized from the same request."""
    start = first_difference(reference_tokens, candidate_tokens) or 0
    shown = slice(start, start + _TOKENS_SHOWN)
    name = f"input.tokens from {start} on (the template or the tokenizer)"
    return certain_cause(name, reference_tokens[shown], candidate_tokens[shown])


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
            material=name not in _SETTINGS_IN_QUESTION,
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
