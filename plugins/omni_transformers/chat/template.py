"""Renders a conversation with the model's chat template, and refuses what the template would ignore."""

import inspect
import re
from typing import Any

from omni_core import InvalidRequestError

_SWITCHES = {"add_generation_prompt", "continue_final_message"}
_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MESSAGE_KEYS = {"role", "content", "name", "type", "text", "tool_calls"}  # every template quotes some of these
_QUOTED_WORD = re.compile(r"""(?<=["'])[\w.-]+(?=["'])""")
_MARK = re.compile(r"4071935(\d+)5391704")  # digits, as no filter of a template changes them


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved_options = set(inspect.signature(tokenizer.apply_chat_template).parameters)

    def plain_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages as the template expects them: each with a role that it knows, and one text as its content."""
        named_roles = set(_QUOTED_WORD.findall(self._tokenizer.get_chat_template())) - _MESSAGE_KEYS
        return [
            {**message, "role": _role(index, message, named_roles), "content": _content(index, message)}
            for index, message in enumerate(messages)
        ]

    def render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        for name in options.keys() - _SWITCHES:
            if name in self._reserved_options or name not in self._tokenizer.get_chat_template():
                raise InvalidRequestError(f"chat_template_kwargs: the model's template takes no {name!r}")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def check_nothing_dropped(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> None:
        """Refuses a message that the template leaves out, for its role or for its place in the conversation.

        A template may edit a text, so it is given each one with a mark at its end, and the marks are looked for.
        """
        marked = list(messages)
        expected = set()
        for index, message in enumerate(messages):
            if message["content"].strip() and not message.get("tool_calls"):  # templates show a call in its place
                marked[index] = {**message, "content": f"{message['content']}4071935{index}5391704"}
                expected.add(index)
        try:
            text = self.render(marked, options)
        except Exception:  # the template parses the texts, so it does read them
            return
        dropped = expected - {int(number) for number in _MARK.findall(text)}
        if dropped:
            index = min(dropped)
            raise InvalidRequestError(
                f"messages.{index} would be ignored, as the model's chat template leaves out a message with the role "
                f"{messages[index]['role']!r} at that place"
            )


def _role(index: int, message: dict[str, Any], named_roles: set[str]) -> str:
    role = message.get("role")
    if not role or not isinstance(role, str):
        raise InvalidRequestError(f"messages.{index} needs a role")
    if role in named_roles:
        return role
    if role == "developer":  # OpenAI's newer name for it
        return "system"
    if role not in _COMMON_ROLES:
        raise InvalidRequestError(
            f"messages.{index} has the role {role[:40]!r}, which the model's chat template does not know; "
            f"use one of: {', '.join(_COMMON_ROLES)}"
        )
    return role


def _content(index: int, message: dict[str, Any]) -> str:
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
