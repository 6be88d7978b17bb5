"""Adapts what OpenAI's API allows in the earlier replies of a conversation, and a chat template does not."""

import re
from typing import Any

from omni_server.protocol.fields import Fields
from omni_server.protocol.forms import as_list

_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
# An escaped backslash, a pair of surrogates, or else one that stands alone.
_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def adapt_messages(fields: Fields) -> None:
    """Make a refusal plain text, and repair the arguments of calls. The engine refuses whatever is malformed."""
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
    """A model can write half an emoji as a JSON escape, which no tokenizer reads. It becomes U+FFFD."""
    arguments = function.get("arguments")
    if isinstance(arguments, str) and _SURROGATE.search(arguments):
        function["arguments"] = _ESCAPE.sub(lambda match: match[1] or "\\ufffd", arguments)


def _objects_in(value: object) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]
