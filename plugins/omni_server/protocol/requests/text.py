"""Reads the fields that all routes of language models share, also under the names that other servers use."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter

from omni_core import ChatRequest, RouteOptions
from omni_core.sdk import fresh_seed
from omni_server.errors import attributing_to_fields, field_error
from omni_server.protocol.parsing.field_limits import check_field
from omni_server.protocol.parsing.forms import as_list
from omni_server.protocol.parsing.json_text import parse_object
from omni_server.protocol.requests.chat_messages import adapt_messages
from omni_server.protocol.requests.fields import Fields, adapt_noise, drop_unsupported, take_options, validate_field
from omni_server.protocol.requests.visual import adapt_lora
from omni_server.service import Service

_UNSUPPORTED = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
}
_GUIDED_FIELDS = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}  # vLLM's older names
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
# The server itself must know these before the reply.
_SIZE_FIELDS = ("seed", "n", "max_tokens", "logprobs", "echo", "prompt_logprobs")
_COMPLETION_TOKENS = 16  # OpenAI's default for `/v1/completions`
_LONG_REPLY_TOKENS = 4096  # a guess, for a chat that gives no max_tokens
_CHARACTERS_PER_TOKEN = 3  # a guess, for a prompt that has not been tokenized


class StreamOptions(RouteOptions):
    stream: bool = Field(False, description="Send the reply as server-sent events.")
    stream_options: dict[str, bool] = Field({}, description="With include_usage, the stream ends with the usage.")


class TokenNameOptions(RouteOptions):
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write each token as token_id:N.")


class TemplateOptions(RouteOptions):
    """Arguments of the chat template that vLLM's clients send beside `chat_template_kwargs`."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None


class _FunctionName(BaseModel):
    name: str


class _NamedTool(BaseModel):
    function: _FunctionName


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool] = Field(fail_fast=True)


_ALLOWED_TOOLS = TypeAdapter(_AllowedTools)
_NAMED_TOOL = TypeAdapter(_NamedTool)
_VERBOSITY: TypeAdapter[str] = TypeAdapter(Literal["low", "medium", "high"])


@dataclass(frozen=True)
class ParsedTextBody:
    """What a body asks of a language model."""

    model: str
    shown_model: str  # in the reply: the model, or its adapter
    requests: list[Fields]  # one for each prompt
    seed: int
    n: int
    streams: bool
    include_usage: bool
    has_usage_in_each_chunk: bool
    logprobs_per_token: int  # alternatives included
    max_logprobs: int  # in the whole reply
    warnings: list[str]  # about the body
    names_tokens_by_id: bool


def adapt_template_options(fields: Fields) -> None:
    """Move the template's arguments that stand beside `chat_template_kwargs` into it."""
    given = take_options(fields, TemplateOptions).model_dump(exclude_none=True)
    if given:
        arguments = parse_object("chat_template_kwargs", fields.get("chat_template_kwargs", {}))
        check_field("chat_template_kwargs", arguments)
        fields["chat_template_kwargs"] = arguments | given


def parse_text_body(service: Service, model: str, fields: Fields, inputs: list[Fields]) -> ParsedTextBody:
    """Read a body, once its route has taken its own fields. `inputs` has those that differ between its requests."""
    options = _take_stream_options(fields)
    names_tokens_by_id = take_options(fields, TokenNameOptions).return_tokens_as_token_ids
    drop_unsupported(fields, _UNSUPPORTED)
    warnings = _take_verbosity(fields)
    _adapt_guided_fields(fields)
    _adapt_allowed_tools(fields)
    adapt_messages(fields)
    adapter = fields.get("lora")
    adapt_lora(fields)
    if fields.get("max_tokens") == -1:  # llama.cpp's clients mean no limit by this
        fields["max_tokens"] = None
    fields = service.with_defaults(model, fields)
    if "messages" not in fields:
        fields.setdefault("max_tokens", _COMPLETION_TOKENS)
    # An engine would give each prompt a seed of its own, and tell it only at the end. Here all prompts share one, which
    # the first chunk already carries. vLLM's clients send -1 for no seed.
    if fields.get("seed", -1) == -1:
        fields["seed"] = fresh_seed()
        fields.setdefault("generator_device", ChatRequest.unseeded_noise)
    adapt_noise(fields)

    with attributing_to_fields(_SIZE_FIELDS):  # the engine validates the other fields, which may be large
        size = ChatRequest(**{name: fields[name] for name in _SIZE_FIELDS if name in fields})
    assert size.seed is not None
    logprobs_per_token = _logprobs_per_token(size.logprobs)
    num_tokens = len(inputs) * (_LONG_REPLY_TOKENS if size.max_tokens is None else size.max_tokens)
    prompt_tokens = sum(_likely_tokens(own_fields.get("prompt")) for own_fields in inputs)
    max_logprobs = size.n * (num_tokens + size.echo * prompt_tokens) * logprobs_per_token
    if size.prompt_logprobs is not None:
        if options.stream:
            raise field_error("prompt_logprobs", "a stream has no place for them; use echo with logprobs")
        # A conversation has not been through its template yet, so its length is a guess.
        max_logprobs += size.n * (prompt_tokens or _LONG_REPLY_TOKENS) * (1 + size.prompt_logprobs)
    if len(inputs) * size.n > 1:  # one prompt's `max_tokens` is often the whole context, however short the reply
        _check_total_logprobs(max_logprobs, service.settings.max_total_logprobs)

    return ParsedTextBody(
        model=model,
        shown_model=adapter if isinstance(adapter, str) and service.adapters.get(adapter) == model else model,
        requests=[fields | own_fields for own_fields in inputs],
        seed=size.seed,
        n=size.n,
        streams=options.stream,
        include_usage=options.stream_options.get("include_usage", False),
        has_usage_in_each_chunk=options.stream_options.get("continuous_usage_stats", False),
        logprobs_per_token=logprobs_per_token,
        max_logprobs=max_logprobs,
        warnings=warnings,
        names_tokens_by_id=names_tokens_by_id,
    )


def _take_stream_options(fields: Fields) -> StreamOptions:
    options = take_options(fields, StreamOptions)
    if options.stream_options and not options.stream:
        raise field_error("stream_options", "it needs stream to be true")
    for name, is_on in options.stream_options.items():
        if is_on and name not in _STREAM_OPTIONS:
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
            "(--max-total-logprobs); send fewer prompts, or lower n or max_tokens",
        )


def _adapt_guided_fields(fields: Fields) -> None:
    for name in fields.keys() & _GUIDED_FIELDS.keys():
        if "structured_outputs" in fields:
            raise field_error(name, "give only one of structured_outputs and the guided_ fields")
        fields["structured_outputs"] = {_GUIDED_FIELDS[name]: fields.pop(name)}


def _take_verbosity(fields: Fields) -> list[str]:
    """Remove `verbosity`, which some clients always send and only OpenAI's models know. Returns any warning."""
    verbosity = validate_field("verbosity", fields.pop("verbosity", "medium"), _VERBOSITY)
    if verbosity == "medium":
        return []
    return [f"the model has no verbosity to set to {verbosity}; ask for a length in the instructions"]


def _adapt_allowed_tools(fields: Fields) -> None:
    """Offer the model only the tools that a `tool_choice` of the type allowed_tools names."""
    choice = fields.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return
    allowed = validate_field("tool_choice", choice.get("allowed_tools"), _ALLOWED_TOOLS)
    names = {tool.function.name for tool in allowed.tools}
    tools = as_list(fields.get("tools"))
    offered = [validate_field("tools", tool, _NAMED_TOOL).function.name for tool in tools]
    for name in names.difference(offered):
        raise field_error("tool_choice", f"no tool has the name {name!r:.200}")
    fields["tools"] = [tool for tool, name in zip(tools, offered, strict=True) if name in names]
    fields["tool_choice"] = allowed.mode


def _likely_tokens(prompt: object) -> int:
    if isinstance(prompt, str):
        return len(prompt) // _CHARACTERS_PER_TOKEN
    return len(prompt) if isinstance(prompt, list) else 0
