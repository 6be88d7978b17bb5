"""The commands `omni parity record`, `check`, `run` and `sweep`."""

import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console

from omni_core import InvalidRequestError, OmniError, SetupError
from omni_core.sdk import ModelArgument, describe, resolve_settings, with_flags
from omni_io import OutputGuard, write_text_file, written_aside
from omni_parity.budget import parse_budget
from omni_parity.cases import built_in_request_types, cases_from_flags, field_names, plugin_request_types
from omni_parity.processes import (
    SET_BY_TARGET,
    GivenSettings,
    check_file,
    in_own_process,
    record_to_file,
    target_settings,
)
from omni_parity.report.ci import as_junit, as_markdown
from omni_parity.report.html import as_html
from omni_parity.report.picture import side_by_side
from omni_parity.report.schema import Report
from omni_parity.report.text import as_text
from omni_parity.sweep import report as sweep_report
from omni_parity.sweep.procedure import run_sweep

_EXIT_STATUS = {"identical": 0, "rounding": 0, "differs": 1, "inconclusive": 3}
_COULD_NOT_FINISH = 4
_DEFAULT_BUDGET = "200MB"
_DEFAULT_REPRODUCERS = Path("parity-reproducers")

# These fields of the built-in kinds come from --prompt or --file, or make no sense as flags.
_FIELDS_WITHOUT_FLAGS = {"messages", "input", "chat_template_kwargs", "logit_bias", "logprobs", "tools", "tool_choice"}
_FIELDS_WITHOUT_FLAGS |= {"prompt_logprobs", "return_token_ids"}
# The commands use these names themselves. A request field of such a name can be given in the JSON Lines of --file.
_RESERVED_NAMES = {
    *("model", "on", "reference", "candidate", "request", "settings", "seeds", "file", "max_size", "steps", "n"),
    *("output", "json", "json_file", "html", "html_file", "reproducers", "budget", "rounds", "help"),
    *("junit", "markdown"),
}

_TARGET_HELP = "PLATFORM[:INDEX][/DTYPE][,SETTING=VALUE...], such as npu:1/bfloat16 or cpu,tuned=false."
TargetOption = Annotated[str, typer.Option(metavar="TARGET", help=_TARGET_HELP)]
Seeds = Annotated[str | None, typer.Option(help="Several seeds, such as 0,1,2.")]
Prompts = Annotated[Path | None, typer.Option(help="Prompts, as text lines or JSON Lines.")]
MaxSize = Annotated[str, typer.Option(help="The recording's size budget.")]
Budget = Annotated[str | None, typer.Option(help="How far a candidate may be off, such as kl=0.003 or psnr=30.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Write the report as JSON.")]
HtmlFile = Annotated[Path | None, typer.Option("--html", help="Write the report as one HTML file.")]
JunitFile = Annotated[Path | None, typer.Option(help="Write a test for each case, as JUnit XML.")]
MarkdownFile = Annotated[Path | None, typer.Option(help="Write a summary in Markdown.")]
Picture = Annotated[Path | None, typer.Option("-o", "--output", help="Write the pictures side by side, as PNG.")]
Reproducers = Annotated[Path, typer.Option(help="The folder for scripts that reproduce a faulty op.")]


def record(
    model: ModelArgument,
    on: TargetOption,
    output: Annotated[Path, typer.Option("-o", "--output", help="The recording.")],
    request: dict[str, object],
    settings: dict[str, object],
    seeds: Seeds = None,
    file: Prompts = None,
    max_size: MaxSize = _DEFAULT_BUDGET,
) -> None:
    """Record a request on the reference, in one file."""
    cases = cases_from_flags(request, seeds, file)
    target = target_settings(on, settings)
    _guard([target], model, file, cases).check(output)
    record_to_file(output, model, target, cases, _parse_size(max_size))
    print(f"{output}: {len(cases)} of {model} on {on}, {output.stat().st_size / 1e6:.1f} MB")


def check(
    recording: Annotated[Path, typer.Argument(metavar="FILE", help="A recording.")],
    on: TargetOption,
    settings: dict[str, object],
    model: Annotated[str | None, typer.Option(help="Where the model is here. Default: as recorded.")] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    output: Picture = None,
    reproducers: Reproducers = _DEFAULT_REPRODUCERS,
    budget: Budget = None,
) -> None:
    """Check a target against a recording, and say why they differ."""
    files = _ReportFiles(json_file, html_file, output, junit, markdown)
    target = target_settings(on, settings)

    def protect(*named_in_recording: object) -> None:
        files.check(_guard([target], recording, model, named_in_recording))

    report = check_file(recording, model, target, reproducers, parse_budget(budget), protect)
    _show_and_exit(report, files)


def run(
    model: ModelArgument,
    reference: TargetOption,
    candidate: TargetOption,
    request: dict[str, object],
    settings: dict[str, object],
    seeds: Seeds = None,
    file: Prompts = None,
    max_size: MaxSize = _DEFAULT_BUDGET,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    output: Picture = None,
    reproducers: Reproducers = _DEFAULT_REPRODUCERS,
    budget: Budget = None,
) -> None:
    """Record on one target and check on another, each in its own process."""
    files = _ReportFiles(json_file, html_file, output, junit, markdown)
    cases = cases_from_flags(request, seeds, file)
    size = _parse_size(max_size)
    limits = parse_budget(budget)
    reference_settings = target_settings(reference, settings)
    candidate_settings = target_settings(candidate, settings)
    files.check(_guard([reference_settings, candidate_settings], model, file, cases))
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "recording")
        in_own_process(reference, partial(record_to_file, recording, model, reference_settings, cases, size))
        work = partial(check_file, recording, model, candidate_settings, reproducers, limits)
        report = in_own_process(candidate, work)
    _show_and_exit(report, files)


def sweep(
    model: ModelArgument,
    request: dict[str, object],
    settings: dict[str, object],
    reference: TargetOption = "auto",
    candidate: Annotated[
        list[str] | None, typer.Option(metavar="TARGET", help="May be repeated. Default: a few presets.")
    ] = None,
    budget: Budget = None,
    seeds: Seeds = None,
    file: Prompts = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often to time each target.")] = 3,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
) -> None:
    """Measure the speed, memory and accuracy of several targets, and name the fastest that fits a budget."""
    cases = cases_from_flags(request, seeds, file)
    targets = [target_settings(target, settings) for target in (reference, *(candidate or ()))]
    _ReportFiles(json_file, html_file, None).check(_guard(targets, model, file, cases))
    result = run_sweep(model, reference, candidate or [], settings, cases, parse_budget(budget), rounds)
    Console(width=None if sys.stdout.isatty() else 160).print(sweep_report.as_table(result))
    print("\n".join(["", *sweep_report.conclusions(result)]))
    if json_file:
        write_text_file(json_file, result.as_json())
    if html_file:
        write_text_file(html_file, sweep_report.as_html(result))
    if all(row.failure for row in result.rows if row.role == "candidate"):
        raise typer.Exit(_COULD_NOT_FINISH)


def _guard(targets: list[GivenSettings], *inputs: object) -> OutputGuard:
    """A guard of the inputs, and of each file that a target's settings name, such as an adapter."""
    settings = [{name: value for name, value in target.items() if name != "name_suffix"} for target in targets]
    return OutputGuard(*inputs, [resolve_settings(each).all_values() for each in settings], settings={})


def _parse_size(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise SetupError(f"--max-size is a size such as 200MB, not {size!r}") from None


@dataclass(frozen=True)
class _ReportFiles:
    """The files to which the user wants the report written."""

    json: Path | None
    html: Path | None
    picture: Path | None
    junit: Path | None = None
    markdown: Path | None = None

    def check(self, guard: OutputGuard) -> None:
        if self.picture and self.picture.suffix.lower() != ".png":
            raise SetupError(f"cannot write {self.picture}: end its name in .png")
        for path in filter(None, (self.json, self.html, self.picture, self.junit, self.markdown)):
            guard.check(path)

    def write(self, report: Report) -> None:
        if self.json:
            write_text_file(self.json, report.as_json())
        if self.html:
            write_text_file(self.html, as_html(report))
        if self.junit:
            write_text_file(self.junit, as_junit(report))
        if self.markdown:
            write_text_file(self.markdown, as_markdown(report))
        if self.picture:
            sheet = side_by_side(report)
            if sheet:
                with written_aside(self.picture) as draft:
                    sheet.save(draft)
            else:
                print(f"{self.picture} is not written, as there are not two pictures to show")


def _show_and_exit(report: Report, files: _ReportFiles) -> NoReturn:
    print(as_text(report))
    files.write(report)
    raise typer.Exit(_EXIT_STATUS[report.verdict])


def _never_exits_as_differs(command: Callable[..., None]) -> Callable[..., None]:
    """Give a failure an exit status of its own. Python's and omni's is 1, which here means that the results differ."""

    @wraps(command)
    def run_command(**arguments: object) -> None:
        try:
            command(**arguments)
        except (typer.Exit, SetupError, InvalidRequestError):
            raise
        except (Exception, SystemExit) as error:
            if not isinstance(error, OmniError | OSError):
                traceback.print_exc()
            print(f"omni: parity could not finish: {describe(error)}", file=sys.stderr)
            raise typer.Exit(_COULD_NOT_FINISH) from None

    return run_command


def _make_commands() -> dict[str, Callable[..., None]]:
    """The commands, with a flag for each setting and for each field of the installed kinds of request."""
    plugin_requests = plugin_request_types()
    without_flags = SET_BY_TARGET | _RESERVED_NAMES | (_FIELDS_WITHOUT_FLAGS - field_names(plugin_requests))
    # Where two kinds have a field of the same name, the later one shapes the flag. So the built-in kinds come last.
    with_request_flags = with_flags(*plugin_requests, *built_in_request_types(), omit=without_flags)
    return {
        "run": _never_exits_as_differs(with_request_flags(run)),
        "record": _never_exits_as_differs(with_request_flags(record)),
        "sweep": _never_exits_as_differs(with_request_flags(sweep)),
        "check": _never_exits_as_differs(with_flags(omit=SET_BY_TARGET)(check)),
    }


def __getattr__(name: str) -> dict[str, Callable[..., None]]:
    """Make `COMMANDS` when `omni` asks for it, since its flags depend on the plugins that are installed by then."""
    if name != "COMMANDS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _make_commands()
