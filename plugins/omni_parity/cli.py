"""The commands `omni parity record`, `check`, `run` and `sweep`."""

import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console

from omni_core import InvalidRequestError, OmniError, SetupError
from omni_core.sdk import ModelArgument, choose_platform, describe, resolve_settings, with_flags
from omni_io import OutputGuard, write_text_file, written_aside
from omni_parity.budget import parse_budget
from omni_parity.cases import (
    USUAL_NUM_EXAMINED,
    Case,
    built_in_request_types,
    cases_from_flags,
    field_names,
    plugin_request_types,
    prompt_files,
)
from omni_parity.local_paths import without_folders
from omni_parity.processes import (
    SET_BY_TARGET,
    GivenSettings,
    RecordingPlan,
    check_file,
    check_file_against_server,
    in_own_process,
    record_to_file,
    target_settings,
)
from omni_parity.prompt_sets import parse_names
from omni_parity.remote.client import Server, is_url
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
    *("junit", "markdown", "prompt_set", "examine", "baseline"),
}

_TARGET_HELP = "PLATFORM[:INDEX][/DTYPE][,SETTING=VALUE...], such as npu:1/bfloat16 or cpu,tuned=false."
TargetOption = Annotated[str, typer.Option(metavar="TARGET", help=_TARGET_HELP)]
Seeds = Annotated[str | None, typer.Option(help="Several seeds, such as 0,1,2.")]
CandidateOption = Annotated[str, typer.Option(metavar="TARGET", help=f"{_TARGET_HELP} Or a server's URL[,model=NAME].")]
Prompts = Annotated[Path | None, typer.Option(help="Prompts, as text lines, JSON Lines, or a folder of text files.")]
PromptSets = Annotated[str | None, typer.Option(help="Built-in prompts: all, or some of basic,long,scripts,sizes.")]
Examine = Annotated[
    int | None, typer.Option(min=1, help="Cases to check op by op, besides any that stand out. Default: 2.")
]
BaselineDtype = Annotated[
    Literal["bfloat16", "float16", "none"] | None, typer.Option(help="Run a set on the reference in this dtype too.")
]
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
    prompt_set: PromptSets = None,
    max_size: MaxSize = _DEFAULT_BUDGET,
    examine: Examine = None,
    baseline: BaselineDtype = None,
) -> None:
    """Record a request on the reference, in one file."""
    cases = cases_from_flags(request, seeds, file, parse_names(prompt_set))
    plan = _plan(cases, max_size, examine, baseline, usual_baseline="bfloat16")
    target = target_settings(on, settings)
    _guard([target], model, _input_files(file), cases).check(output)
    num_cases = record_to_file(output, model, target, plan)
    print(f"{output}: {num_cases} of {model} on {on}, {output.stat().st_size / 1e6:.1f} MB")


def check(
    recording: Annotated[Path, typer.Argument(metavar="FILE", help="A recording.")],
    on: CandidateOption,
    settings: dict[str, object],
    model: Annotated[str | None, typer.Option(help="Where the model is here. Default: as recorded.")] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    output: Picture = None,
    reproducers: Reproducers = _DEFAULT_REPRODUCERS,
    budget: Budget = None,
    examine: Examine = None,
) -> None:
    """Check a target or a server against a recording, and say why they differ."""
    files = _ReportFiles(json_file, html_file, output, junit, markdown)
    if is_url(on):
        server = _server(on, {**settings, "examine": examine})
        server.model = model or server.model
        files.check(_guard([], recording))
        _show_and_exit(check_file_against_server(recording, server, parse_budget(budget)), files)
    target = target_settings(on, settings)

    def protect(*named_in_recording: object) -> None:
        files.check(_guard([target], recording, model, named_in_recording))

    limits = parse_budget(budget)
    report = check_file(recording, model, target, reproducers, limits, examine or USUAL_NUM_EXAMINED, protect)
    _show_and_exit(report, files)


def run(
    model: ModelArgument,
    reference: TargetOption,
    candidate: CandidateOption,
    request: dict[str, object],
    settings: dict[str, object],
    seeds: Seeds = None,
    file: Prompts = None,
    prompt_set: PromptSets = None,
    max_size: MaxSize = _DEFAULT_BUDGET,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    output: Picture = None,
    reproducers: Reproducers = _DEFAULT_REPRODUCERS,
    budget: Budget = None,
    examine: Examine = None,
    baseline: BaselineDtype = None,
) -> None:
    """Record on one target and check another or a server, each in its own process."""
    files = _ReportFiles(json_file, html_file, output, junit, markdown)
    cases = cases_from_flags(request, seeds, file, parse_names(prompt_set))
    limits = parse_budget(budget)
    targets = [target_settings(reference, settings)]
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "recording")
        if is_url(candidate):
            server = _server(candidate, {"examine": examine})
            server.choose_model(without_folders(model))  # now, and not after the whole recording
            plan = replace(_plan(cases, max_size, 1, baseline, "bfloat16"), tries_other_streams=True)
            work = partial(check_file_against_server, recording, server, limits)
        else:
            targets.append(target_settings(candidate, settings))
            plan = _plan(cases, max_size, examine, baseline, _usual_baseline(*targets))
            work = partial(check_file, recording, model, targets[1], reproducers, limits, plan.num_examined)
        files.check(_guard(targets, model, _input_files(file), cases))
        in_own_process(reference, partial(record_to_file, recording, model, targets[0], plan))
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
    _ReportFiles(json_file, html_file, None).check(_guard(targets, model, _input_files(file), cases))
    result = run_sweep(model, reference, candidate or [], settings, cases, parse_budget(budget), rounds)
    Console(width=None if sys.stdout.isatty() else 160).print(sweep_report.as_table(result))
    print("\n".join(["", *sweep_report.conclusions(result)]))
    if json_file:
        write_text_file(json_file, result.as_json())
    if html_file:
        write_text_file(html_file, sweep_report.as_html(result))
    if all(row.failure for row in result.rows if row.role == "candidate"):
        raise typer.Exit(_COULD_NOT_FINISH)


def _plan(
    cases: list[Case], max_size: str, examine: int | None, baseline: str | None, usual_baseline: str
) -> RecordingPlan:
    """Unless it is asked for, only a set of cases gets a baseline."""
    is_set = len(cases) > 1 or bool(cases[0].prompt_set)
    dtype = baseline or (usual_baseline if is_set else "none")
    return RecordingPlan(
        cases, _parse_size(max_size), examine or USUAL_NUM_EXAMINED, None if dtype == "none" else dtype
    )


def _usual_baseline(reference: GivenSettings, candidate: GivenSettings) -> str:
    """The candidate's dtype, unless it is float32 or the baseline would be the candidate itself."""
    dtype = candidate.get("dtype", "auto")
    is_same_device = {**reference, "dtype": dtype} == {**candidate, "dtype": dtype}
    if dtype == "auto" and not choose_platform(candidate["platform"])[0].is_host:
        dtype = "bfloat16"
    return "none" if is_same_device or dtype not in ("bfloat16", "float16") else dtype


def _server(target: str, flags: dict[str, object]) -> Server:
    for name in [name for name, value in flags.items() if value is not None]:
        raise SetupError(f"--{name.replace('_', '-')} cannot be applied to a server; leave it out")
    return Server(target)


def _input_files(file: Path | None) -> object:
    return prompt_files(file) if file and file.is_dir() else file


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
