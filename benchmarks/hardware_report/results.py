"""What a report holds. The names of these fields are the keys of its JSON."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel, computed_field

Status = Literal["passed", "failed", "skipped", "not run"]


class Row(BaseModel):
    """One finding of a check: a fact, a measurement, or something that passed or failed."""

    name: str
    text: str = ""
    passed: bool | None = None  # None for a fact or a measurement
    figures: dict[str, float] = {}  # the numbers of `text`, for programs


class CheckResult(BaseModel):
    """How one check ended."""

    name: str
    about: str
    status: Status = "not run"
    summary: str = ""  # for a check that failed or was skipped, the reason
    seconds: float = 0
    rows: list[Row] = []
    log: str = ""  # the end of what a failed check printed


class Report(BaseModel):
    """All the chosen checks, including those that have not run yet."""

    format: Literal[1] = 1  # this goes up if a key is removed or changes its meaning
    platform: str
    size: Literal["full", "small"]
    dtype: str
    started: str
    seconds: float = 0
    checks: list[CheckResult]

    @computed_field
    @property
    def passed(self) -> bool:
        """Whether every check has passed or been skipped. A report in which all were skipped has not passed."""
        statuses = {check.status for check in self.checks}
        return statuses - {"skipped"} == {"passed"}

    def tally(self) -> str:
        """The number of checks with each status, as in "12 passed, 1 skipped"."""
        counts = Counter(check.status for check in self.checks)
        return ", ".join(f"{count} {status}" for status, count in counts.items())
