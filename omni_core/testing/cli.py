"""`omni conformance`."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core.errors import SetupError
from omni_core.sdk.flags import check_writable, with_flags
from omni_core.testing.kit import Conformance


@with_flags(omit=("platform", "dtype"))
def conformance(
    platform: Annotated[str, typer.Option(metavar="NAME[:INDEX]", help="The platform to check.")],
    settings: dict[str, Any],
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results as JSON too.")] = None,
) -> None:
    if json_file:
        check_writable(json_file)
    kit, results = Conformance(platform, **settings), []
    if reason := kit.why_unusable():
        raise SetupError(reason)
    width = max(map(len, kit.names))
    for result in kit.run_all():  # a row at a time, so that a kernel that crashes the process is the next one
        print(f"{result.name:<{width}}  {'pass' if result.passed else 'FAIL'}  {result.detail}".rstrip(), flush=True)
        results.append(result)
    failed = [result.name for result in results if not result.passed]
    summary = f"{len(results) - len(failed)} of {len(results)} checks pass on {platform}"
    print(f"\n{summary}; failed: {'; '.join(failed)}" if failed else f"\n{summary}")
    if json_file:
        versions = {name: version(name) for name in ("omni-core", "torch")}
        report = {"platform": platform, "passed": not failed, "versions": versions, "checks": [*map(asdict, results)]}
        json_file.write_text(json.dumps(report, indent=2) + "\n")
    raise typer.Exit(bool(failed))
