"""`omni parity`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from omni_core import ChatRequest, EmbedRequest, ImageRequest, InvalidRequestError, SetupError, VideoRequest
from omni_core.sdk import ModelArgument, check_writable, input_file, with_flags
from omni_parity.processes import check_file, in_own_process, record_to, target_settings
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text, side_by_side

_EXIT_STATUS = {"identical": 0, "rounding": 0, "differs": 1, "inconclusive": 3}
_REQUESTS = (ChatRequest, EmbedRequest, ImageRequest, VideoRequest)
_SET_BY_TARGET = ("platform", "dtype", "distributed_executor_backend", "data_parallel_size", "pipeline_parallel_size")
_NO_FLAG = ("n", "messages", "input", "chat_template_kwargs", "logit_bias", "logprobs", *_SET_BY_TARGET)

Target = Annotated[str, typer.Option(metavar="TARGET", help="PLATFORM[:INDEX][/DTYPE], such as npu:1/bfloat16.")]
Seeds = Annotated[str | None, typer.Option(help="Several seeds, such as 0,1,2.")]
Prompts = Annotated[Path | None, typer.Option(help="Prompts, as text lines or JSON Lines.")]
Budget = Annotated[str, typer.Option(help="The recording's size budget.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Write the report as JSON.")]
HtmlFile = Annotated[Path | None, typer.Option("--html", help="Write the report as one HTML file.")]
Picture = Annotated[Path | None, typer.Option("-o", "--output", help="Write the pictures side by side, as PNG.")]
Reproducers = Annotated[Path, typer.Option(help="The folder for scripts that reproduce a faulty op.")]
_REPRODUCERS = Path("parity-reproducers")


@with_flags(*_REQUESTS, omit=_NO_FLAG)
def record(
    model: ModelArgument,
    on: Target,
    output: Annotated[Path, typer.Option("-o", "--output", help="The recording.")],
    request: dict[str, Any],
    settings: dict[str, Any],
    seeds: Seeds = None,
    file: Prompts = None,
    max_size: Budget = "200MB",
) -> None:
    """Record a request on the reference, in one file."""
    check_writable(output)
    cases = _cases(request, seeds, file)
    record_to(output, model, target_settings(on, settings), cases, _bytes(max_size))
    print(f"{output}: {len(cases)} of {model} on {on}, {output.stat().st_size / 1e6:.1f} MB")


@with_flags(omit=_SET_BY_TARGET)
def check(
    recording: Annotated[Path, typer.Argument(metavar="FILE", help="A recording.")],
    on: Target,
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Option(help="Where the model is here. Default: as recorded.")] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    output: Picture = None,
    reproducers: Reproducers = _REPRODUCERS,
) -> None:
    """Check a target against a recording, and say why they differ."""
    _check_outputs(json_file, html_file, output, recording)
    _finish(check_file(recording, model, target_settings(on, settings), reproducers), json_file, html_file, output)


@with_flags(*_REQUESTS, omit=_NO_FLAG)
def run(
    model: ModelArgument,
    reference: Target,
    candidate: Target,
    request: dict[str, Any],
    settings: dict[str, Any],
    seeds: Seeds = None,
    file: Prompts = None,
    max_size: Budget = "200MB",
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    output: Picture = None,
    reproducers: Reproducers = _REPRODUCERS,
) -> None:
    """Record on one target and check on another, each in its own process."""
    _check_outputs(json_file, html_file, output, file)
    cases, budget = _cases(request, seeds, file), _bytes(max_size)
    ours, theirs = (target_settings(target, settings) for target in (reference, candidate))
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(reference, record_to, path := Path(folder, "recording"), model, ours, cases, budget)
        report = in_own_process(candidate, check_file, path, model, theirs, reproducers)
    _finish(report, json_file, html_file, output)


def _cases(fields: dict[str, Any], seeds: str | None, file: Path | None) -> list[tuple[Any, dict[str, Any]]]:
    """Each input with each seed. A bare text is whatever the model takes a text for."""
    if (seeds and "seed" in fields) or (file and "prompt" in fields):
        raise InvalidRequestError("--seeds does not go with --seed, nor --file with --prompt")
    items: list[tuple[Any, dict[str, Any]]] = [(fields.pop("prompt", None) or {}, {})]
    if file:
        with input_file(file, "messages") as inputs:
            known = {name for kind in _REQUESTS for name in kind.model_fields}
            items = [line.as_input(known) for line in inputs]
    seed_fields = [{"seed": seed} for seed in seeds.split(",")] if seeds else [{}]
    return [(item, fields | seed | own) for item, own in items for seed in seed_fields]


def _bytes(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise SetupError(f"--max-size is a size such as 200MB, not {size!r}") from None


def _check_outputs(json_file: Path | None, html_file: Path | None, picture: Path | None, source: Path | None) -> None:
    if picture and picture.suffix.lower() != ".png":
        raise SetupError(f"cannot write {picture}: end its name in .png")
    for path in filter(None, (json_file, html_file, picture)):
        check_writable(path)
        if source and path.resolve() == source.resolve():
            raise SetupError(f"cannot write {path}: it is the input")


def _finish(report: dict[str, Any], json_file: Path | None, html_file: Path | None, picture: Path | None) -> None:
    print(as_text(report))
    if html_file:
        html_file.write_text(as_html(report), encoding="utf-8")
    if picture and "pictures" in report["cases"][0]["output"]:
        side_by_side(report).save(picture)
    elif picture:
        print(f"{picture} is not written, as there are not two pictures to show")
    if json_file:
        for case in report["cases"]:
            case["output"].pop("pictures", None)
        json_file.write_text(json.dumps(report, indent=1) + "\n")
    raise typer.Exit(_EXIT_STATUS[report["verdict"]])


COMMANDS = {"run": run, "record": record, "check": check}
