"""Runs the chosen checks one after another, and saves the report after each."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from hardware_report.context import Check, Options
from hardware_report.process import run_check
from hardware_report.results import CheckResult, Report
from omni_core import SetupError
from omni_io import render_report, write_text_file


def select_checks(checks: Sequence[Check], names: Sequence[str] | None) -> list[Check]:
    """The checks that have one of these names, or belong to a group of that name. With no names, all of them."""
    if not names:
        return list(checks)
    for name in names:
        if not any(_is_called(check, name) for check in checks):
            raise SetupError(f"there is no check {name!r}; the checks are {', '.join(check.name for check in checks)}")
    return [check for check in checks if any(_is_called(check, name) for name in names)]


def _is_called(check: Check, name: str) -> bool:
    return check.name == name or check.name.startswith(f"{name}-")


def make_report(checks: Sequence[Check], options: Options, folder: Path) -> Report:
    """Run the checks, print a line for each, and keep the report's two files in `folder` up to date."""
    report = Report(
        platform=options.platform,
        size=options.size,
        dtype=options.dtype,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        checks=[CheckResult(name=check.name, about=check.about) for check in checks],
    )
    folder.mkdir(parents=True, exist_ok=True)
    stem = folder / f"hardware-{options.platform.replace(':', '-')}"
    _save(report, stem)
    print(f"Writing {stem}.html and {stem}.json: {options.size} models, in {options.dtype}", flush=True)

    started = time.monotonic()
    width = max(len(check.name) for check in checks)
    for position, check in enumerate(checks):
        result = run_check(check, options)
        report.checks[position] = result
        report.seconds = round(time.monotonic() - started, 1)
        _save(report, stem)
        print(f"{result.name:<{width}}  {result.status:<7}  {result.seconds:4.0f} s  {result.summary}", flush=True)
    print(f"{report.tally()}, in {report.seconds:.0f} s")
    return report


def _save(report: Report, stem: Path) -> None:
    write_text_file(f"{stem}.json", report.model_dump_json(indent=1) + "\n")
    write_text_file(f"{stem}.html", render_report(Path(__file__).with_name("report.html"), report=report))
