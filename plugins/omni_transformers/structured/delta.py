"""What the parsers of a reply return, and how they look for a marker in a text that is still growing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from omni_transformers.tools.formats import ParsedToolCall


class ReplyEnd(NamedTuple):
    """How a reply has ended."""

    is_cut: bool  # by `max_tokens` or by the request's `stop_token_ids`, and not by the model
    token: str = ""  # the spelling of its end token, if that is a special one


@dataclass(slots=True)
class ReplyDelta:
    """What some text adds to each part of a reply."""

    content: str = ""
    reasoning: str = ""
    calls: list[ParsedToolCall] = field(default_factory=list)
    markers: str = ""  # those that were taken out around the reasoning


def split_at(text: str, marker: str, is_last: bool) -> tuple[str, str, bool]:
    """Split a text before a marker, and say whether that was found.

    If it was not, the second part is the end that could be its start, with the whitespace before that.
    """
    index = text.find(marker)
    if index >= 0:
        return text[:index], text[index:], True
    end = len(text)
    if not is_last:
        begun = next((size for size in range(len(marker), 0, -1) if text.endswith(marker[:size])), 0)
        end = len(text[: end - begun].rstrip())
    return text[:end], text[end:], False
