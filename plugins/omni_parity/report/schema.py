"""The report of a comparison. The names of these fields are the keys of its JSON, on which users rely."""

import json
from collections.abc import Iterable
from itertools import zip_longest
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

Verdict = Literal["identical", "rounding", "differs", "inconclusive"]
CauseKind = Literal["setup", "noise", "precision", "kernel"]
# A part of a deployment that is no module of the model. A budget counts as one.
Part = Literal["sampler", "graphs", "batch", "prefill", "cache", "template", "tokenizer", "pooling", "budget"]
PASSING = ("identical", "rounding")
# Each module's worst error over its limit, by the module's name and then by the step.
ModuleMap = dict[str, dict[int, float]]

_VERDICTS_WORST_FIRST = ("differs", "inconclusive", "rounding", "identical")
_T = TypeVar("_T")
_OMIT_IF_NONE = "omit if none"
Omittable = Annotated[_T | None, _OMIT_IF_NONE]  # a field whose key the JSON has only when there is a value


class _Part(BaseModel):
    """A part of a report."""

    def _omits(self, name: str) -> bool:
        """Whether the JSON leaves this field out."""
        return getattr(self, name) is None and _OMIT_IF_NONE in type(self).model_fields[name].metadata

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in serialize(self).items() if not self._omits(name)}


class Cause(_Part):
    """One reason why the candidate differs from the reference."""

    kind: CauseKind
    # Where it first showed, as far as that is known.
    module: str | None = None
    op: str | None = None
    step: int | None = None
    part: Omittable[Part] = None
    evidence: str
    # For an op: how many of its calls were wrong, and where.
    calls: Omittable[int] = None
    modules: Omittable[list[str | None]] = None
    steps: Omittable[list[int]] = None
    ranks: Omittable[list[int]] = None  # if the candidate has several
    # The proof: the gap before and after the cause was taken away, and the fraction of it that went.
    gap_before: Omittable[float] = None
    gap_after: Omittable[float] = None
    gap_closed: Omittable[float] = None
    # The path of a script that repeats the wrong call, and whether it is wrong there too. If the script could not
    # run, `reproducer_error` says why, in the place of `reproduces`.
    reproducer: Omittable[str] = None
    reproduces: Omittable[bool] = None
    reproducer_error: Omittable[str] = None

    def add_proof(self, gap_before: float, gap_after: float) -> None:
        self.gap_before = gap_before
        self.gap_after = gap_after
        self.gap_closed = 0.0
        if gap_before:
            self.gap_closed = max(1 - gap_after / gap_before, 0.0)


class SetupDifference(_Part):
    """A weight, config value, setting, transform or version that is not the same on both sides."""

    name: str
    reference: object
    candidate: object
    material: bool  # whether it could be a cause
    # Whether it is a cause even if every module's output stays within its tolerance.
    is_always_a_cause: bool = Field(False, exclude=True)
    # Whether it is a weight that no cast or transform has changed, so that the two sides are other models.
    is_other_weight: bool = Field(False, exclude=True)
    texts: Omittable[list[str]] = None  # what the two values spell, if they are tokens

    def shown(self) -> list[str]:
        """The reference's value and the candidate's, as a report shows them."""
        values = [self.reference, self.candidate]
        if self.texts:
            return [f"{text!r} {ids}" for text, ids in zip(self.texts, values, strict=True)]
        return [str(value) for value in values]


class StepError(_Part):
    """The relative error of the model's output at one step, in a run that follows its own path."""

    step: int
    error: float  # with the recorded noise
    mended_error: float  # with the faulty ops on the host as well
    band: float  # the tolerance: the most that rounding explains


class TokenPosition(_Part):
    """The two sides' distributions of the next token, after the same recorded tokens."""

    step: int
    token: int  # the one that the reference chose
    text: Omittable[str] = None  # of that token
    chances: list[float]  # its probability on the reference and on the candidate, unless it was too unlikely to be kept
    moved: float  # the total variation distance of the distributions


class ArrayComparison(_Part):
    """One named array of an output of a plugin's kind."""

    name: str
    shapes: list[list[int] | None]  # on the reference and on the candidate; None where that side lacks the array
    relative_error: float  # the norm of the difference, over that of the larger array
    # These are None if the shapes differ. The last is also None if it is not finite.
    size: int | None = None
    differing: int | None = None  # how many values
    largest_difference: float | None = None


class OutputComparison(_Part):
    """How the two outputs differ, when the candidate runs as deployed. Which fields are set depends on the kind."""

    relative_error: Omittable[float] = None  # the norm of the difference, over that of the larger; not for replies
    two_seeds_error: Omittable[float] = None  # the same between two seeds on the reference, for its first case
    # Pictures and video
    psnr: Omittable[float] = None  # in dB; equal pictures have none, which the JSON gives as null
    ssim: Omittable[float] = None
    pictures: Omittable[list[str]] = None  # as PNG in base64: the reference, the candidate, and their difference
    largest_difference: Omittable[int | float] = None  # also for embeddings
    # Embeddings
    cosine: Omittable[float] = None
    # Replies
    texts: Omittable[list[str | None]] = None  # the reference's and the candidate's; also for a plugin's kind
    positions: Omittable[list[TokenPosition]] = None
    first_other_token: Omittable[int] = None  # counted from 1
    margin: Omittable[float] = None  # by which the reference preferred its own token there
    near_tie: Omittable[bool] = None  # whether the two tokens were nearly tied on both sides; unset if unknown
    is_far_from_tie: bool = Field(False, exclude=True)  # whether rounding cannot explain that other token
    # A plugin's kind, and a script's last call of its model
    arrays: Omittable[list[ArrayComparison]] = None

    def _omits(self, name: str) -> bool:
        if name == "psnr":
            return self.ssim is None
        return super()._omits(name)


class Checked(_Part):
    """How much was checked."""

    ops: int
    module_outputs: int


class Cost(_Part):
    """What one run of the first case takes, with no instrument attached. A recording stores it too."""

    seconds: float
    memory_bytes: int  # the most that was seen in use on the device or, for the host, by the process


class BudgetCheck(_Part):
    """The candidate's accuracy, and the limits that it was held to."""

    accuracy: dict[str, float]
    budget: dict[str, float]
    is_within_budget: bool


class LossyChange(BudgetCheck):
    """What the lossy transforms that only one side has cost, and what they may cost."""

    transforms: list[str]


class CallFigures(_Part):
    """How far one call of a script's model is off, on the recorded inputs."""

    module: str
    number: int  # among the calls of that module, from 1
    accuracy: dict[str, float]


class CaseReport(_Part):
    """The comparison of one request."""

    verdict: Verdict
    number: Omittable[int] = None  # its place in the recording, from 1
    id: Omittable[str] = None  # the user's own name for it
    is_examined: bool = True  # if not, it was only screened: its output and logits were measured in a batch
    is_equal: Omittable[bool] = None  # whether the candidate's output, as deployed, is the reference's
    accuracy: Omittable[dict[str, float]] = None  # in the measures of a budget; for a reply, under the recorded tokens
    causes: list[Cause] = []
    seed: int | None = None
    request: dict[str, Any] = {}
    gap: float  # the largest relative error of any step or of the output, as deployed
    output: OutputComparison = OutputComparison()
    steps: list[StepError] = []
    map: ModuleMap = {}
    notes: list[str] = []
    not_checked: list[str] = []
    setup: list[SetupDifference] = []
    checked: Omittable[Checked] = None
    lossy: Omittable[LossyChange] = None
    budget: Omittable[BudgetCheck] = None  # if the user gave one, and there is no declared lossy change
    calls: Omittable[list[CallFigures]] = None  # of a script's model
    # These serve the report on the whole set.
    mended_accuracy: dict[str, float] | None = Field(None, exclude=True)  # with any faulty ops on the host
    suspects: list[list[str]] = Field([], exclude=True)  # groups of modules that may cause most of the rounding
    omissions: dict[str, list[int]] = Field({}, exclude=True)  # the lines of `not_checked` that have counts

    def add_omission(self, line: str, *counts: int) -> None:
        """Note what was not checked, unless the first count is 0. Each count takes the place of a `{}`."""
        self.omissions[line] = list(counts)
        if counts[0]:
            self.not_checked.append(line.format(*counts))


class MeasureSummary(_Part):
    """One measure of accuracy, over the cases in which it could be taken."""

    num_cases: int
    mean: float
    interval: list[float] | None  # in which the mean lies with 95% confidence; one case gives none
    worst: float
    worst_case: int | None  # its number


class Baseline(_Part):
    """What the reference's own device does to the cases in half precision. A recording stores it too."""

    target: str
    dtype: str
    num_equal: int
    measures: dict[str, MeasureSummary]


class RoundingSource(_Part):
    """The modules that cause the most rounding, and what running them in float32 does to the worst cases."""

    modules: list[str]
    # The relative error of the output or, for a reply, the square root of KL.
    error_before: float
    error_after: float
    is_spread_evenly: bool  # if so, the modules were the best that was tried, and remove less than half of the error
    # Of one run as deployed.
    seconds_before: Omittable[float] = None
    seconds_after: Omittable[float] = None


class Summary(_Part):
    """All the cases together, and what was compared."""

    num_cases: int
    num_equal: int
    num_examined: int
    verdicts: dict[Verdict, int]
    measures: dict[str, MeasureSummary]  # for a script, over its calls
    baseline: Omittable[Baseline] = None
    budget: Omittable[BudgetCheck] = None
    checked: Checked
    date: str  # of the check, in UTC
    # Each side's commit, the fingerprint of its weights, its device, its libraries' versions and its settings.
    reference: dict[str, Any]
    candidate: dict[str, Any]


class Report(_Part):
    """The comparison of a candidate with a recording."""

    verdict: Verdict  # of the worst case
    causes: list[Cause]  # of all cases, each kind and op once
    summary: Summary
    rounding: Omittable[RoundingSource] = None  # if the rounding is large
    kind: str
    model: str  # as it was recorded: a hub name, or the last part of a path
    candidate_model: Omittable[str] = None  # as it was checked
    reference: str
    candidate: str
    reference_cost: Omittable[Cost] = None
    candidate_cost: Omittable[Cost] = None
    # Each side's `result.fast_paths`. A script has none, and nor has a recording of format 3 or earlier.
    reference_fast_paths: Omittable[dict[str, str]] = None
    candidate_fast_paths: Omittable[dict[str, str]] = None
    seconds: Omittable[float] = None  # of the check, without loading
    not_checked: list[str]
    cases: list[CaseReport]  # worst first

    def as_json(self) -> str:
        """The report as the text of a JSON file. It leaves out the pictures, which are large."""
        values = self.model_dump(exclude={"cases": {"__all__": {"output": {"pictures"}}}})
        return json.dumps(values, indent=1) + "\n"


def summarise(
    cases: Iterable[CaseReport], summary: Summary, *, kind: str, model: str, reference: str, candidate: str
) -> Report:
    """Join the reports of a recording's cases into one."""
    worst_first = sorted(cases, key=lambda case: (_VERDICTS_WORST_FIRST.index(case.verdict), -case.gap))
    causes: dict[tuple[str, str | None, str | None], Cause] = {}
    totals: dict[str, list[int]] = {}
    not_checked = []
    for case in worst_first:
        for cause in case.causes:
            causes.setdefault((cause.kind, cause.op, cause.part), cause)
        for line, counts in case.omissions.items():
            totals[line] = [sum(pair) for pair in zip_longest(totals.get(line, ()), counts, fillvalue=0)]
        own_counts = {line.format(*counts) for line, counts in case.omissions.items()}
        not_checked += [line for line in case.not_checked if line not in own_counts]
    not_checked += [line.format(*counts) for line, counts in totals.items() if counts[0]]
    return Report(
        verdict=worst_first[0].verdict,
        causes=list(causes.values()),
        summary=summary,
        kind=kind,
        model=model,
        reference=reference,
        candidate=candidate,
        not_checked=list(dict.fromkeys(not_checked)),
        cases=worst_first,
    )
