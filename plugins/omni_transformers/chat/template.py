"""Renders a conversation with the model's chat template, and refuses what the template would ignore."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from omni_core import InvalidRequestError

Message = dict[str, Any]  # a role, a content, and whatever other keys a template reads
TemplateOptions = Mapping[str, object]  # a request's `chat_template_kwargs`

_OPTIONS_OF_EVERY_TEMPLATE = {"add_generation_prompt", "continue_final_message"}
_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_QUOTED_WORD = re.compile(r"""(?<=["'])[\w.-]+(?=["'])""")
_MESSAGE_KEYS = {"role", "content", "name", "type", "text", "tool_calls"}  # templates quote these, but not as roles
# A marker holds a message's index. It is all digits, as no filter of a template changes those.
_MARKER = "4071935{}5391704"
_MARKER_PATTERN = re.compile(_MARKER.format(r"(\d+)"))


class ChatTemplate:
    """The chat template of a tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # These would reach transformers itself, and not the template.
        self._reserved_options = set(inspect.signature(tokenizer.apply_chat_template).parameters)

    def normalize(self, messages: list[Message]) -> list[Message]:
        """Copy the messages, each with a role that the template knows and with one string as its content."""
        template_roles = set(_QUOTED_WORD.findall(self._tokenizer.get_chat_template())) - _MESSAGE_KEYS
        normalized = []
        for index, message in enumerate(messages):
            role = _role_of(message, index, template_roles)
            normalized.append({**message, "role": role, "content": _text_of(message, index)})
        return normalized

    def render(self, messages: list[Message], options: TemplateOptions) -> str:
        """Return the conversation as the text that the model is to continue."""
        for name in options.keys() - _OPTIONS_OF_EVERY_TEMPLATE:
            if name in self._reserved_options or name not in self._tokenizer.get_chat_template():
                raise InvalidRequestError(f"chat_template_kwargs: the model's template takes no {name!r}")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def check_nothing_dropped(self, messages: list[Message], options: TemplateOptions) -> None:
        """Refuse a message that the template leaves out, for its role or for its place in the conversation.

        A template may edit a text, so the texts themselves cannot be searched for. Each is rendered with a marker at
        its end instead, and the markers are searched for.
        """
        marked_messages = list(messages)
        marked_indices = set()
        for index, message in enumerate(messages):
            if message["content"].strip() and not message.get("tool_calls"):  # a call is shown in place of its text
                marked_messages[index] = {**message, "content": message["content"] + _MARKER.format(index)}
                marked_indices.add(index)
        try:
            text = self.render(marked_messages, options)
        except Exception:  # a marker has upset the template, which shows that it parses the texts
            return

        dropped_indices = marked_indices - {int(index) for index in _MARKER_PATTERN.findall(text)}
        if dropped_indices:
            index = min(dropped_indices)
            raise InvalidRequestError(
                f"messages.{index} would be ignored, as the model's chat template leaves out a message with the role "
                f"{messages[index]['role']!r} at that place"
            )


def _role_of(message: Message, index: int, template_roles: set[str]) -> str:
    """Return the role under which the template is to get the message. `template_roles` are those that it names."""
    role = message.get("role")
    if not role or not isinstance(role, str):
        raise InvalidRequestError(f"messages.{index} needs a role")
    if role in template_roles:
        return role
    if role == "developer":  # OpenAI's newer name for the system role
        return "system"
    if role not in _COMMON_ROLES:
        raise InvalidRequestError(
            f"messages.{index} has the role {role[:40]!r}, which the model's chat template does not know; "
            f"use one of: {', '.join(_COMMON_ROLES)}"
        )
    return role


def _text_of(message: Message, index: int) -> str:
    """Return the message's content as one string. A list of text parts is joined with line breaks."""
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InvalidRequestError(f"messages.{index} has a part that is not text, and this model reads text only")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequestError(f"messages.{index} needs text as its content")
    try:
        content.encode()
    except UnicodeError:
        raise InvalidRequestError(f"messages.{index} is not valid Unicode") from None
    return content
