"""The routes of language models: `/v1/chat/completions` and `/v1/completions`."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field

from omni_core import ChatRequest, ImageRequest, Progress, Result, RouteOptions
from omni_core.sdk import fresh_seed
from omni_server.context import context_of, wait_for
from omni_server.errors import attributing_to_fields, field_error
from omni_server.protocol.bodies import read_body
from omni_server.protocol.completions import ChatWriter, CompletionWriter, JsonObject
from omni_server.protocol.field_limits import check_field, check_text_input, split_inputs
from omni_server.protocol.fields import Fields, adapt_noise, drop_unsupported, rename, take_options
from omni_server.protocol.json_parser import parse_object
from omni_server.protocol.openapi import Body, DataUrl
from omni_server.protocol.replies import json_reply
from omni_server.protocol.sse import stream_reply
from omni_server.routes.images import PictureOrder, read_picture_chat, respond_with_picture_chat
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()
_UNSUPPORTED = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
}
_SIZE_FIELDS = ("seed", "n", "max_tokens", "logprobs")  # those that the server itself must know before the reply
_COMPLETION_TOKENS = 16  # OpenAI's default for `/v1/completions`
_LONG_REPLY_TOKENS = 4096  # a guess, for a chat that gives no max_tokens
_MANY_LOGPROBS = 100_000  # the garbage collector takes about 0.05 s to visit them
_VALUES_IN_AN_ENTRY = 5  # of a choice or a log probability, roughly


class StreamOptions(RouteOptions):
    stream: bool = Field(False, description="Send the reply as server-sent events.")
    stream_options: dict[str, bool] = Field({}, description="With include_usage, the stream ends with the usage.")


class LogprobOptions(RouteOptions):
    """A chat asks for log probabilities with two fields, where a `ChatRequest` has one."""

    logprobs: bool = Field(False, description="Give the log probability of each token.")
    top_logprobs: int = Field(0, ge=0, le=20, description="How many alternatives to give for each token.")


class TemplateOptions(RouteOptions):
    """Arguments of the chat template that vLLM's clients send beside `chat_template_kwargs`."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


@dataclass(frozen=True)
class _TextOrder:
    """What a body asks of a language model."""

    model: str
    requests: list[Fields]  # one for each prompt
    seed: int
    n: int
    streams: bool
    include_usage: bool
    logprobs_per_token: int  # alternatives included
    max_logprobs: int  # in the whole reply


_CHAT_BODY = Body(
    [ChatRequest, StreamOptions, LogprobOptions, TemplateOptions],
    omit=["prompt"],
    other_fields={
        "max_completion_tokens": Annotated[int, Field(description="Another name for max_tokens.")],
        "control_image": Annotated[DataUrl, Field(description="A base64 data URL, for a picture model.")],
    },
)
_COMPLETION_BODY = Body([ChatRequest, StreamOptions], omit=["messages", "chat_template_kwargs"])


@router.model_route("/v1/chat/completions", _CHAT_BODY, queues=[ChatRequest, ImageRequest])
async def chat_completions(request: HttpRequest) -> Response:
    """Replies to a conversation. A picture model answers its one message with pictures."""
    order = await read_body(request, _read_chat)
    if isinstance(order, PictureOrder):
        return await respond_with_picture_chat(request, order)
    return await _respond(request, order, ChatWriter)


@router.model_route("/v1/completions", _COMPLETION_BODY, queues=[ChatRequest])
async def completions(request: HttpRequest) -> Response:
    """Continues a prompt, or each of several, with no chat template."""
    order = await read_body(request, _read_completion, inputs_field="prompt")
    return await _respond(request, order, CompletionWriter)


# Reading a body


def _read_chat(service: Service, fields: Fields) -> _TextOrder | PictureOrder:
    model = service.choose_model(fields.pop("model", None), ChatRequest, ImageRequest)
    if "messages" not in fields or "prompt" in fields:
        raise field_error("messages", "this route takes messages, and /v1/completions a prompt")
    if not issubclass(service.request_type_of(model), ChatRequest):
        return read_picture_chat(service, model, fields)

    rename(fields, "max_completion_tokens", "max_tokens")
    _adapt_logprobs(fields)
    _adapt_template_options(fields)
    return _read_text_order(service, model, fields, [{}])


def _adapt_logprobs(fields: Fields) -> None:
    options = take_options(fields, LogprobOptions)
    if options.logprobs:
        fields["logprobs"] = options.top_logprobs
    elif options.top_logprobs:
        raise field_error("top_logprobs", "it needs logprobs to be true")


def _adapt_template_options(fields: Fields) -> None:
    given = take_options(fields, TemplateOptions).model_dump(exclude_none=True)
    if given:
        arguments = parse_object("chat_template_kwargs", fields.get("chat_template_kwargs", {}))
        check_field("chat_template_kwargs", arguments)
        fields["chat_template_kwargs"] = arguments | given


def _read_completion(service: Service, fields: Fields) -> _TextOrder:
    model = service.choose_model(fields.pop("model", None), ChatRequest)
    if "prompt" not in fields or "messages" in fields:
        raise field_error("prompt", "this route takes a prompt, and /v1/chat/completions messages")
    prompts = split_inputs("prompt", fields.pop("prompt"), service.settings.max_items)
    for prompt in prompts:
        check_text_input("prompt", prompt)
    fields.setdefault("max_tokens", _COMPLETION_TOKENS)
    return _read_text_order(service, model, fields, [{"prompt": prompt} for prompt in prompts])


def _read_text_order(service: Service, model: str, fields: Fields, inputs: list[Fields]) -> _TextOrder:
    """Read what both routes share. `inputs` has the fields that differ from one request to the next."""
    options = _take_stream_options(fields)
    drop_unsupported(fields, _UNSUPPORTED)
    # An engine would give each prompt a seed of its own, and tell it only at the end. Here all prompts share one, which
    # the first chunk already carries. vLLM's clients send -1 for no seed.
    if fields.get("seed", -1) == -1:
        fields["seed"] = fresh_seed()
    adapt_noise(fields)

    with attributing_to_fields(_SIZE_FIELDS):  # the engine validates the other fields, which may be large
        size = ChatRequest(**{name: fields[name] for name in _SIZE_FIELDS if name in fields})
    assert size.seed is not None
    logprobs_per_token = _logprobs_per_token(size.logprobs)
    max_logprobs = len(inputs) * size.n * (size.max_tokens or _LONG_REPLY_TOKENS) * logprobs_per_token
    if len(inputs) > 1:  # one prompt's `max_tokens` is often the whole context, however short the reply
        _check_total_logprobs(max_logprobs, service.settings.max_total_logprobs)

    return _TextOrder(
        model=model,
        requests=[fields | own_fields for own_fields in inputs],
        seed=size.seed,
        n=size.n,
        streams=options.stream,
        include_usage=options.stream_options.get("include_usage", False),
        logprobs_per_token=logprobs_per_token,
        max_logprobs=max_logprobs,
    )


def _take_stream_options(fields: Fields) -> StreamOptions:
    options = take_options(fields, StreamOptions)
    if options.stream_options and not options.stream:
        raise field_error("stream_options", "it needs stream to be true")
    for name, is_on in options.stream_options.items():
        if is_on and name not in ("include_usage", "include_obfuscation"):
            raise field_error("stream_options", f"{name} is not supported")
    return options


def _logprobs_per_token(logprobs: bool | int) -> int:
    """How many log probabilities each token has, for this value of `ChatRequest.logprobs`."""
    if logprobs is False:
        return 0
    if logprobs is True:
        return 1
    return 1 + logprobs


def _check_total_logprobs(count: int, limit: int) -> None:
    if count > limit:
        raise field_error(
            "logprobs",
            f"the prompts could give {count:,} of them, over this server's limit of {limit:,} "
            "(--max-total-logprobs); send fewer prompts at a time",
        )


# Replying


async def _respond(request: HttpRequest, order: _TextOrder, writer_type: type[CompletionWriter]) -> Response:
    context = context_of(request)
    service = context.service
    writer = writer_type(context.id, order.model, order.seed, order.n, order.streams)
    if order.max_logprobs > _MANY_LOGPROBS:
        context.cleanup.enter_context(service.full_collections.deferred())

    prompt_indexes = {}  # by request id
    for index, fields in enumerate(order.requests):
        request_id = f"{context.id}-{index}"
        fields["request_id"] = request_id
        prompt_indexes[request_id] = index

    def chunks_of_step(step: Progress) -> Iterator[JsonObject]:
        return writer.step_chunks(prompt_indexes[step.request_id], step)

    if order.streams:
        last_chunks = partial(writer.last_chunks, include_usage=order.include_usage)
        return await stream_reply(request, partial(_generate, service, order), chunks_of_step, last_chunks)

    results = await wait_for(request, _generate(service, order))
    outputs = [output for result in results for output in result.outputs]
    num_logprobs = order.logprobs_per_token * sum(len(output.logprobs) for output in outputs)
    num_values = _VALUES_IN_AN_ENTRY * (len(outputs) + num_logprobs)
    return await json_reply(partial(writer.whole, results), num_values, writer.convert_logprob)


async def _generate(
    service: Service, order: _TextOrder, on_progress: Callable[[Progress], None] | None = None
) -> list[Result]:
    """Run an order's requests. If they may make very many log probabilities, keep those from stalling the server."""
    if order.max_logprobs <= _MANY_LOGPROBS:
        return await service.generate(order.model, order.requests, on_progress)
    with service.full_collections.deferred():  # here too, as cancelled work outlives its response
        try:
            return await service.generate(order.model, order.requests, on_progress)
        except BaseException as error:
            await asyncio.to_thread(_free_logprobs, getattr(error, "results", None) or [])
            raise


def _free_logprobs(results: list[Result]) -> None:
    """Free the log probabilities one output at a time. Freeing all at once would hold the GIL."""
    for result in results:
        for output in result.outputs:
            output.logprobs.clear()
