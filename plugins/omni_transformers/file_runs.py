"""Runs a file of inputs for a command, and writes a line of JSON for each."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from omni_core import (
    ChatRequest,
    ClassifyRequest,
    EmbedRequest,
    Engine,
    InvalidRequestError,
    Output,
    Request,
    RerankRequest,
    Result,
    SetupError,
)
from omni_core.sdk import InputFile, check_writable, describe, input_file, provenance

Flags = dict[str, Any]  # the values that the user gave, by the name of their field or setting
Record = dict[str, object]  # part of one line of output


@dataclass(frozen=True)
class FileFormat:
    """How one command reads a line of its input file, and writes the result."""

    request_type: type[Request]
    list_field: str  # the field that a bare JSON list stands for
    record_of: Callable[[str, Result], Record]  # given the model's name
    required_field: str | None = None  # each line needs it, unless a flag gives it


def _chat_record(model: str, result: Result) -> Record:
    """Describe a result. A single output's fields stand beside the seed, and several are listed under "outputs"."""
    record: Record = {"seed": result.seed, "generator_device": result.generator_device}
    if len(result.outputs) == 1:
        record.update(_output_record(result.outputs[0]) | provenance(model, result))
    else:
        record["outputs"] = [
            _output_record(output) | provenance(model, result, index) for index, output in enumerate(result.outputs)
        ]
    if result.warnings:
        record["warnings"] = result.warnings
    return record


def _output_record(output: Output) -> Record:
    record: Record = {"text": output.text, "finish_reason": output.finish_reason, "token_ids": output.token_ids}
    if output.logprobs:
        entries = [asdict(logprob) for logprob in output.logprobs]
        if math.isnan(entries[0]["logprob"]):  # the first token of an echo has none, and JSON has no NaN
            entries[0]["logprob"] = None
        record["logprobs"] = entries
    if output.reasoning:
        record["reasoning"] = output.reasoning
    if output.tool_calls:
        record["tool_calls"] = [asdict(call) for call in output.tool_calls]
    return record


def _embedding_record(model: str, result: Result) -> Record:
    # Nine digits are enough to give back the same float32.
    return {"embedding": [float(f"{value:.9g}") for value in result.embedding.tolist()], **provenance(model, result)}


def _score_record(model: str, result: Result) -> Record:
    record: Record = {name: np.asarray(value).tolist() for name, value in result.data.items()}
    return record | provenance(model, result)


CHAT_FILES = FileFormat(ChatRequest, "messages", _chat_record)
EMBEDDING_FILES = FileFormat(EmbedRequest, "input", _embedding_record)
RERANK_FILES = FileFormat(RerankRequest, "input", _score_record, required_field="query")
CLASSIFY_FILES = FileFormat(ClassifyRequest, "input", _score_record)


def run_file(
    model: str, path: Path, output: Path | None, file_format: FileFormat, fields: Flags, settings: Flags
) -> None:
    """Validate every input of the file, then run them all, and write a line of JSON for each."""
    if output:
        check_output(output, path)

    with input_file(path, file_format.list_field) as inputs, Engine(model, **settings) as engine:
        engine.expect(file_format.request_type)
        inputs.validate(engine, fields)
        if file_format.required_field and file_format.required_field not in fields:
            _require_field(inputs, file_format.required_field, path)
        with _open_output(output) as stream:  # only now, so that a bad input leaves an older output file as it was
            for line, result in inputs.run(engine, fields):
                record: Record = {"line": line.number, **line.labels, "finish_reason": result.finish_reason}
                if result.error:
                    record["error"] = describe(result.error)
                else:
                    record.update(file_format.record_of(model, result))
                # Standard output may have any encoding, so it gets only ASCII.
                print(json.dumps(record, ensure_ascii=output is None), file=stream, flush=True)


def _require_field(inputs: InputFile, name: str, path: Path) -> None:
    for line in inputs:
        if name not in (line.item if isinstance(line.item, dict) else line.columns):
            raise InvalidRequestError(
                f"{path}, {line.unit} {line.number}: it has no {name}; give it one, or use --{name}"
            )


def check_output(output: Path, source: Path) -> None:
    """Raise `SetupError` unless the output can be written, and is not the input."""
    check_writable(output)
    if output.exists() and source.exists() and output.samefile(source):
        raise SetupError(f"cannot write {output}: it is the input; give -o another file")


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
    else:
        with path.open("w", encoding="utf-8") as stream:
            yield stream
