"""The routes of language models: `/v1/chat/completions` and `/v1/completions`."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field

from omni_core import ChatRequest, ImageRequest, Progress, Result, RouteOptions
from omni_server.context import RequestContext, context_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.openapi import Body, DataUrl
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.parsing.field_limits import check_text_input, split_inputs
from omni_server.protocol.replies.completions import ChatWriter, CompletionWriter, JsonObject
from omni_server.protocol.replies.json_replies import json_reply
from omni_server.protocol.replies.sse import stream_reply
from omni_server.protocol.requests.fields import Fields, rename, take_options
from omni_server.protocol.requests.text import (
    ParsedTextBody,
    StreamOptions,
    TemplateOptions,
    TokenNameOptions,
    adapt_template_options,
    parse_text_body,
)
from omni_server.routes.images import ParsedPictureBody, read_picture_chat, respond_with_picture_chat
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()
_VALUES_IN_AN_ENTRY = 5  # of a choice or a log probability, roughly


class LogprobOptions(RouteOptions):
    """A chat asks for log probabilities with two fields, where a `ChatRequest` has one."""

    logprobs: bool = Field(False, description="Give the log probability of each token.")
    top_logprobs: int = Field(0, ge=0, le=20, description="How many alternatives to give for each token.")


_CHAT_BODY = Body(
    [ChatRequest, StreamOptions, LogprobOptions, TemplateOptions, TokenNameOptions],
    omit=["prompt", "echo"],
    other_fields={
        "max_completion_tokens": Annotated[int, Field(description="Another name for max_tokens.")],
        "control_image": Annotated[DataUrl, Field(description="A base64 data URL, for a picture model.")],
    },
)
_COMPLETION_BODY = Body(
    [ChatRequest, StreamOptions, TokenNameOptions],
    omit=["messages", "chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"],
)


@router.model_route("/v1/chat/completions", _CHAT_BODY, queues=[ChatRequest, ImageRequest])
async def chat_completions(request: HttpRequest) -> Response:
    """Replies to a conversation. A picture model answers its one message with pictures."""
    parsed = await read_body(request, _read_chat)
    if isinstance(parsed, ParsedPictureBody):
        return await respond_with_picture_chat(request, parsed)
    return await _respond(request, parsed, ChatWriter)


@router.model_route("/v1/completions", _COMPLETION_BODY, queues=[ChatRequest])
async def completions(request: HttpRequest) -> Response:
    """Continues a prompt, or each of several, with no chat template."""
    parsed = await read_body(request, _read_completion, inputs_field="prompt")
    return await _respond(request, parsed, CompletionWriter)


# Reading a body


def _read_chat(service: Service, fields: Fields) -> ParsedTextBody | ParsedPictureBody:
    model = service.take_chat_model(fields, ImageRequest)
    if "messages" not in fields or "prompt" in fields:
        raise field_error("messages", "this route takes messages, and /v1/completions a prompt")
    if not issubclass(service.request_type_of(model), ChatRequest):
        return read_picture_chat(service, model, fields)

    rename(fields, "max_completion_tokens", "max_tokens")
    _adapt_logprobs(fields)
    adapt_template_options(fields)
    return parse_text_body(service, model, fields, [{}])


def _adapt_logprobs(fields: Fields) -> None:
    options = take_options(fields, LogprobOptions)
    if options.logprobs:
        fields["logprobs"] = options.top_logprobs
    elif options.top_logprobs:
        raise field_error("top_logprobs", "it needs logprobs to be true")


def _read_completion(service: Service, fields: Fields) -> ParsedTextBody:
    model = service.take_chat_model(fields)
    if "prompt" not in fields or "messages" in fields:
        raise field_error("prompt", "this route takes a prompt, and /v1/chat/completions messages")
    prompts = split_inputs("prompt", fields.pop("prompt"), service.settings.max_items)
    for prompt in prompts:
        check_text_input("prompt", prompt)
    return parse_text_body(service, model, fields, [{"prompt": prompt} for prompt in prompts])


# Replying


async def _respond(request: HttpRequest, parsed: ParsedTextBody, writer_type: type[CompletionWriter]) -> Response:
    context = context_of(request)
    context.warn(parsed.warnings)
    writer = writer_type(context, parsed)
    if parsed.max_logprobs:
        context.cleanup.enter_context(context.service.full_collections.holding(context.id, parsed.max_logprobs))

    prompt_indexes = {}  # by request id
    for index, fields in enumerate(parsed.requests):
        request_id = f"{context.id}-{index}"
        fields["request_id"] = request_id
        prompt_indexes[request_id] = index

    def chunks_of_step(step: Progress) -> Iterator[JsonObject]:
        return writer.step_chunks(prompt_indexes[step.request_id], step)

    if parsed.streams:
        return await stream_reply(request, partial(_generate, context, parsed), chunks_of_step, writer.last_chunks)

    results = await wait_for(request, _generate(context, parsed))
    outputs = [output for result in results for output in result.outputs]
    num_logprobs = parsed.logprobs_per_token * sum(len(output.logprobs) for output in outputs)
    num_logprobs += sum(1 + len(logprob.top) for output in outputs for logprob in output.prompt_logprobs)
    num_values = _VALUES_IN_AN_ENTRY * (len(outputs) + num_logprobs)
    num_values += sum(len(output.prompt_token_ids) for output in outputs)
    return await json_reply(partial(writer.whole, results), num_values, writer.convert_logprob)


async def _generate(
    context: RequestContext, parsed: ParsedTextBody, on_progress: Callable[[Progress], None] | None = None
) -> list[Result]:
    """Run a body's requests. If they make log probabilities, keep those from stalling the server."""
    if not parsed.max_logprobs:
        return await context.generate(parsed.model, parsed.requests, on_progress)
    # Cancelled work outlives its response, so the work holds the logprobs too.
    with context.service.full_collections.holding(context.id, parsed.max_logprobs):
        try:
            return await context.generate(parsed.model, parsed.requests, on_progress)
        except BaseException as error:
            await asyncio.to_thread(_free_logprobs, getattr(error, "results", None) or [])
            raise


def _free_logprobs(results: list[Result]) -> None:
    """Free the log probabilities one output at a time. Freeing all at once would hold the GIL."""
    for result in results:
        for output in result.outputs:
            output.logprobs.clear()
            output.prompt_logprobs.clear()
