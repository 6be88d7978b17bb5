"""The command `omni conformance`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core.errors import SetupError, describe
from omni_core.sdk.flags import with_flags
from omni_core.startup.logs import log_to_stderr
from omni_core.testing.census import take_census
from omni_core.testing.kit import Conformance
from omni_core.testing.report import ConformanceReport, census_lines
from omni_io import OutputGuard, write_text_file

Only = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Run only the checks that match. It may be repeated.")
]
ExpectedFailures = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The checks that are known to fail, one a line: NAME # reason.")
]
Model = Annotated[str | None, typer.Option(help="Check the ops that this model needs, in place of the checks.")]
CensusRequest = Annotated[
    str | None, typer.Option("--request", metavar="JSON", help="The fields of the request for --model.")
]


@with_flags(omit=("platform",))
def conformance(
    platform: Annotated[str, typer.Option(metavar="NAME[:INDEX]", help="The platform to check.")],
    settings: dict[str, Any],
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results as JSON too.")] = None,
    html_file: Annotated[Path | None, typer.Option("--html", help="Write the results as one HTML file too.")] = None,
    only: Only = None,
    expected_failures: ExpectedFailures = None,
    tracebacks: Annotated[bool, typer.Option("--tracebacks", help="Print the traceback of each cause.")] = False,
    model: Model = None,
    request_json: CensusRequest = None,
) -> None:
    if model is None and (request_json or "dtype" in settings):
        raise SetupError("--request and --dtype are for --model; the checks cover every dtype of the device")
    request = _parse_request(request_json)
    guard = OutputGuard(model, request, expected_failures, settings=settings)
    for path in filter(None, (json_file, html_file)):
        guard.check(path)
    log_to_stderr(logging.WARNING)  # the lines about loading each tiny model would bury the results
    kit = Conformance(platform, **settings)
    reason = kit.why_unusable()
    if reason:
        raise SetupError(reason)
    names = kit.select(only) if only else [] if model else kit.names
    report = ConformanceReport(platform, names, _read_expected_failures(expected_failures, kit))

    def save() -> None:
        if json_file:
            write_text_file(json_file, report.as_json())
        if html_file:
            write_text_file(html_file, report.as_html())

    # The files are written after each check. If a kernel crashes the process, it was in the first of `not_run`.
    save()
    for result in kit.run_all(names):
        report.results.append(result)
        save()
        if not report.is_repeat(result):
            print(report.line(result), flush=True)
            if tracebacks and result.traceback:
                print(result.traceback, flush=True)
    if names:
        print(f"\n{report.summary()}")
    if model:
        log_to_stderr()
        report.census = take_census(model, request, {**settings, "platform": platform})
        print("\n".join([*census_lines(report.census), "", report.census.conclusion()]))
    report.is_complete = True
    save()
    if not report.passed:
        raise typer.Exit(1)


def _parse_request(text: str | None) -> dict[str, Any]:
    try:
        request = json.loads(text or "{}")
    except ValueError as error:
        raise SetupError(f"--request is not JSON: {error}") from None
    if not isinstance(request, dict):
        raise SetupError('--request is a JSON object, such as {"prompt": "a cat", "width": 512}')
    return request


def _read_expected_failures(path: Path | None, kit: Conformance) -> dict[str, str]:
    """The reason for each known failure, by the check's name."""
    if path is None:
        return {}
    try:
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {describe(error)}") from None
    reasons = {}
    for line in lines:
        pattern, _, reason = line.partition("#")
        if pattern.strip():
            reasons.update(dict.fromkeys(kit.select([pattern]), reason.strip()))
    return reasons
