"""Takes a reply apart into reasoning, content and tool calls, as it is written.

What looks like a call and does not parse is content, so no text is lost.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.tool_forms import LLAMA, Call

_CLOSING_CHARACTERS = set("}]>")  # a call can end only with one of these


@dataclass
class Pieces:
    """What some text adds to each part of a reply."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser(Protocol):
    def shows(self, special_token: str) -> bool:
        """Whether it must get this special token as text."""

    def add(self, text: str, is_last: bool) -> Pieces:
        """Take more of the reply, and return what is certain by now."""


def make_parser(shape: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> ReplyParser | None:
    """Return the parser for a reply, or None if all of it is content."""
    if shape.response_prefix is not None:
        return _ResponseTemplateParser(shape, tokenizer)
    if not (shape.tool_form or shape.think_tags):
        return None
    return _MarkerParser(shape)


class _MarkerParser:
    """For the forms in `tool_forms`. Each state is a method, which returns whether it has changed the state."""

    def __init__(self, shape: ReplyFormat) -> None:
        self._form = shape.tool_form
        self._tags = shape.think_tags
        self._tool_names = {tool["function"]["name"] for tool in shape.tools}
        self._markers = {*(self._tags or ()), *(self._form.markers if self._form else ())}
        self._held = ""
        self._may_close = False  # whether the newest text could end a call, so that parsing it is worth a try
        self._state = self._start if self._tags else self._start_of_content
        self._skipped = ""  # the characters to drop before the next text
        self._gap = ""  # the whitespace before a marker, which is content after all if no call follows
        if shape.starts_in_reasoning:
            self._state = self._reasoning
            self._skipped = "\n"

    def shows(self, special_token: str) -> bool:
        return special_token in self._markers

    def add(self, text: str, is_last: bool) -> Pieces:
        self._held += text
        self._may_close = not _CLOSING_CHARACTERS.isdisjoint(text)
        pieces = Pieces()
        while True:
            self._held = self._held.lstrip(self._skipped)
            if not self._held:
                return pieces
            self._skipped = ""
            if not self._state(pieces, is_last):
                return pieces

    def _start(self, pieces: Pieces, is_last: bool) -> bool:
        assert self._tags is not None
        text = self._held.lstrip()
        if text.startswith(self._tags[0]):
            self._held = text.removeprefix(self._tags[0])
            self._state = self._reasoning
            self._skipped = "\n"
        elif self._tags[0].startswith(text) and not is_last:
            return False
        else:
            self._state = self._start_of_content
        return True

    def _reasoning(self, pieces: Pieces, is_last: bool) -> bool:
        assert self._tags is not None
        text, is_closed = self._take_up_to(self._tags[1], is_last)
        pieces.reasoning += text.rstrip() if is_closed else text
        if is_closed:
            self._held = self._held.removeprefix(self._tags[1])
            self._state = self._start_of_content
            self._skipped = "\n"
        return is_closed

    def _start_of_content(self, pieces: Pieces, is_last: bool) -> bool:
        text = self._held.lstrip()
        if self._form == LLAMA and text.startswith("{"):
            self._state = self._call
        elif self._form and not text and not is_last:
            return False
        else:
            self._state = self._content
        return True

    def _content(self, pieces: Pieces, is_last: bool) -> bool:
        if self._form is None:
            pieces.content += self._held
            self._held = ""
            return False
        text, is_opened = self._take_up_to(self._form.opener, is_last)
        pieces.content += text.rstrip() if is_opened else text
        if is_opened:
            self._gap = text[len(text.rstrip()) :]
            self._state = self._call
        return is_opened

    def _call(self, pieces: Pieces, is_last: bool) -> bool:
        assert self._form is not None
        has_opener = self._held.startswith(self._form.opener)
        may_be_call = not has_opener or self._form.may_begin_call(self._held)
        found = self._form.read(self._held, is_last) if may_be_call and (is_last or self._may_close) else None
        # Without an opener, only the name tells a call from an answer in JSON.
        if found and (has_opener or found[0][0].name in self._tool_names):
            calls, self._held = found
            pieces.calls += calls
            self._state = self._start_of_content
            self._skipped = " \n;"
        elif is_last or not may_be_call:  # a real call may come later
            end = len(self._form.opener) if has_opener else 0
            pieces.content += self._gap + self._held[:end]
            self._held = self._held[end:]
            self._state = self._content
        else:
            return False
        self._gap = ""
        return True

    def _take_up_to(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """Take the text before a marker, or else all that cannot be its start or the whitespace before that."""
        index = self._held.find(marker)
        if index >= 0:
            text, self._held = self._held[:index], self._held[index:]
            return text, True
        end = len(self._held)
        if not is_last:
            begun = next((size for size in range(len(marker), 0, -1) if self._held.endswith(marker[:size])), 0)
            end = len(self._held[: end - begun].rstrip())
        text, self._held = self._held[:end], self._held[end:]
        return text, False


class _ResponseTemplateParser:
    """For a model whose tokenizer describes its replies to transformers' own parser."""

    def __init__(self, shape: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> None:
        self._parser = tokenizer.get_response_parser(prefix=shape.response_prefix, tools=list(shape.tools) or None)
        self._unexplained = ""  # the text since the parser last gave anything
        self._has_failed = False

    def shows(self, special_token: str) -> bool:
        return True

    def add(self, text: str, is_last: bool) -> Pieces:
        self._unexplained += text
        pieces = Pieces()
        if not self._has_failed:
            try:
                events = self._parser.feed(text)
                if is_last:
                    events += self._parser.finalize()[1]
                for event in events:
                    _add_event(pieces, event)
            except (ValueError, LookupError, TypeError):
                self._has_failed = True
        if self._has_failed:
            pieces = Pieces(content=self._unexplained)
        if pieces != Pieces():
            self._unexplained = ""
        return pieces


def _add_event(pieces: Pieces, event: dict[str, Any]) -> None:
    if event["field"] == "tool_calls":
        if event["type"] == "region_close":
            value = event["value"]
            pieces.calls += map(_as_call, value if isinstance(value, list) else [value])
    elif event["type"] == "region_chunk" and event["field"] == "content":
        pieces.content += event["text"]
    elif event["type"] == "region_chunk":
        pieces.reasoning += event["text"]


def _as_call(value: dict[str, Any]) -> Call:
    function = value["function"]
    arguments = function.get("arguments", {})
    return Call(str(function["name"]), arguments if isinstance(arguments, str) else json.dumps(arguments))
