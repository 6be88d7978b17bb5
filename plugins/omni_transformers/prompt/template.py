"""Renders a conversation with the model's chat template, and refuses what the template would ignore."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from omni_core import ChatRequest, InvalidRequestError
from omni_transformers.prompt.control_tokens import ControlTokens
from omni_transformers.prompt.messages import (
    SYSTEM_ROLES,
    Message,
    normalize,
    parts_of,
    text_of,
    with_alternating_turns,
    with_one_system_message,
    with_text_after,
    without_system_message,
)
from omni_transformers.tools.formats import CALL_MARKERS, HARMONY, Tools
from omni_transformers.tools.messages import ToolMessages, check_tool_calls, with_parsed_arguments

_OPTIONS_OF_EVERY_TEMPLATE = {"add_generation_prompt", "continue_final_message"}
_QUOTED_WORD = re.compile(r"""(?<=["'])[\w.-]+(?=["'])""")
_MESSAGE_KEYS = {"role", "content", "name", "type", "text", "tool_calls"}  # templates quote these, but not as roles
_THINK_TAGS = ("<think>", "</think>")
_OTHER_THINK_TAGS = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)
_SPLIT_AT = re.compile(r"""\.split\(["']([^"']{2,})["']""")
_SWITCH_NAMES = ("enable_thinking", "thinking")  # templates have one of these names for the switch of their reasoning
_READS_THINKING = re.compile(r"(?<![\w.])thinking(?: is (?:not )?(?:un)?defined| ?\| ?default)")
# A marker holds a message's index. It is all digits, as no filter of a template changes those.
_MARKER = "4071935{}5391704"
_MARKER_PATTERN = re.compile(_MARKER.format(r"(\d+)"))


Arrangement = Callable[[list[Message]], list[Message]]


class Conversation(NamedTuple):
    """All that goes into a template."""

    messages: list[Message]  # normalised
    options: Mapping[str, object]
    tools: Tools = ()
    has_tools_as_text: bool = False  # whether tools, calls and answers go around the template's own handling of them


class ChatTemplate:
    """The chat template of a tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, picture_tokens: Collection[str] = ()) -> None:
        """`picture_tokens` are the control tokens of the model's processor of pictures."""
        self._tokenizer = tokenizer
        self.control_tokens = ControlTokens(tokenizer, picture_tokens)
        # These would reach transformers itself, and not the template.
        self._reserved_options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}

    @cached_property
    def source(self) -> str:
        return self._tokenizer.get_chat_template()

    @cached_property
    def has_reasoning(self) -> bool:
        return any(tag in self.source for tag in self.think_tags)

    @cached_property
    def think_tags(self) -> tuple[str, str]:
        return next((tags for tags in _OTHER_THINK_TAGS if tags[0] in self.source), _THINK_TAGS)

    @cached_property
    def tool_messages(self) -> ToolMessages:
        return ToolMessages(lambda messages, tools: self._apply(messages, {}, tools))

    def normalize(self, messages: list[Message]) -> list[Message]:
        """Copy the messages, each with a role that the template knows."""
        template_roles = set(_QUOTED_WORD.findall(self.source)) - _MESSAGE_KEYS
        normalized = [normalize(message, index, template_roles) for index, message in enumerate(messages)]
        for index, message in enumerate(normalized):
            check_tool_calls(message, index)
        return [with_parsed_arguments(message) for message in normalized]

    def options_for(self, request: ChatRequest) -> dict[str, object]:
        """The template's arguments. A switch for reasoning means nothing to a model that has none, and is left out."""
        options = dict(request.chat_template_kwargs or {})
        effort = request.reasoning_effort
        switches = [options.pop(name) for name in _SWITCH_NAMES if name in options]
        if effort:
            switches.append(effort != "none")
        if effort and "reasoning_effort" in self.source:
            options.setdefault("reasoning_effort", effort)
        if switches and self._switch_name:
            options[self._switch_name] = switches[0]
        elif switches and not switches[0] and self.has_reasoning and options.get("reasoning_effort") != "none":
            field = "reasoning_effort" if effort == "none" else "chat_template_kwargs"
            raise InvalidRequestError(f"{field}: this model's template has no switch for its reasoning")

        for name in options.keys() - _OPTIONS_OF_EVERY_TEMPLATE:
            if name in self._reserved_options or name not in self.source:
                raise InvalidRequestError(f"chat_template_kwargs: the model's template takes no {name!r}")
        return {"add_generation_prompt": not options.get("continue_final_message"), **options}

    def is_reasoning_off(self, options: Mapping[str, object]) -> bool:
        """Whether the template's arguments, as `options_for` returns them, tell the model not to reason."""
        return options.get(self._switch_name) is False or options.get("reasoning_effort") == "none"

    def render(self, conversation: Conversation) -> tuple[str, list[Message]]:
        """Return the text that the model is to continue, and the messages in the order in which it has them.

        Many templates take only one system message, at the start, and some take none. If the template refuses the
        conversation or drops a message, the system messages are joined, and then moved into the user's first message.
        Last, messages of the user that follow each other are joined.
        The text is for the tokenizer that `control_tokens` names.
        """
        conversation = self._escaped(conversation)
        arrangements: list[Arrangement] = [list]
        if any(message["role"] in SYSTEM_ROLES for message in conversation.messages):
            arrangements += [with_one_system_message, without_system_message]
        if any(first["role"] == second["role"] == "user" for first, second in pairwise(conversation.messages)):
            arrangements.append(with_alternating_turns)
        for arrange in arrangements[:-1]:
            with suppress(Exception):  # a template refuses by raising
                return self._render_whole(conversation, arrange)
        return self._render_whole(conversation, arrangements[-1])

    @cached_property
    def _switch_name(self) -> str:
        """The argument that turns the model's reasoning on and off, or an empty string."""
        if "enable_thinking" in self.source:
            return "enable_thinking"
        return "thinking" if _READS_THINKING.search(self.source) else ""

    @cached_property
    def _reply_markers(self) -> set[str]:
        """The control tokens that belong inside a reply. A template splits a reply to find its reasoning."""
        think_tags = () if self.tool_messages.form == HARMONY else self.think_tags  # those would begin a new message
        return {*think_tags, *CALL_MARKERS, *_SPLIT_AT.findall(self.source)}

    def _escaped(self, conversation: Conversation) -> Conversation:
        """Escape the control tokens in all that the caller gave. That includes replies, which may quote the user."""
        escape = self.control_tokens.escape
        messages = []
        for message in conversation.messages:
            kept = self._reply_markers if message["role"] == "assistant" else ()
            content = message["content"]
            if isinstance(content, str):
                content = escape(content, kept)
            else:
                content = [part if part["type"] == "image" else escape(part, kept) for part in content]
            messages.append({**escape({**message, "content": ""}), "role": message["role"], "content": content})
        return conversation._replace(
            messages=messages, options=escape(conversation.options), tools=escape(conversation.tools)
        )

    def _render_whole(self, conversation: Conversation, arrange: Arrangement) -> tuple[str, list[Message]]:
        rendered = self._render(conversation._replace(messages=arrange(conversation.messages)))
        self._check_nothing_dropped(conversation, arrange)
        return rendered

    def _render(self, conversation: Conversation) -> tuple[str, list[Message]]:
        messages, options, tools, has_tools_as_text = conversation
        if has_tools_as_text:
            messages = self.tool_messages.as_plain_text(messages, tools)
            tools = ()
        elif tools or any("tool_calls" in message for message in messages):
            messages = self.tool_messages.for_template(messages)
        return self._apply(messages, options, tools), messages

    def _check_nothing_dropped(self, conversation: Conversation, arrange: Arrangement) -> None:
        """Refuse a message that the template leaves out, for its role or for its place in the conversation.

        A template may edit a text, so the texts themselves cannot be searched for. Each is rendered with a marker at
        its end instead, and the markers are searched for.
        """
        messages = conversation.messages
        marked_messages = list(messages)
        marked_indices = set()
        for index, message in enumerate(messages):
            if text_of(message).strip() and not message.get("tool_calls"):  # a call is shown in place of its text
                marked_messages[index] = with_text_after(message, _MARKER.format(index))
                marked_indices.add(index)
        try:
            text, _ = self._render(conversation._replace(messages=arrange(marked_messages)))
        except Exception:  # a marker has upset the template, which shows that it parses the texts
            return

        dropped_indices = marked_indices - {int(index) for index in _MARKER_PATTERN.findall(text)}
        if dropped_indices:
            index = max(dropped_indices)
            raise InvalidRequestError(
                f"messages.{index} would be ignored, as the model's chat template leaves out a message with the role "
                f"{messages[index]['role']!r} at that place"
            )

    def _apply(self, messages: list[Message], options: Mapping[str, object], tools: Tools) -> str:
        messages = [self._with_templates_content(message) for message in messages]
        return self._tokenizer.apply_chat_template(messages, tools=list(tools) or None, tokenize=False, **options)

    def _with_templates_content(self, message: Message) -> Message:
        """The template writes only a placeholder for a picture, so it does not get the picture."""
        if isinstance(message["content"], str) and not self._needs_parts:
            return message
        parts = [{"type": "image"} if part["type"] == "image" else part for part in parts_of(message)]
        return {**message, "content": parts}

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some vision models take only lists of parts."""

        def shows(content: object) -> bool:
            try:
                text = self._tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
            except Exception:
                return False
            return "probe" in text and "'probe'" not in text

        return not shows("probe") and shows([{"type": "text", "text": "probe"}])
