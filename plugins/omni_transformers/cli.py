"""`omni chat` and `omni embed`."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core import ChatRequest, EmbedRequest, Engine, InvalidRequestError, Omni, Result, SetupError
from omni_core.sdk import ModelArgument, check_writable, describe, input_file, piped_text, with_flags

Destination = Annotated[Path | None, typer.Option("-o", "--output", help="JSON Lines. Default: standard output.")]
_JSON_ONLY = ("messages", "prompt", "chat_template_kwargs", "logit_bias", "logprobs")


@with_flags(ChatRequest, omit=_JSON_ONLY)
def chat(
    model: ModelArgument,
    request: dict[str, Any],
    settings: dict[str, Any],
    prompt: Annotated[str | None, typer.Option(help="Answer this, and any piped text after it.")] = None,
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines, CSV or JSON.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    output: Destination = None,
) -> None:
    wanted = ChatRequest(**request)
    if file:
        if prompt is not None or system is not None:
            raise InvalidRequestError("--prompt and --system do not go with --file; put them in its lines")
        return _run_file(model, file, output, ChatRequest, "messages", request, settings, _replies)
    if output or wanted.n > 1:
        raise InvalidRequestError("-o and -n need --file")
    if prompt is not None:
        prompt = "\n\n".join(filter(None, [prompt, piped_text()]))
    with Omni(model, **settings) as omni:
        omni.engine.expect(ChatRequest)
        _converse(omni, prompt, [{"role": "system", "content": system}] if system else [], request)


@with_flags(EmbedRequest, omit=["input"])
def embed(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Text lines, CSV or JSON; - is standard input.")],
    request: dict[str, Any],
    settings: dict[str, Any],
    output: Destination = None,
) -> None:
    EmbedRequest(input="", **request)
    _run_file(model, file, output, EmbedRequest, "input", request, settings, _vector)


def _converse(omni: Omni, prompt: str | None, history: list[dict[str, str]], fields: dict[str, Any]) -> None:
    def answer(text: str) -> None:
        conversation = [*history, {"role": "user", "content": text}] if history else text
        [result] = omni.chat([conversation], on_progress=lambda step: print(step.text, end="", flush=True), **fields)
        print()
        for warning in result.warnings:
            print(f"omni: warning: {warning}", file=sys.stderr)
        if messages := getattr(result.request, "messages", None):  # a base model continues each line by itself
            history[:] = [*messages, {"role": "assistant", "content": result.text}]

    if prompt is not None:
        return answer(prompt)
    interactive = sys.stdin.isatty()
    while True:
        try:
            if (text := input("> " if interactive else "")).strip():
                answer(text)
        except EOFError:
            return
        except InvalidRequestError as error:
            if not interactive:
                raise
            print(f"omni: {describe(error)}", file=sys.stderr)


def _replies(result: Result) -> dict[str, Any]:
    outputs: list[dict[str, Any]] = [
        {"text": output.text, "finish_reason": output.finish_reason, "token_ids": output.token_ids}
        | ({"logprobs": [asdict(logprob) for logprob in output.logprobs]} if output.logprobs else {})
        for output in result.outputs
    ]
    record: dict[str, Any] = outputs[0] if len(outputs) == 1 else {"outputs": outputs}
    if result.warnings:
        record["warnings"] = result.warnings
    return {"seed": result.seed, **record}


def _vector(result: Result) -> dict[str, Any]:
    return {"embedding": [float(f"{value:.9g}") for value in result.embedding.tolist()]}  # all of a float32's digits


def _run_file(
    model: str,
    path: Path,
    output: Path | None,
    kind: type,
    list_field: str,
    fields: dict[str, Any],
    settings: dict[str, Any],
    record: Callable[[Result], dict[str, Any]],
) -> None:
    if output:
        check_writable(output)
        if output.exists() and path.exists() and output.samefile(path):
            raise SetupError(f"cannot write {output}: it is the input")
    with input_file(path, list_field) as inputs, Engine(model, **settings) as engine:
        engine.expect(kind)
        inputs.validate(engine, fields)
        with output.open("w", encoding="utf-8") if output else nullcontext(sys.stdout) as sink:
            for line, result in inputs.run(engine, fields):
                body = {"error": describe(result.error)} if result.error else record(result)
                entry = {"line": line.number, **line.labels, "finish_reason": result.finish_reason, **body}
                print(json.dumps(entry, ensure_ascii=not output), file=sink, flush=True)
