"""The report of a comparison. The names of these fields are the keys of its JSON, on which users rely."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

Verdict = Literal["identical", "rounding", "differs", "inconclusive"]
CauseKind = Literal["setup", "noise", "precision", "kernel"]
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
    chances: list[float]  # its probability on the reference, and on the candidate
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


class CaseReport(_Part):
    """The comparison of one request."""

    verdict: Verdict
    number: Omittable[int] = None  # its place in the recording, from 1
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


class MeasureSummary(_Part):
    """One measure of accuracy, over the cases in which it could be taken."""

    num_cases: int
    mean: float
    interval: list[float] | None  # in which the mean lies with 95% confidence; one case gives none
    worst: float
    worst_case: int | None  # its number


class Summary(_Part):
    """All the cases together, and what was compared."""

    num_cases: int
    num_equal: int
    verdicts: dict[Verdict, int]
    measures: dict[str, MeasureSummary]
    checked: Checked
    date: str  # of the check, in UTC
    # Each side's device, its libraries' versions, and its settings that affect numbers.
    reference: dict[str, Any]
    candidate: dict[str, Any]


class Report(_Part):
    """The comparison of a candidate with a recording."""

    verdict: Verdict  # of the worst case
    causes: list[Cause]  # of all cases, each kind and op once
    summary: Omittable[Summary] = None  # a script has none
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


def summarise(cases: Iterable[CaseReport], *, kind: str, model: str, reference: str, candidate: str) -> Report:
    """Join the reports of a recording's cases into one."""
    worst_first = sorted(cases, key=lambda case: (_VERDICTS_WORST_FIRST.index(case.verdict), -case.gap))
    causes: dict[tuple[str, str | None], Cause] = {}
    not_checked = []
    for case in worst_first:
        for cause in case.causes:
            causes.setdefault((cause.kind, cause.op), cause)
        not_checked += case.not_checked
    return Report(
        verdict=worst_first[0].verdict,
        causes=list(causes.values()),
        kind=kind,
        model=model,
        reference=reference,
        candidate=candidate,
        not_checked=list(dict.fromkeys(not_checked)),
        cases=worst_first,
    )
