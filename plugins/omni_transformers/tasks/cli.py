"""The command `omni run`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from omni_core import InvalidRequestError, Omni, Result, RunRequest
from omni_core.sdk import ModelArgument, resolve_settings, task_output_as_json, with_flags
from omni_io import OutputGuard, media_suffixes, read_file, streamed_file
from omni_transformers.cli import OutputOption
from omni_transformers.file_runs import FileFormat, Flags, Record, run_file
from omni_transformers.settings import TextSettings

_FILES_AT_ONCE = 32


@with_flags(RunRequest, omit=["input"])
def run(
    model: ModelArgument,
    request: Flags,
    settings: Flags,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Pictures, recordings, or one file of text inputs.")
    ] = None,
    text: Annotated[str | None, typer.Option("--input", help="One text, in the place of a file.")] = None,
    output: OutputOption = None,
) -> None:
    """Run a task of transformers' pipelines, and write a line of JSON for each input."""
    RunRequest(input="", **request)  # finds a bad flag before the model is loaded
    if bool(files) == (text is not None):
        raise InvalidRequestError("give either files or --input")
    if resolve_settings(settings).section(TextSettings).task is None:
        settings = {**settings, "task": "auto"}
    files = files or []
    if len(files) == 1 and files[0].suffix.lower() not in media_suffixes():
        run_file(model, files[0], output, FileFormat(RunRequest, "input", _record), request, settings)
        return

    OutputGuard(model, files, settings=settings).check(output)
    for path in files:
        if not path.is_file():
            read_file("FILE", path)  # this says why
    with Omni(model, **settings) as omni, ExitStack() as stack:
        stream = stack.enter_context(streamed_file(output)) if output else sys.stdout
        for start in range(0, len(files) or 1, _FILES_AT_ONCE):
            paths = files[start : start + _FILES_AT_ONCE]
            try:
                results = omni.run(paths or text, **request)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{paths[error.index or 0] if paths else '--input'}: {error}") from None
            for index, result in enumerate(results):
                record = {"file": str(paths[index])} if paths else {}
                warnings = {"warnings": result.warnings} if result.warnings else {}
                print(json.dumps({**record, **_record(model, result), **warnings}), file=stream, flush=True)


def _record(model: str, result: Result) -> Record:
    return {"output": task_output_as_json(result.data["output"])}
