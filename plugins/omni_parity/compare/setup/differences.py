"""Lists how the candidate's setup differs from the reference's, and which differences could be causes."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.setup import Setup
from omni_parity.compare.causes import setup_cause
from omni_parity.compare.measures.metrics import first_difference
from omni_parity.compare.setup.loaded_weights import certain_cause, compare_weights, weight_tolerance
from omni_parity.compare.setup.stored_weights import StoredComparison, compare_stored
from omni_parity.local_paths import without_folders
from omni_parity.ops.jitter import coarsest_epsilon, is_half_precision
from omni_parity.report.schema import CaseReport, SetupDifference

# A user changes these settings to ask whether the change is harmless. So they are the question, and never the answer.
_SETTINGS_IN_QUESTION = ("dtype", "tuned", "deterministic", "host_ops", "compile", "bit_exact", "float32_modules")
_TOKENS_SHOWN = 6


@dataclass
class SetupComparison:
    differences: list[SetupDifference] = field(default_factory=list)  # with the possible causes first
    not_checked: list[str] = field(default_factory=list)
    doubt: str | None = None  # why the two may have other weights, though none was found to differ

    def amend(self, report: CaseReport) -> None:
        """Add to a finished report what holds whatever the outputs were: a case may not touch the changed weights."""
        other_weights = [difference for difference in self.differences if difference.is_other_weight]
        if other_weights and not any(cause.kind == "setup" for cause in report.causes):
            report.causes.insert(0, setup_cause(other_weights))
            report.verdict = "differs"
        if self.doubt and report.verdict == "rounding":
            report.notes.insert(0, self.doubt)
            report.verdict = "inconclusive"
        report.not_checked = self.not_checked + report.not_checked


def compare_setups(recording: Recording, candidate: Setup, dtype: str, with_weights: bool = True) -> SetupComparison:
    """Raise `SetupError` if the two are not the same model. `dtype` is the least precise that the candidate uses."""
    reference = recording.setup
    transforms = _transform_differences(reference, candidate)
    comparison = SetupComparison(transforms + _fact_differences(reference, candidate))
    if with_weights:
        _compare_weights(comparison, recording, candidate, (recording.dtype, dtype), bool(transforms))
    comparison.differences.sort(key=lambda difference: (not difference.is_other_weight, not difference.material))
    return comparison


def _compare_weights(
    comparison: SetupComparison, recording: Recording, candidate: Setup, dtypes: tuple[str, str], is_transformed: bool
) -> None:
    """Compare the weights as loaded and as stored. `is_transformed` says that the two sides' transforms differ."""
    reference = recording.setup
    loaded = compare_weights(reference, candidate, dtypes)
    rows = {row.name: row for row in loaded.differences()}
    if not is_transformed:  # a transform may change or replace most of a model's weights
        loaded.require_same_model(without_folders(recording.model))
        for name in loaded.changed:
            rows[f"weight.{name}"].is_other_weight = True
    if loaded.in_doubt:
        comparison.doubt = (
            f"{len(loaded.in_doubt)} weights, such as {loaded.in_doubt[0]}, are bfloat16 on one side and float16 on "
            "the other, where a light fine-tune looks like rounding; record in float32, or in the candidate's dtype"
        )

    is_lossy = any(transform.lossy for transform in reference.transforms + candidate.transforms)
    if reference.stored_weights and candidate.stored_weights:
        stored = compare_stored(reference.stored_weights, candidate.stored_weights)
        for row in _stored_differences(stored, reference, candidate):
            if not (row.name in rows and rows[row.name].is_other_weight):  # that one has the distance too
                rows[row.name] = row
        if all(stored.unpaired) and (is_lossy or is_half_precision(coarsest_epsilon(*dtypes))):
            comparison.doubt = (
                f"the files store {len(stored.unpaired[0])} weights, such as {stored.unpaired[0][0]}, under other "
                "names and with other values, so they may be other weights; use the files that were recorded, or "
                "compare the two models in float32"
            )
    elif reference.rounded_weights is None:
        cause = "a recording of format 1 or 2 lacks" if reference.stored_weights is None else "one side does not show"
        missed = "that the lossy change leaves room for" if is_lossy else f"of under {weight_tolerance(dtypes):.3%}"
        comparison.not_checked.append(f"the weights as they are stored, which {cause}, and so any change {missed}")
    comparison.differences += rows.values()


def _stored_differences(stored: StoredComparison, reference: Setup, candidate: Setup) -> list[SetupDifference]:
    lone = []  # weights that only one side stores and loads, such as an output layer that is not tied
    if not all(stored.unpaired):
        loaded_by_one = reference.weights.keys() ^ candidate.weights.keys()
        lone = [name for names in stored.unpaired for name in names if name in loaded_by_one]
    lone_components = stored.lone_components[0] | stored.lone_components[1]
    differences = []
    for name in stored.changed + [name for name in lone if name.partition(".")[0] not in lone_components]:
        differences.append(certain_cause(f"weight.{name}", "as recorded", "stored with other values"))
        differences[-1].is_other_weight = True
    if not all(stored.unpaired):  # otherwise it may be the same components in another layout
        differences += [certain_cause(f"the {name}", "loaded", "absent") for name in stored.lone_components[0]]
        differences += [certain_cause(f"the {name}", "absent", "loaded") for name in stored.lone_components[1]]
    for (before, after), count in Counter(stored.recast.values()).items():
        name = f"the stored dtype of {count} weights"
        differences.append(SetupDifference(name=name, reference=before, candidate=after, material=False))
    return differences


def prompt_difference(
    reference_tokens: list[int],
    candidate_tokens: list[int],
    token_texts: Mapping[int, str],
    spell: Callable[[list[int]], str] | None,
    culprit: str = "the template or the tokenizer",
) -> SetupDifference:
    """The difference between two prompts that were tokenized from the same request.

    `token_texts` are the recording's, and `spell` gives the text of the candidate's tokens.
    """
    start = first_difference(reference_tokens, candidate_tokens) or 0
    expected, actual = (tokens[start : start + _TOKENS_SHOWN] for tokens in (reference_tokens, candidate_tokens))
    difference = certain_cause(f"input.tokens from {start} on ({culprit})", expected, actual)
    if spell:
        difference.texts = ["".join(token_texts.get(token, "") for token in expected), spell(actual)]
    return difference


def _fact_differences(reference: Setup, candidate: Setup) -> list[SetupDifference]:
    differences = []
    for name, value in reference.facts.items():
        if name.startswith("setting."):
            value = without_folders(value)  # formats 1 and 2 have whole paths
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
