"""The result of a sweep. The names of these fields are the keys of its JSON, on which users rely."""

import json
import statistics
from typing import Literal, Self

from pydantic import BaseModel

from omni_parity.budget import Accuracy, worst_of


class Spread(BaseModel):
    """One measure over the inputs."""

    mean: float
    deviation: float  # the standard deviation
    worst: float

    @classmethod
    def of_each(cls, accuracies: list[Accuracy]) -> dict[str, Self]:
        spreads = {}
        for name in accuracies[0]:
            values = [accuracy[name] for accuracy in accuracies]
            deviation = statistics.pstdev(values)
            spreads[name] = cls(mean=statistics.fmean(values), deviation=deviation, worst=worst_of(name, values))
        return spreads


class Sample(BaseModel):
    """An output to show. An embedding has neither field."""

    text: str | None = None
    picture: str | None = None  # as PNG in base64


class Row(BaseModel):
    """One target, or one baseline."""

    name: str
    role: Literal["reference", "baseline", "candidate"]
    failure: str | None = None  # why it could not run; it then has no figures
    seconds: list[float] = []  # of each round, for all the inputs in one call
    speedup: float | None = None  # the reference's median time over its own
    memory_bytes: int | None = None  # the most that was seen in use on the device or, for the host, by the process
    accuracy: dict[str, Spread] = {}
    over_budget: list[str] = []  # the limits that it breaks
    # The same, on the inputs that were held back. They count only to confirm the choice.
    held_out_accuracy: dict[str, Spread] = {}
    held_out_over_budget: list[str] = []
    costly_modules: dict[str, float] = {}  # the layers that stand out, with the relative error of their own outputs
    exempt_patterns: list[str] = []  # for `quantization_exempt`, to leave those layers alone
    flags: str = ""  # for any `omni` command
    samples: list[Sample] = []


class Sweep(BaseModel):
    """All the rows, and the choice among them."""

    format: int = 1
    model: str
    kind: str
    inputs: list[str]  # a few words for each
    num_held_out: int
    budget: dict[str, float]
    rows: list[Row]  # the reference, the baselines, and then the candidates from the most accurate
    choice: str | None = None  # the name of the fastest row that fits the budget, on the held-out inputs too
    notes: list[str] = []

    def as_json(self) -> str:
        """The sweep as the text of a JSON file. It leaves out the pictures, which are large."""
        values = self.model_dump(exclude={"rows": {"__all__": {"samples": {"__all__": {"picture"}}}}})
        return json.dumps(values, indent=1) + "\n"
