"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from omni_core import ChatRequest, ImageRequest, InvalidRequestError, Logprob, Output, Progress, Result
from omni_server.protocol.bodies import adapt_noise, documented, drop_neutral, read_body, rename, take
from omni_server.protocol.field_limits import check_field, split_inputs
from omni_server.protocol.json_parser import parse_object
from omni_server.protocol.logprobs import alternatives, characters_begun, chat_entry, finite, token_name
from omni_server.protocol.replies import list_reply
from omni_server.protocol.sse import stream
from omni_server.protocol.visual import DATA_URL
from omni_server.routes.images import PictureOrder, pictures_through_chat, read_chat_order
from omni_server.service import service_of

router = APIRouter()
_NEUTRAL = {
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
_COMPLETION_TOKENS = 16  # OpenAI's default for this route
_LONG_REPLY_TOKENS = 4096  # a guess, for a chat that gives no max_tokens
_MANY_LOGPROBS = 100_000  # the garbage collector takes about 0.05 s to visit them
_VALUES_IN_AN_ENTRY = 5  # of a choice or a log probability, roughly
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_STREAM_FIELDS: dict[str, Any] = {"stream": bool, "stream_options": dict[str, bool]}
_CHAT_FIELDS: dict[str, Any] = {
    **_STREAM_FIELDS,
    "logprobs": bool,
    "top_logprobs": _Alternatives,
    "max_completion_tokens": int,
    "control_image": DATA_URL | {"description": "A base64 data URL, for a picture model."},
}


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest, ("prompt",), **_CHAT_FIELDS))
async def chat_completions(request: Request) -> Response:
    """A reply to a conversation. A picture model answers its one message with pictures."""
    order = await read_body(request, _read_chat)
    if isinstance(order, PictureOrder):
        return await pictures_through_chat(request, order)
    return await order.respond()


@router.post(
    "/v1/completions", openapi_extra=documented(ChatRequest, ("messages", "chat_template_kwargs"), **_STREAM_FIELDS)
)
async def completions(request: Request) -> Response:
    """Continues a prompt, or each of several, with no chat template."""
    order = await read_body(request, _read_prompts, inputs="prompt")
    return await order.respond()


def _read_chat(request: Request, fields: dict[str, Any]) -> "_Chat | PictureOrder":
    service = service_of(request)
    model = service.choose(fields.pop("model", None), ChatRequest, ImageRequest)
    if "messages" not in fields or "prompt" in fields:
        raise InvalidRequestError("messages: this route takes messages, and /v1/completions a prompt")
    if model not in service.serving(ChatRequest):
        return read_chat_order(service, model, fields)

    rename(fields, "max_completion_tokens", "max_tokens")
    wants_logprobs = take(fields, "logprobs", bool)
    top_logprobs = take(fields, "top_logprobs", _Alternatives, 0)
    if top_logprobs and not wants_logprobs:
        raise InvalidRequestError("top_logprobs: it needs logprobs to be true")
    fields["logprobs"] = top_logprobs if wants_logprobs else False
    for switch in fields.keys() & {"add_generation_prompt", "continue_final_message"}:
        options = parse_object("chat_template_kwargs", fields.get("chat_template_kwargs", {}))
        check_field("chat_template_kwargs", options)
        fields["chat_template_kwargs"] = options | {switch: take(fields, switch, bool)}
    return _Chat(request, model, fields, [{}])


def _read_prompts(request: Request, fields: dict[str, Any]) -> "_Text":
    service = service_of(request)
    model = service.choose(fields.pop("model", None), ChatRequest)
    if "prompt" not in fields or "messages" in fields:
        raise InvalidRequestError("prompt: this route takes a prompt, and /v1/chat/completions messages")
    prompts = split_inputs("prompt", fields.pop("prompt"), service.settings.max_items)
    fields.setdefault("max_tokens", _COMPLETION_TOKENS)
    return _Text(request, model, fields, [{"prompt": prompt} for prompt in prompts])


def _free_logprobs(results: list[Result]) -> None:
    """An output at a time, as freeing all at once would hold the GIL."""
    for result in results:
        for output in result.outputs:
            output.logprobs.clear()


class _Text:
    """One response, whole or in chunks. `inputs` has the fields that differ between its requests."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    convert_logprob = staticmethod(alternatives)

    def __init__(self, request: Request, model: str, fields: dict[str, Any], inputs: list[dict[str, Any]]) -> None:
        self._request = request
        self._service = service_of(request)
        self._model = model
        self._created = int(time.time())
        self._streams = take(fields, "stream", bool, False)
        self._with_usage = self._take_stream_options(fields)
        drop_neutral(fields, _NEUTRAL)
        if fields.get("seed", -1) == -1:  # vLLM's way to say none. It is drawn here so that chunks can carry it.
            fields["seed"] = secrets.randbelow(2**32)
        adapt_noise(fields)

        self._shared = ChatRequest(**fields)
        self._service.check_limits(self._shared)
        self._most_logprobs = self._count_logprobs(len(inputs))
        converted = {name: getattr(self._shared, name) for name in fields}
        self._items = [
            converted | own | {"request_id": f"{request.state.id}-{index}"} for index, own in enumerate(inputs)
        ]
        self._offsets: dict[int, int] = {}  # into the text of each choice that has begun

    def _take_stream_options(self, fields: dict[str, Any]) -> bool:
        """Whether the stream ends with the usage."""
        options = take(fields, "stream_options", dict[str, bool], {})
        if options and not self._streams:
            raise InvalidRequestError("stream_options: it needs stream to be true")
        for name, is_on in options.items():
            if is_on and name not in ("include_usage", "include_obfuscation"):
                raise InvalidRequestError(f"stream_options: {name} is not supported")
        return options.get("include_usage", False)

    def _count_logprobs(self, prompts: int) -> int:
        """The most that the reply can hold, alternatives included. A list of prompts that asks for too many is refused.

        One prompt is let through: its `max_tokens` is often the whole context, however short the reply.
        """
        shared = self._shared
        if shared.logprobs is False:
            return 0
        for_each_token = 1 if shared.logprobs is True else 1 + shared.logprobs
        count = prompts * shared.n * (shared.max_tokens or _LONG_REPLY_TOKENS) * for_each_token
        limit = self._service.settings.max_total_logprobs
        if prompts > 1 and count > limit:
            raise InvalidRequestError(
                f"logprobs: the prompts could give {count:,} of them, over this server's limit of {limit:,} "
                "(--max-total-logprobs); send fewer prompts at a time"
            )
        return count

    async def respond(self) -> Response:
        if self._most_logprobs > _MANY_LOGPROBS:
            self._request.state.cleanup.enter_context(self._service.deferring_full_collections())
        if self._streams:
            return await stream(self._request, self._generate, self._step_chunks, self._last_chunks)
        results = await self._service.wait_for(self._request, self._generate())
        outputs = [output for result in results for output in result.outputs]
        logprobs = sum(len(output.logprobs) for output in outputs) * (1 + self._shared.logprobs)
        head = self._head(self.whole_object) | self._closing(results)
        values = _VALUES_IN_AN_ENTRY * (len(outputs) + logprobs)
        return list_reply(head, "choices", self._whole_choices(outputs), values, self.convert_logprob)

    async def _generate(self, on_progress: Callable[[Progress], None] | None = None) -> list[Result]:
        if self._most_logprobs <= _MANY_LOGPROBS:
            return await self._service.generate_text(self._model, self._items, on_progress)
        with self._service.deferring_full_collections():  # here too, as cancelled work outlives its response
            try:
                return await self._service.generate_text(self._model, self._items, on_progress)
            except BaseException as error:
                await asyncio.to_thread(_free_logprobs, getattr(error, "results", None) or [])
                raise

    def _whole_choices(self, outputs: list[Output]) -> Iterator[dict[str, Any]]:
        for index, output in enumerate(outputs):
            yield self._choice(index, output.text or "", output.logprobs, output.finish_reason)
            output.logprobs.clear()  # freeing all of them at the end would hold the GIL

    def _step_chunks(self, step: Progress) -> Iterator[dict[str, Any]]:
        if step.text or step.logprobs:
            index = int(step.request_id.rpartition("-")[2]) * self._shared.n + step.index
            yield self._head(self.chunk_object) | {"choices": [self._choice(index, step.text, step.logprobs, None)]}

    def _last_chunks(self, results: list[Result]) -> Iterator[dict[str, Any]]:
        head = self._head(self.chunk_object)
        closing = self._closing(results)
        outputs = (output for result in results for output in result.outputs)
        for index, output in enumerate(outputs):
            choice = self._choice(index, "", (), output.finish_reason)
            yield head | {"choices": [choice], "generator_device": closing["generator_device"]}
            output.logprobs.clear()
        if self._with_usage:
            yield head | {"choices": []} | closing

    def _head(self, kind: str) -> dict[str, Any]:
        return {
            "id": f"{self.prefix}-{self._request.state.id}",
            "object": kind,
            "model": self._model,
            "created": self._created,
            "seed": self._shared.seed,
        }

    def _closing(self, results: list[Result]) -> dict[str, Any]:
        read = sum(result.outputs[0].prompt_tokens for result in results)
        written = sum(len(output.token_ids) for result in results for output in result.outputs)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {"usage": usage, "generator_device": results[0].generator_device}

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob], reason: str | None) -> dict[str, Any]:
        seed = (self._shared.seed or 0) + index % self._shared.n
        content = self._content(index, text, logprobs)
        self._offsets.setdefault(index, 0)
        return {"index": index, "finish_reason": reason, "seed": seed} | content

    def _entries(self, logprobs: Sequence[Logprob]) -> Sequence[Any]:
        """A whole reply leaves the conversion to its encoder, which lets other threads run in between."""
        if self._streams:
            return [self.convert_logprob(logprob) for logprob in logprobs]
        return logprobs

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for logprob in logprobs:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + characters_begun(logprob)
        table = {
            "tokens": [token_name(logprob) for logprob in logprobs],
            "token_logprobs": [finite(logprob) for logprob in logprobs],
            "top_logprobs": self._entries(logprobs),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": table}


class _Chat(_Text):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    convert_logprob = staticmethod(chat_entry)

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        message = {"content": text}
        if index not in self._offsets:
            message = {"role": "assistant", "content": text}
        key = "delta" if self._streams else "message"
        if not logprobs:
            return {key: message, "logprobs": None}
        return {key: message, "logprobs": {"content": self._entries(logprobs)}}
