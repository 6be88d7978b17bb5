"""`omni parity`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core import ImageRequest, SetupError
from omni_core.cli_support import Model, check_writable, with_flags
from omni_parity._compare import compare
from omni_parity._report import as_text, side_by_side
from omni_parity._sides import run_side, target_settings

_EXIT_STATUS = {"identical": 0, "rounding": 0, "differs": 1, "inconclusive": 3}
Target = Annotated[str, typer.Option(metavar="TARGET", help="PLATFORM[:INDEX][/DTYPE], such as npu:1/bfloat16.")]


@with_flags(ImageRequest, omit=("n", "platform", "dtype", "distributed_executor_backend"))
def run(
    model: Model,
    reference: Target,
    candidate: Target,
    request: dict[str, Any],
    settings: dict[str, Any],
    output: Annotated[Path, typer.Option("-o", "--output", help="The side-by-side picture.")] = Path("parity.png"),
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the report as JSON too.")] = None,
) -> None:
    """Run one request on two targets, and report where they part."""
    ImageRequest(**request)
    if output.suffix.lower() != ".png":
        raise SetupError(f"cannot write {output}: end its name in .png")
    for path in filter(None, (output, json_file)):
        check_writable(path)
    ours, theirs = (target_settings(target, settings) for target in (reference, candidate))
    [guide] = run_side(reference, model, ours, request)
    free, forced = run_side(candidate, model, theirs, {**request, "seed": guide.seed}, guide)
    report = {**compare(guide, free, forced), "model": model, "reference": reference, "candidate": candidate}
    side_by_side(guide.picture, free.picture, (reference, candidate)).save(output)
    if json_file:
        json_file.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{as_text(report)}\nside by side: {output}")
    raise typer.Exit(_EXIT_STATUS[report["verdict"]])


COMMANDS = {"run": run}
