"""Separates the reasoning at the start of a reply from its answer, as it is written."""

import re

from omni_transformers.structured.delta import ReplyDelta, ReplyEnd, split_at
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.tools.call_parser import CallParser
from omni_transformers.tools.formats import ParsedToolCall


class ReasoningParser:
    """A state machine whose states are methods. It returns the answer as content, with any calls still in it.

    Models sometimes make their calls at the end of their reasoning, and give no answer. Those count as calls. If the
    model goes on, they were only a draft, and stay in the reasoning.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        assert reply_format.think_tags is not None
        self._opener, self._closer = reply_format.think_tags
        self._held = ""
        self._state = self._start_of_reasoning if reply_format.starts_in_reasoning else self._start
        # A grammar does not hold calls in the reasoning to their schemas.
        self._form = None if reply_format.grammar else reply_format.tool_format
        self._call_parser = CallParser(self._form, reply_format.tools) if self._form else None
        self._draft = ""  # the end of the reasoning, for as long as it may consist of calls
        self._draft_calls: list[ParsedToolCall] = []

    @property
    def undecided_start(self) -> str:
        """The reply so far, if it may yet turn out to open the reasoning. Otherwise an empty string."""
        return self._held if self._state == self._start else ""

    def needs_special_token(self, special_token: str) -> bool:
        return special_token in self._opener or special_token in self._closer

    def add(self, text: str, end: ReplyEnd | None) -> ReplyDelta:
        if self._state == self._answer:
            return ReplyDelta(text)
        self._held += text
        delta = ReplyDelta()
        while self._state(delta, end is not None):
            pass
        if end and self._draft:
            self._add_reasoning(delta, "", is_last=True)
            if self._draft_calls and not end.is_cut:
                delta.calls = self._draft_calls
            else:
                delta.reasoning += self._draft
        return delta

    def _start(self, delta: ReplyDelta, is_last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(self._opener):
            self._held = text.removeprefix(self._opener)
            delta.markers += self._opener
            self._state = self._start_of_reasoning
        elif self._opener.startswith(text) and not is_last:
            return False
        else:
            self._state = self._answer
        return True

    def _start_of_reasoning(self, delta: ReplyDelta, is_last: bool) -> bool:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._state = self._reasoning
        return bool(self._held)

    def _reasoning(self, delta: ReplyDelta, is_last: bool) -> bool:
        text, self._held, is_closed = split_at(self._held, self._closer, is_last)
        self._add_reasoning(delta, text.rstrip() if is_closed else text, is_last=is_closed)
        if is_closed:
            self._held = self._held.removeprefix(self._closer)
            delta.markers += self._closer
            self._state = self._start_of_answer
        return is_closed

    def _start_of_answer(self, delta: ReplyDelta, is_last: bool) -> bool:
        self._held = self._held.lstrip("\n")
        if not self._held or (self._draft and self._held.isspace()):
            return False
        delta.reasoning += self._draft
        self._draft = ""
        self._state = self._answer
        return True

    def _answer(self, delta: ReplyDelta, is_last: bool) -> bool:
        delta.content += self._held
        self._held = ""
        return False

    def _add_reasoning(self, delta: ReplyDelta, text: str, is_last: bool) -> None:
        """Release the reasoning, up to where nothing but calls may follow."""
        if self._form is None or self._call_parser is None:
            delta.reasoning += text
            return
        parts = re.split(f"(?={re.escape(self._form.opener)})", text)  # in each, any call comes before any content
        for index, part in enumerate(parts, start=1):
            found = self._call_parser.add(part, is_last and index == len(parts))
            self._draft += part
            self._draft_calls += found.calls
            if found.content.strip():
                end = len(self._draft[: len(self._draft) - len(self._call_parser.held)].rstrip())
                delta.reasoning += self._draft[:end]
                self._draft = self._draft[end:]
                self._draft_calls = []
