"""The command `omni conformance`."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core.errors import SetupError
from omni_core.sdk.flags import check_writable, with_flags
from omni_core.testing.kit import CheckResult, Conformance


@with_flags(omit=("platform", "dtype"))
def conformance(
    platform: Annotated[str, typer.Option(metavar="NAME[:INDEX]", help="The platform to check.")],
    settings: dict[str, Any],
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results as JSON too.")] = None,
) -> None:
    if json_file:
        check_writable(json_file)
    kit = Conformance(platform, **settings)
    reason = kit.why_unusable()
    if reason:
        raise SetupError(reason)

    results = _run_and_print(kit)
    failed = [result.name for result in results if not result.passed]
    summary = f"{len(results) - len(failed)} of {len(results)} checks pass on {platform}"
    if failed:
        summary += f"; failed: {'; '.join(failed)}"
    print(f"\n{summary}")

    if json_file:
        _write_json(json_file, platform, results)
    if failed:
        raise typer.Exit(1)


def _run_and_print(kit: Conformance) -> list[CheckResult]:
    """Print each result as it comes. If a kernel crashes the process, it was in the check after the last row."""
    width = max(len(name) for name in kit.names)
    results = []
    for result in kit.run_all():
        verdict = "pass" if result.passed else "FAIL"
        print(f"{result.name:<{width}}  {verdict}  {result.detail}".rstrip(), flush=True)
        results.append(result)
    return results


def _write_json(path: Path, platform: str, results: list[CheckResult]) -> None:
    report = {
        "platform": platform,
        "passed": all(result.passed for result in results),
        "versions": {name: version(name) for name in ("omni-core", "torch")},
        "checks": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(report, indent=2) + "\n")
