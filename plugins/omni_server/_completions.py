"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from omni_core import AsyncOmni, ChatRequest, ImageRequest, InvalidRequestError, Logprob, Progress, Result
from omni_server._bodies import adapt_noise, documented, drop_neutral, parse_object, read_fields, rename, take
from omni_server._events import stream
from omni_server._images import pictures_through_chat
from omni_server._service import service_of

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
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_STREAM_FIELDS: dict[str, Any] = {"stream": bool, "stream_options": dict[str, bool]}
_CHAT_FIELDS: dict[str, Any] = {
    **_STREAM_FIELDS,
    "logprobs": bool,
    "top_logprobs": _Alternatives,
    "max_completion_tokens": int,
}


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest, ("prompt",), **_CHAT_FIELDS))
async def chat_completions(request: Request) -> Response:
    """A reply to a conversation. A picture model answers its one message with pictures."""
    fields = await read_fields(request)
    name, omni = service_of(request).choose(fields.pop("model", None), ChatRequest, ImageRequest)
    if "messages" not in fields or "prompt" in fields:
        raise InvalidRequestError("messages: this route takes messages, and /v1/completions a prompt")
    if not issubclass(omni.engine.request_type, ChatRequest):
        return await pictures_through_chat(request, name, omni, fields)
    rename(fields, "max_completion_tokens", "max_tokens")
    wants_logprobs, alternatives = take(fields, "logprobs", bool), take(fields, "top_logprobs", _Alternatives)
    if alternatives and not wants_logprobs:
        raise InvalidRequestError("top_logprobs: it needs logprobs to be true")
    fields["logprobs"] = (alternatives or 0) if wants_logprobs else False
    for switch in fields.keys() & {"add_generation_prompt", "continue_final_message"}:
        options = parse_object("chat_template_kwargs", fields.get("chat_template_kwargs", {}))
        fields["chat_template_kwargs"] = options | {switch: take(fields, switch, bool)}
    return await _Chat(request, name, fields).respond(omni, [{}])


@router.post(
    "/v1/completions", openapi_extra=documented(ChatRequest, ("messages", "chat_template_kwargs"), **_STREAM_FIELDS)
)
async def completions(request: Request) -> Response:
    """Continues a prompt, or each of several, with no chat template."""
    fields, service = await read_fields(request), service_of(request)
    name, omni = service.choose(fields.pop("model", None), ChatRequest)
    if (prompt := fields.pop("prompt", None)) is None or "messages" in fields:
        raise InvalidRequestError("prompt: this route takes a prompt, and /v1/chat/completions messages")
    service.check_items("prompt", prompts := one_or_several(prompt))
    fields.setdefault("max_tokens", _COMPLETION_TOKENS)
    return await _Text(request, name, fields).respond(omni, [{"prompt": prompt} for prompt in prompts])


def one_or_several(value: Any) -> list[Any]:
    """A list of token ids is one input."""
    return value if isinstance(value, list) and not (value and isinstance(value[0], int)) else [value]


class _Text:
    """One response, whole or in chunks."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: Request, model: str, fields: dict[str, Any]) -> None:
        self._request, self._model, self._created = request, model, int(time.time())
        self._streams, options = (
            take(fields, "stream", bool, False),
            take(fields, "stream_options", dict[str, bool], {}),
        )
        if options and not self._streams:
            raise InvalidRequestError("stream_options: it needs stream to be true")
        self._with_usage = options.pop("include_usage", False)
        if unknown := [name for name, is_on in options.items() if is_on and name != "include_obfuscation"]:
            raise InvalidRequestError(f"stream_options: {unknown[0]} is not supported")
        drop_neutral(fields, _NEUTRAL)
        if fields.get("seed", -1) == -1:  # vLLM's way to say none. It is drawn here so that chunks can carry it.
            fields["seed"] = secrets.randbelow(2**32)
        adapt_noise(fields)
        self._fields, self._shared = fields, ChatRequest(**fields)
        self._offsets: dict[int, int] = {}  # of each choice that has begun

    async def respond(self, omni: AsyncOmni, inputs: list[dict[str, Any]]) -> Response:
        service = service_of(self._request)
        service.check_limits(self._shared)
        items = [self._fields | own | {"request_id": f"{self._request.state.id}-{i}"} for i, own in enumerate(inputs)]
        if self._streams:
            return await stream(self._request, omni, items, self._step_chunks, self._last_chunks)
        results = await service.wait_for(self._request, omni.generate(items))
        outputs = [output for result in results for output in result.outputs]
        choices = [self._choice(i, one.text or "", one.logprobs, one.finish_reason) for i, one in enumerate(outputs)]
        return JSONResponse(self._body(self.whole_object, choices) | self._closing(results))

    def _step_chunks(self, step: Progress) -> Iterator[dict[str, Any]]:
        if step.text or step.logprobs:
            index = int(step.request_id.rpartition("-")[2]) * self._shared.n + step.index
            yield self._body(self.chunk_object, [self._choice(index, step.text, step.logprobs, None)])

    def _last_chunks(self, results: list[Result]) -> Iterator[dict[str, Any]]:
        closing = self._closing(results)
        for index, output in enumerate(output for result in results for output in result.outputs):
            chunk = self._body(self.chunk_object, [self._choice(index, "", (), output.finish_reason)])
            yield chunk | {"generator_device": closing["generator_device"]}
        if self._with_usage:
            yield self._body(self.chunk_object, []) | closing

    def _body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        names = {"id": f"{self.prefix}-{self._request.state.id}", "object": kind, "model": self._model}
        return {**names, "created": self._created, "choices": choices, "seed": self._shared.seed}

    def _closing(self, results: list[Result]) -> dict[str, Any]:
        read = sum(result.outputs[0].prompt_tokens for result in results)
        written = sum(len(output.token_ids) for result in results for output in result.outputs)
        for kind, count in (("prompt", read), ("completion", written)):
            service_of(self._request).metrics.tokens.labels(self._model, kind).inc(count)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {"usage": usage, "generator_device": results[0].generator_device}

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob], reason: str | None) -> dict[str, Any]:
        choice = {"index": index, "finish_reason": reason, "seed": (self._shared.seed or 0) + index % self._shared.n}
        content = self._content(index, text, logprobs)
        self._offsets.setdefault(index, 0)
        return choice | content

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        offsets = []
        for entry in logprobs:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(entry.token)
        table = {
            "tokens": [entry.token for entry in logprobs],
            "token_logprobs": [max(entry.logprob, _LOWEST_LOGPROB) for entry in logprobs],
            "top_logprobs": [
                {o.token: max(o.logprob, _LOWEST_LOGPROB) for o in (*entry.top, entry)} for entry in logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": table if logprobs else None}


class _Chat(_Text):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        message = {"content": text} if index in self._offsets else {"role": "assistant", "content": text}
        entries = [_entry(one) | {"top_logprobs": [_entry(other) for other in one.top]} for one in logprobs]
        return {"delta" if self._streams else "message": message, "logprobs": {"content": entries} if entries else None}


def _entry(logprob: Logprob) -> dict[str, Any]:
    whole = None if "\ufffd" in logprob.token else list(logprob.token.encode())
    return {"token": logprob.token, "logprob": max(logprob.logprob, _LOWEST_LOGPROB), "bytes": whole}
