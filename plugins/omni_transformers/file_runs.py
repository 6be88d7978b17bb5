"""Runs a file of inputs for a command, and writes a line of JSON for each."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from omni_core import (
    ChatRequest,
    ClassifyRequest,
    EmbedRequest,
    Engine,
    InvalidRequestError,
    Request,
    RerankRequest,
    Result,
)
from omni_core.sdk import InputFile, OutputGuard, describe, input_file, provenance, reply_record, streamed_file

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
        record.update(reply_record(result.outputs[0]) | provenance(model, result))
    else:
        record["outputs"] = [
            reply_record(output) | provenance(model, result, index) for index, output in enumerate(result.outputs)
        ]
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
    guard = OutputGuard(model, path, settings=settings)
    with input_file(path, file_format.list_field) as inputs, ExitStack() as stack:
        if file_format.request_type is ChatRequest:  # its messages may name pictures
            for line in inputs:
                guard.add_inputs(line.item if isinstance(line.item, dict) else None)
        guard.check(output)
        engine = stack.enter_context(Engine(model, **settings))
        engine.expect(file_format.request_type)
        inputs.validate(engine, fields)
        if file_format.required_field and file_format.required_field not in fields:
            _require_field(inputs, file_format.required_field, path)
        # Only now, so that a bad input leaves no output file.
        stream = stack.enter_context(streamed_file(output)) if output else sys.stdout
        for line, result in inputs.run(engine, fields):
            record: Record = {"line": line.number, **line.labels, "finish_reason": result.finish_reason}
            if result.error:
                record["error"] = describe(result.error)
            else:
                record.update(file_format.record_of(model, result))
            if result.warnings:
                record["warnings"] = result.warnings
            # Standard output may have any encoding, so it gets only ASCII.
            print(json.dumps(record, ensure_ascii=output is None), file=stream, flush=True)


def _require_field(inputs: InputFile, name: str, path: Path) -> None:
    for line in inputs:
        if name not in (line.item if isinstance(line.item, dict) else line.columns):
            raise InvalidRequestError(
                f"{path}, {line.unit} {line.number}: it has no {name}; give it one, or use --{name}"
            )
