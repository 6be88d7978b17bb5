"""A budget says how far a candidate may be from the reference. Importing this module loads no torch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from omni_core import SetupError
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS

Accuracy = dict[str, float]  # the measures of one output, by name
Budget = Mapping[str, float]  # the limit of some measures, by name


class Measure(NamedTuple):
    title: str
    is_better_high: bool
    is_averaged: bool  # whether a budget limits the mean over the inputs, and not the worst of them
    usual_limit: float | None = None  # the budget of a declared lossy change, unless the user gives one


MEASURES = {
    "kl": Measure("KL", is_better_high=False, is_averaged=True, usual_limit=0.02),
    "top_token": Measure("Same top token", is_better_high=True, is_averaged=True),
    "psnr": Measure("PSNR", is_better_high=True, is_averaged=False, usual_limit=25),
    "ssim": Measure("SSIM", is_better_high=True, is_averaged=False),
    "cosine": Measure("Cosine", is_better_high=True, is_averaged=False, usual_limit=0.99),
    "error": Measure("Relative error", is_better_high=False, is_averaged=False, usual_limit=0.02),
}


def measures_of(kind: str) -> list[str]:
    """The measures that suit a kind of request. The first is the main one."""
    if kind == CHAT:
        return ["kl", "top_token"]
    if kind == EMBEDDING:
        return ["cosine"]
    if kind in VISUAL_KINDS:
        return ["psnr", "ssim"]
    return ["error"]


def usual_budget(kind: str) -> Budget:
    limits = {name: MEASURES[name].usual_limit for name in measures_of(kind)}
    return {name: limit for name, limit in limits.items() if limit is not None}


def parse_budget(text: str | None) -> Budget:
    """Parse MEASURE=LIMIT,MEASURE=LIMIT. No text is an empty budget."""
    budget = {}
    for item in text.split(",") if text is not None else ():
        name, _, number = (part.strip().lower() for part in item.partition("="))
        try:
            limit = float(number)
        except ValueError:
            limit = math.nan
        if name not in MEASURES or not 0 <= limit < math.inf:
            raise SetupError(
                f"--budget is MEASURE=LIMIT, as in kl=0.003, for any of {', '.join(MEASURES)}; not {item!r}"
            )
        if name in ("top_token", "ssim", "cosine") and limit > 1:
            raise SetupError(f"--budget has {item!r}, and {name} is at most 1; write 97% as 0.97")
        budget[name] = limit
    return budget


def require_measures(budget: Budget, kind: str) -> None:
    """Raise `SetupError` if the budget limits a measure that this kind of request does not have."""
    for name in budget:
        if name not in measures_of(kind):
            raise SetupError(f"--budget has {name}, and this model's measures are: {', '.join(measures_of(kind))}")


def worst_of(name: str, values: Sequence[float]) -> float:
    return min(values) if MEASURES[name].is_better_high else max(values)


def over_the_set(name: str, values: Sequence[float]) -> float:
    """The figure that a budget limits."""
    return sum(values) / len(values) if MEASURES[name].is_averaged else worst_of(name, values)


def overruns(budget: Budget, accuracies: Sequence[Accuracy]) -> list[str]:
    """A clause for each limit of the budget that these outputs break."""
    clauses = []
    for name, limit in budget.items():
        value = over_the_set(name, [accuracy[name] for accuracy in accuracies])
        if worst_of(name, [value, limit]) != limit:
            clauses.append(f"{name} is {value:.4g}, where the budget is {limit:g}")
    return clauses
