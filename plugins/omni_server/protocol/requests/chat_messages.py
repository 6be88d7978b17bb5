"""Rewrites the parts of a conversation that OpenAI's API allows and a chat template cannot read."""

import re
from typing import Any

from omni_server.protocol.parsing.forms import as_list
from omni_server.protocol.requests.fields import Fields

_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
# An escaped backslash, a pair of surrogates, or else one that stands alone.
_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def adapt_messages(fields: Fields) -> None:
    """Make a refusal plain text, and repair the arguments of tool calls. The engine validates the rest."""
    for message in _objects_in(fields.get("messages")):
        if message.get("refusal") and message.get("content") is None:
            message["content"] = message.pop("refusal")
        for part in _objects_in(message.get("content")):
            if part.get("type") == "refusal":
                part.update(type="text", text=part.pop("refusal", None))
        for call in _objects_in(message.get("tool_calls")):
            for function in _objects_in(call.get("function")):
                _repair_arguments(function)


def _repair_arguments(function: dict[str, Any]) -> None:
    """Replace each lone surrogate with U+FFFD. A model can write one as a JSON escape, and no tokenizer reads it."""
    arguments = function.get("arguments")
    if isinstance(arguments, str) and _SURROGATE.search(arguments):
        function["arguments"] = _ESCAPE.sub(lambda match: match[1] or "\\ufffd", arguments)


def _objects_in(value: object) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]
