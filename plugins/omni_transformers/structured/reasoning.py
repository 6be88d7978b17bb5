"""Separates the reasoning at the start of a reply from its answer, as it is written."""

import re

from omni_transformers.structured.call_parser import CallParser
from omni_transformers.structured.pieces import End, Pieces, split_at
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.tool_forms import Call


class ReasoningParser:
    """Returns the answer as content, with any calls still in it. Each state is a method.

    Models sometimes make their calls at the end of their reasoning, and give no answer. Those count as calls. If the
    model goes on, they were only a draft, and stay in the reasoning.
    """

    def __init__(self, shape: ReplyFormat) -> None:
        assert shape.think_tags is not None
        self._opener, self._closer = shape.think_tags
        self._held = ""
        self._state = self._start_of_reasoning if shape.starts_in_reasoning else self._start
        self._form = None if shape.grammar else shape.tool_form  # a grammar does not hold such calls to their schemas
        self._call_parser = CallParser(self._form, shape.tools) if self._form else None
        self._draft = ""  # the end of the reasoning, for as long as it may consist of calls
        self._draft_calls: list[Call] = []

    @property
    def undecided_start(self) -> str:
        """The reply so far, if it may yet turn out to open the reasoning. Otherwise an empty string."""
        return self._held if self._state == self._start else ""

    def shows(self, special_token: str) -> bool:
        return special_token in (self._opener, self._closer)

    def add(self, text: str, end: End | None) -> Pieces:
        if self._state == self._answer:
            return Pieces(text)
        self._held += text
        pieces = Pieces()
        while self._state(pieces, end is not None):
            pass
        if end and self._draft:
            self._add_reasoning(pieces, "", is_last=True)
            if self._draft_calls and not end.is_cut:
                pieces.calls = self._draft_calls
            else:
                pieces.reasoning += self._draft
        return pieces

    def _start(self, pieces: Pieces, is_last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(self._opener):
            self._held = text.removeprefix(self._opener)
            pieces.markers += self._opener
            self._state = self._start_of_reasoning
        elif self._opener.startswith(text) and not is_last:
            return False
        else:
            self._state = self._answer
        return True

    def _start_of_reasoning(self, pieces: Pieces, is_last: bool) -> bool:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._state = self._reasoning
        return bool(self._held)

    def _reasoning(self, pieces: Pieces, is_last: bool) -> bool:
        text, self._held, is_closed = split_at(self._held, self._closer, is_last)
        self._add_reasoning(pieces, text.rstrip() if is_closed else text, is_last=is_closed)
        if is_closed:
            self._held = self._held.removeprefix(self._closer)
            pieces.markers += self._closer
            self._state = self._start_of_answer
        return is_closed

    def _start_of_answer(self, pieces: Pieces, is_last: bool) -> bool:
        self._held = self._held.lstrip("\n")
        if not self._held or (self._draft and self._held.isspace()):
            return False
        pieces.reasoning += self._draft
        self._draft = ""
        self._state = self._answer
        return True

    def _answer(self, pieces: Pieces, is_last: bool) -> bool:
        pieces.content += self._held
        self._held = ""
        return False

    def _add_reasoning(self, pieces: Pieces, text: str, is_last: bool) -> None:
        """Release the reasoning, up to where nothing but calls may follow."""
        if self._form is None or self._call_parser is None:
            pieces.reasoning += text
            return
        parts = re.split(f"(?={re.escape(self._form.opener)})", text)  # in each, any call comes before any content
        for index, part in enumerate(parts, start=1):
            found = self._call_parser.add(part, is_last and index == len(parts))
            self._draft += part
            self._draft_calls += found.calls
            if found.content.strip():
                end = len(self._draft[: len(self._draft) - len(self._call_parser.held)].rstrip())
                pieces.reasoning += self._draft[:end]
                self._draft = self._draft[end:]
                self._draft_calls = []
