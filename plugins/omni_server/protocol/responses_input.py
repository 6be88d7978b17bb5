"""Turns a body of OpenAI's Responses API into the fields of a `ChatRequest`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from omni_core import RouteOptions
from omni_server.errors import field_error
from omni_server.protocol.fields import Fields, drop_unsupported, rename, take_options

Item = dict[str, Any]
_Items = Annotated[list[Item], Field(fail_fast=True)]
_NEEDS_STATE = ("previous_response_id", "conversation", "prompt")
_UNSUPPORTED = {
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "logprobs": (False,),
    "n": (1,),
    # A reasoning item has its text in the clear, so there is nothing to encrypt.
    "include": ([], ["reasoning.encrypted_content"]),
}
_TEXT_PARTS = ("input_text", "output_text", "text")


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ReasoningOptions(_Settings):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(None, description="The reasoning is given whole.")


class TextOptions(_Settings):
    format: Item | None = None
    verbosity: Literal["medium"] | None = None


class ResponseOptions(RouteOptions):
    """The fields that differ from those of a chat."""

    input: str | _Items = Field(description="A user's text, or the whole conversation so far.")
    instructions: str | None = Field(None, description="A system message.")
    tools: _Items = Field([], description="Functions. There are no built-in tools.")
    tool_choice: str | Item = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_tool_calls: int | None = Field(None, description="It limits only built-in tools, so it has no effect.")


def adapt_response_fields(fields: Fields) -> ResponseOptions:
    """Change the fields in place into those of a chat. Return the options, some of which the reply repeats."""
    for name in fields.keys() & _NEEDS_STATE:
        raise field_error(name, "this server stores nothing; send the whole conversation as the input")
    if "messages" in fields:
        raise field_error("messages", "this route takes input, and /v1/chat/completions messages")
    drop_unsupported(fields, _UNSUPPORTED)
    rename(fields, "max_output_tokens", "max_tokens")
    options = take_options(fields, ResponseOptions)

    fields.update(messages=_messages_of(options), n=1)
    if options.tools:
        fields["tools"] = [_as_chat_tool(tool) for tool in options.tools]
    if options.tool_choice != "auto":
        choice = options.tool_choice
        fields["tool_choice"] = choice if isinstance(choice, str) else _nested("function", choice)
    if options.text.format:
        is_schema = options.text.format.get("type") == "json_schema"
        fields["response_format"] = _nested("json_schema", options.text.format) if is_schema else options.text.format
    if options.reasoning.effort:
        fields["reasoning_effort"] = options.reasoning.effort
    return options


def _nested(key: str, flat: Item) -> Item:
    """Where this API has an object's details beside its type, a chat has them under a key."""
    details = {name: value for name, value in flat.items() if name != "type" and value is not None}
    return {"type": flat.get("type"), key: details}


def _as_chat_tool(tool: Item) -> Item:
    if tool.get("type") != "function":
        raise field_error("tools", f"only functions are supported, and not {tool.get('type')!r:.60}")
    return _nested("function", tool)


def _messages_of(options: ResponseOptions) -> list[Item]:
    """The items of one turn of the model, which are its reasoning, its text and its calls, make one message."""
    items = [{"role": "user", "content": options.input}] if isinstance(options.input, str) else options.input
    messages: list[Item] = []
    for index, item in enumerate(items):
        item_type = item.get("type", "message")
        if item_type == "message":
            _add_message(messages, item.get("role"), _content_of(item.get("content"), index))
        elif item_type == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if parts:
                messages.append({"role": "assistant", "reasoning_content": _joined_text(parts, index)})
        elif item_type == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            _assistants_turn(messages).setdefault("tool_calls", []).append(call)
        elif item_type == "function_call_output":
            content = _content_of(item.get("output"), index)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        else:
            raise field_error("input", f"an item of the type {item_type!r:.60} is not supported", item=index)
    if not messages:
        raise field_error("input", "it is empty")
    return _with_instructions(messages, options.instructions)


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
    """Many templates read only one system message, so the instructions join any that comes first."""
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
    if isinstance(part, dict) and part.get("type") == "input_image":
        return {"type": "image_url", "image_url": part.get("image_url")}
    raise field_error("input", "its parts must be input_text, output_text or input_image", item=index)


def _joined_text(parts: object, index: int) -> str:
    texts = [
        part.get("text") if isinstance(part, dict) else None for part in (parts if isinstance(parts, list) else [None])
    ]
    if not all(isinstance(text, str) for text in texts):
        raise field_error("input", "its reasoning must be a list of texts", item=index)
    return "\n".join(map(str, texts))
