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
    begun_call: ParsedToolCall | None = None  # the one after those, with all of its arguments that is certain so far
    markers: str = ""  # those that were taken out around the reasoning


class GrowthWatch:
    """Says when an unfinished call is worth reading again. A long one is read less often, so the work stays linear."""

    def __init__(self) -> None:
        self._length = 0

    def has_grown(self, text: str) -> bool:
        if 0 <= len(text) - self._length <= len(text) // 128:
            return False
        self._length = len(text)
        return True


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
