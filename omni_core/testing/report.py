"""Collects the results of `omni conformance`, and writes them as lines of text, as JSON and as HTML."""

import json
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

from omni_core.testing.census import Census
from omni_core.testing.kit import CheckResult
from omni_io import render_report

PASS = "pass"
FAIL = "FAIL"
KIT_ERROR = "KIT"  # the kit's own code failed on the host
EXPECTED_FAILURE = "xfail"
UNEXPECTED_PASS = "XPASS"
_NAMES_SHOWN = 3  # of the checks that fail for one cause


@dataclass
class ConformanceReport:
    platform: str
    planned: list[str]  # the names of the checks to run
    expected_failures: dict[str, str]  # the reason for each, by the check's name
    results: list[CheckResult] = field(default_factory=list)
    census: Census | None = None
    is_complete: bool = False

    def status(self, result: CheckResult) -> str:
        if result.is_host_failure:
            return KIT_ERROR
        if result.name in self.expected_failures:
            return UNEXPECTED_PASS if result.passed else EXPECTED_FAILURE
        return PASS if result.passed else FAIL

    def with_status(self, *statuses: str) -> list[CheckResult]:
        return [result for result in self.results if self.status(result) in statuses]

    @property
    def passed(self) -> bool:
        """Whether all went as expected. A known failure that has gone is not expected either."""
        has_failing_ops = bool(self.census and self.census.failing)
        return self.is_complete and not has_failing_ops and not self.with_status(FAIL, KIT_ERROR, UNEXPECTED_PASS)

    def causes(self) -> list[list[CheckResult]]:
        """The unexpected failures, with those that have the same message together."""
        groups: dict[str, list[CheckResult]] = {}
        for result in self.with_status(FAIL, KIT_ERROR):
            groups.setdefault(result.detail, []).append(result)
        return list(groups.values())

    def is_repeat(self, result: CheckResult) -> bool:
        """Whether an earlier check failed with the same message."""
        return any(result in group[1:] for group in self.causes())

    def line(self, result: CheckResult) -> str:
        width = max(map(len, self.planned))
        detail = result.detail
        if self.status(result) == EXPECTED_FAILURE:
            detail = self.expected_failures[result.name] or detail
        return f"{result.name:<{width}}  {self.status(result)}  {detail}".rstrip()

    def summary(self) -> str:
        num_passed = len([result for result in self.results if result.passed])
        text = f"{num_passed} of {len(self.planned)} checks pass on {self.platform}"
        if self.with_status(EXPECTED_FAILURE):
            text += f"; {len(self.with_status(EXPECTED_FAILURE))} fail as expected"
        for label, status in (("failed", FAIL), ("not checked, as the kit's own code failed", KIT_ERROR)):
            groups = [names_of(group) for group in self.causes() if self.status(group[0]) == status]
            if groups:
                text += f"; {label}: {'; '.join(groups)}"
        mended = [result.name for result in self.with_status(UNEXPECTED_PASS)]
        if mended:
            text += f"; expected to fail, but passed: {'; '.join(mended)}"
        return text

    def as_json(self) -> str:
        report = {
            "platform": self.platform,
            "passed": self.passed,
            "complete": self.is_complete,
            "versions": {name: version(name) for name in ("omni-core", "torch")},
            "checks": [{**asdict(result), "status": self.status(result)} for result in self.results],
            "not_run": self.planned[len(self.results) :],
        }
        if self.census:
            ops = [{**asdict(usage), "share_of_time": self.census.share_of_time(usage)} for usage in self.census.ops]
            report["census"] = {"model": self.census.model, "host_ops": self.census.host_ops, "ops": ops}
        return json.dumps(report, indent=2) + "\n"

    def as_html(self) -> str:
        return render_report(Path(__file__).with_name("report.html"), report=self, names_of=names_of)


def names_of(group: list[CheckResult]) -> str:
    """The names of the checks that fail for one cause."""
    if len(group) > _NAMES_SHOWN:
        return f"{group[0].name} and {len(group) - 1} more for the same cause"
    return "; ".join(result.name for result in group)


def census_lines(census: Census) -> list[str]:
    width = max(len(usage.op) for usage in census.ops)
    lines = [f"{'op':<{width}}  status     calls   time  inputs"]
    for usage in census.ops:
        inputs = usage.inputs[0] + (f", and {len(usage.inputs) - 1} more" if len(usage.inputs) > 1 else "")
        share = census.share_of_time(usage)
        lines.append(
            f"{usage.op:<{width}}  {usage.status:<9}  {usage.calls:>5}  {share:>5.1%}  {usage.detail or inputs}"
        )
    return lines
