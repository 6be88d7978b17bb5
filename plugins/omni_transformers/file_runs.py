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
from omni_core.sdk import describe
from omni_io import Line, OutputGuard, input_file, provenance, reply_record, streamed_file

Flags = dict[str, Any]  # the values that the user gave, by the name of their field or setting
Record = dict[str, object]  # part of one line of output


@dataclass(frozen=True)
class FileFormat:
    """How one command reads a line of its input file, and writes the result."""

    request_type: type[Request]
    list_field: str  # the field that a bare JSON list stands for
    record_of: Callable[[str, Result], Record]  # given the model's name
    check: Callable[[Line, Any], None] | None = None  # may refuse a line's request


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


def _require_query(line: Line, request: RerankRequest) -> None:
    if request.query is None:
        raise InvalidRequestError("it has no query; give it one, or use --query")


CHAT_FILES = FileFormat(ChatRequest, "messages", _chat_record)
EMBEDDING_FILES = FileFormat(EmbedRequest, "input", _embedding_record)
RERANK_FILES = FileFormat(RerankRequest, "input", _score_record, _require_query)
CLASSIFY_FILES = FileFormat(ClassifyRequest, "input", _score_record)


def run_file(
    model: str, path: Path, output: Path | None, file_format: FileFormat, fields: Flags, settings: Flags
) -> None:
    """Validate every input of the file, then run them all, and write a line of JSON for each."""
    guard = OutputGuard(model, path, settings=settings)
    with input_file(path, file_format.list_field) as inputs, ExitStack() as stack:
        guard.check(output)
        engine = stack.enter_context(Engine(model, **settings))
        engine.expect(file_format.request_type)
        inputs.validate(engine, fields, guard, file_format.check)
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
