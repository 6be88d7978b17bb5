"""The commands `omni chat`, `embed`, `rerank` and `classify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from omni_core import ChatRequest, ClassifyRequest, EmbedRequest, InvalidRequestError, Omni, Progress, RerankRequest
from omni_core.sdk import ModelArgument, describe, with_flags
from omni_io import piped_text
from omni_transformers.file_runs import CHAT_FILES, CLASSIFY_FILES, EMBEDDING_FILES, RERANK_FILES, Flags, run_file

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="Text lines, CSV or JSON; - is standard input.")]
OutputOption = Annotated[Path | None, typer.Option("-o", "--output", help="JSON Lines. Default: standard output.")]
_CHAT_FIELDS_WITHOUT_FLAGS = (
    "messages",
    "prompt",
    "chat_template_kwargs",
    "logit_bias",
    "logprobs",
    "echo",
    "prompt_logprobs",
    "return_token_ids",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)


@with_flags(ChatRequest, omit=_CHAT_FIELDS_WITHOUT_FLAGS)
def chat(
    model: ModelArgument,
    request: Flags,
    settings: Flags,
    prompt: Annotated[str | None, typer.Option(help="Answer this, and any piped text after it.")] = None,
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines, CSV or JSON.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to go with the first message.")] = None,
    output: OutputOption = None,
) -> None:
    """Answer a file of prompts, or one prompt, or else hold a conversation on standard input."""
    parsed_request = ChatRequest(**request)  # finds a bad flag before the model is loaded
    if file:
        if prompt is not None or system is not None or image:
            raise InvalidRequestError("--prompt, --image and --system do not go with --file; put them in its lines")
        run_file(model, file, output, CHAT_FILES, request, settings)
        return
    if output or parsed_request.n > 1:
        raise InvalidRequestError("-o and -n need --file")

    if prompt is not None:
        prompt = "\n\n".join(text for text in (prompt, piped_text()) if text)
    with Omni(model, **settings) as omni:
        omni.engine.expect(ChatRequest)
        conversation = _Conversation(omni, system, image or [], request)
        if prompt is None:
            conversation.answer_standard_input()
        else:
            conversation.answer(prompt)


@with_flags(EmbedRequest, omit=["input"])
def embed(
    model: ModelArgument, file: FileArgument, request: Flags, settings: Flags, output: OutputOption = None
) -> None:
    """Write a vector for each input of a file."""
    EmbedRequest(input="", **request)  # finds a bad flag before the model is loaded
    run_file(model, file, output, EMBEDDING_FILES, request, settings)


@with_flags(RerankRequest, omit=["input", "text_pair"])
def rerank(
    model: ModelArgument, file: FileArgument, request: Flags, settings: Flags, output: OutputOption = None
) -> None:
    """Write a score for each document of a file. The query is that of its line, or else --query."""
    RerankRequest(input="", **request)
    run_file(model, file, output, RERANK_FILES, request, settings)


@with_flags(ClassifyRequest, omit=["input"])
def classify(
    model: ModelArgument, file: FileArgument, request: Flags, settings: Flags, output: OutputOption = None
) -> None:
    """Write the likeliest label, and the probability of every label, for each input of a file."""
    ClassifyRequest(input="", **request)
    run_file(model, file, output, CLASSIFY_FILES, request, settings)


class _Conversation:
    """Prints a model's replies as they are generated, and remembers the messages so far."""

    def __init__(self, omni: Omni, system_message: str | None, pictures: list[Path], fields: Flags) -> None:
        self._omni = omni
        self._fields = fields
        self._pictures = [{"type": "image", "image": path} for path in pictures]  # for the next message
        self._history: list[dict[str, object]] = []
        if system_message:
            self._history.append({"role": "system", "content": system_message})

    def answer(self, text: str) -> None:
        """Print the reply to the user's next message."""
        item: object = text  # a bare text also suits a model that has no chat template
        if self._history or self._pictures:
            item = [*self._history, {"role": "user", "content": [*self._pictures, {"type": "text", "text": text}]}]
        [result] = self._omni.chat([item], on_progress=_print_piece, **self._fields)
        self._pictures = []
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
    print((progress.data or {}).get("reasoning", ""), end="", file=sys.stderr, flush=True)
    print(progress.text, end="", flush=True)
