"""Turns a body of OpenAI's Responses API into the fields of a `ChatRequest`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from omni_core import RouteOptions
from omni_server.errors import field_error
from omni_server.protocol.parsing.field_limits import check_field
from omni_server.protocol.requests.fields import Fields, drop_unsupported, rename, take_options, validate_field
from omni_server.protocol.requests.responses_tools import Item, ToolSet, as_chat_call, search_answer

_Items = Annotated[list[Item], Field(fail_fast=True)]
_NEEDS_STATE = ("previous_response_id", "conversation", "prompt")
_UNSUPPORTED = {
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "logprobs": (False,),
    "prompt_logprobs": (None,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "n": (1,),
}
_TEXTS = TypeAdapter(list[str])
_TEXT_PARTS = ("input_text", "output_text", "text")


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ReasoningOptions(_Settings):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="The reasoning is given whole.")
    generate_summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="The same as summary.")
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(
        None, description="current_turn drops earlier turns' reasoning. Otherwise the chat template gets all of it."
    )


class TextOptions(_Settings):
    format: Item | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponseOptions(RouteOptions):
    """The fields of the Responses API that a chat lacks, or has in another form."""

    input: str | _Items = Field(description="A user's text, or the whole conversation so far.")
    instructions: str | None = Field(None, description="A system message.")
    tools: _Items = Field([], description="Functions, custom tools and namespaces. Hosted tools are left out.")
    tool_choice: str | Item = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_tool_calls: int | None = Field(None, description="It limits only built-in tools, so it has no effect.")


def adapt_response_fields(fields: Fields) -> tuple[ResponseOptions, ToolSet]:
    """Change the fields in place into those of a chat. Return the options and the tools, which the reply needs."""
    for name in fields.keys() & _NEEDS_STATE:
        raise field_error(name, "this server stores nothing; send the whole conversation as the input")
    if "messages" in fields:
        raise field_error("messages", "this route takes input, and /v1/chat/completions messages")
    drop_unsupported(fields, _UNSUPPORTED)
    # The other extras belong to items that are never made, or to reasoning, whose text is given in the clear.
    if "message.output_text.logprobs" in validate_field("include", fields.pop("include", []), _TEXTS):
        raise field_error("include", "this route gives no logprobs, and /v1/chat/completions does")
    rename(fields, "max_output_tokens", "max_tokens")
    options = take_options(fields, ResponseOptions)

    items = [{"role": "user", "content": options.input}] if isinstance(options.input, str) else options.input
    messages = _messages_of(items, options.reasoning.context)
    fields.update(messages=_with_instructions(messages, options.instructions), n=1)
    tool_set = ToolSet(options.tools, items)
    if tool_set.functions:
        fields["tools"] = tool_set.functions
        check_field("tools", fields["tools"])  # namespaces and the input may have added many
    if options.tool_choice != "auto":
        fields["tool_choice"] = tool_set.chat_choice(options.tool_choice)
    if options.text.format:
        fields["response_format"] = _as_response_format(options.text.format)
    if options.text.verbosity:
        fields["verbosity"] = options.text.verbosity
    if options.reasoning.effort:
        fields["reasoning_effort"] = options.reasoning.effort
    return options, tool_set


def _as_response_format(text_format: Item) -> Item:
    """Turn `text.format` into a chat's `response_format`, which has a schema's details under `json_schema`."""
    if text_format.get("type") != "json_schema":
        return text_format
    details = {name: value for name, value in text_format.items() if name != "type" and value is not None}
    return {"type": "json_schema", "json_schema": details}


def _messages_of(items: list[Item], reasoning_context: str | None) -> list[Item]:
    """Turn the input's items into chat messages. The reasoning, text and tool calls of one turn make one message."""
    reasoning_start = 0
    if reasoning_context == "current_turn":
        reasoning_start = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)

    messages: list[Item] = []
    for index, item in enumerate(items):
        item_type = item.get("type") or "message"
        if item_type == "message":
            _add_message(messages, item.get("role"), _content_of(item.get("content"), index))
        elif item_type == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if parts and index >= reasoning_start:
                messages.append({"role": "assistant", "reasoning_content": _joined_text(parts, index)})
        elif item_type in ("function_call", "custom_tool_call", "tool_search_call"):
            _assistants_turn(messages).setdefault("tool_calls", []).append(as_chat_call(item))
        elif item_type in ("function_call_output", "custom_tool_call_output"):
            content = _content_of(item.get("output"), index)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        elif item_type == "tool_search_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": search_answer(item)})
        elif item_type != "additional_tools":
            raise field_error("input", f"an item of the type {item_type!r:.60} is not supported", item=index)
    if not messages:
        raise field_error("input", "it is empty")
    return messages


def _add_message(messages: list[Item], role: object, content: object) -> None:
    if role == "assistant" and "content" not in _assistants_turn(messages):
        messages[-1]["content"] = content
    else:
        messages.append({"role": role, "content": content})


def _assistants_turn(messages: list[Item]) -> Item:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _with_instructions(messages: list[Item], instructions: str | None) -> list[Item]:
    """Put the instructions first. They join a leading system message, since many templates read only one."""
    if not instructions:
        return messages
    first, *others = messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": instructions}, *messages]
    content = first["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [{"role": "system", "content": [{"type": "text", "text": instructions}, *parts]}, *others]


def _content_of(content: object, index: int) -> object:
    return [_as_chat_part(part, index) for part in content] if isinstance(content, list) else content


def _as_chat_part(part: object, index: int) -> Item:
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        return {"type": "text", "text": part.get("text")}
    if isinstance(part, dict) and part.get("type") == "refusal":
        return part
    if isinstance(part, dict) and part.get("type") == "input_image":
        return {"type": "image_url", "image_url": part.get("image_url")}
    raise field_error("input", "its parts must be input_text, output_text, refusal or input_image", item=index)


def _joined_text(parts: object, index: int) -> str:
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "\n".join(part["text"] for part in parts)
    raise field_error("input", "its reasoning must be a list of texts", item=index)
