"""The commands `omni chat` and `omni embed`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from omni_core import (
    ChatRequest,
    EmbedRequest,
    Engine,
    InvalidRequestError,
    Omni,
    Output,
    Progress,
    Request,
    Result,
    SetupError,
)
from omni_core.sdk import ModelArgument, check_writable, describe, input_file, piped_text, provenance, with_flags

Flags = dict[str, Any]  # the values that the user gave, by the name of their field or setting
Record = dict[str, object]  # part of one line of output
OutputOption = Annotated[Path | None, typer.Option("-o", "--output", help="JSON Lines. Default: standard output.")]
_CHAT_FIELDS_WITHOUT_FLAGS = ("messages", "prompt", "chat_template_kwargs", "logit_bias", "logprobs")


@with_flags(ChatRequest, omit=_CHAT_FIELDS_WITHOUT_FLAGS)
def chat(
    model: ModelArgument,
    request: Flags,
    settings: Flags,
    prompt: Annotated[str | None, typer.Option(help="Answer this, and any piped text after it.")] = None,
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines, CSV or JSON.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    output: OutputOption = None,
) -> None:
    """Answer a file of prompts, or one prompt, or else hold a conversation on standard input."""
    parsed_request = ChatRequest(**request)  # finds a bad flag before the model is loaded
    if file:
        if prompt is not None or system is not None:
            raise InvalidRequestError("--prompt and --system do not go with --file; put them in its lines")
        _run_file(model, file, output, _CHAT_FILES, request, settings)
        return
    if output or parsed_request.n > 1:
        raise InvalidRequestError("-o and -n need --file")

    if prompt is not None:
        prompt = "\n\n".join(text for text in (prompt, piped_text()) if text)
    with Omni(model, **settings) as omni:
        omni.engine.expect(ChatRequest)
        conversation = _Conversation(omni, system, request)
        if prompt is None:
            conversation.answer_standard_input()
        else:
            conversation.answer(prompt)


@with_flags(EmbedRequest, omit=["input"])
def embed(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Text lines, CSV or JSON; - is standard input.")],
    request: Flags,
    settings: Flags,
    output: OutputOption = None,
) -> None:
    """Write a vector for each input of a file."""
    EmbedRequest(input="", **request)  # finds a bad flag before the model is loaded
    _run_file(model, file, output, _EMBEDDING_FILES, request, settings)


class _Conversation:
    """Prints a model's replies as they are generated, and remembers the messages so far."""

    def __init__(self, omni: Omni, system_message: str | None, fields: Flags) -> None:
        self._omni = omni
        self._fields = fields
        self._history: list[dict[str, str]] = []
        if system_message:
            self._history.append({"role": "system", "content": system_message})

    def answer(self, text: str) -> None:
        """Print the reply to the user's next message."""
        item: object = text  # a bare text also suits a model that has no chat template
        if self._history:
            item = [*self._history, {"role": "user", "content": text}]
        [result] = self._omni.chat([item], on_progress=_print_piece, **self._fields)
        print()
        if result.digest:
            print(f"omni: digest {result.digest}", file=sys.stderr)
        for warning in result.warnings:
            print(f"omni: warning: {warning}", file=sys.stderr)
        # A model without a chat template gets no messages, and continues each line by itself.
        if isinstance(result.request, ChatRequest) and result.request.messages:
            self._history = [*result.request.messages, {"role": "assistant", "content": result.text}]

    def answer_standard_input(self) -> None:
        """Answer each line until the input ends. At a terminal, a line that is refused does not end the command."""
        is_terminal = sys.stdin.isatty()
        while True:
            try:
                text = input("> " if is_terminal else "")
            except EOFError:
                return
            if not text.strip():
                continue
            try:
                self.answer(text)
            except InvalidRequestError as error:
                if not is_terminal:
                    raise
                print(f"omni: {describe(error)}", file=sys.stderr)


def _print_piece(progress: Progress) -> None:
    print(progress.text, end="", flush=True)


@dataclass(frozen=True)
class _FileFormat:
    """How one command reads a line of its input file, and writes the result."""

    request_type: type[Request]
    list_field: str  # the field that a bare JSON list stands for
    record_of: Callable[[str, Result], Record]  # given the model's name


def _chat_record(model: str, result: Result) -> Record:
    """Describe a result. A single output's fields stand beside the seed, and several are listed under "outputs"."""
    record: Record = {"seed": result.seed}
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
        record["logprobs"] = [asdict(logprob) for logprob in output.logprobs]
    return record


def _embedding_record(model: str, result: Result) -> Record:
    # Nine digits are enough to give back the same float32.
    return {"embedding": [float(f"{value:.9g}") for value in result.embedding.tolist()], **provenance(model, result)}


_CHAT_FILES = _FileFormat(ChatRequest, "messages", _chat_record)
_EMBEDDING_FILES = _FileFormat(EmbedRequest, "input", _embedding_record)


def _run_file(
    model: str, path: Path, output: Path | None, file_format: _FileFormat, fields: Flags, settings: Flags
) -> None:
    """Validate every input of the file, then run them all, and write a line of JSON for each."""
    if output:
        check_writable(output)
        if output.exists() and path.exists() and output.samefile(path):
            raise SetupError(f"cannot write {output}: it is the input; give -o another file")

    with input_file(path, file_format.list_field) as inputs, Engine(model, **settings) as engine:
        engine.expect(file_format.request_type)
        inputs.validate(engine, fields)
        with _open_output(output) as stream:  # only now, so that a bad input leaves an older output file as it was
            for line, result in inputs.run(engine, fields):
                record: Record = {"line": line.number, **line.labels, "finish_reason": result.finish_reason}
                if result.error:
                    record["error"] = describe(result.error)
                else:
                    record.update(file_format.record_of(model, result))
                # Standard output may have any encoding, so it gets only ASCII.
                print(json.dumps(record, ensure_ascii=output is None), file=stream, flush=True)


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
    else:
        with path.open("w", encoding="utf-8") as stream:
            yield stream
