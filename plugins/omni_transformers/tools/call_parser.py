"""Finds the tool calls in a reply's answer, as it is written.

What looks like a call and does not parse is content, so no text is lost.
"""

from omni_transformers.structured.delta import GrowthWatch, ReplyDelta, split_at
from omni_transformers.tools.formats import LLAMA, ToolFormat, Tools

_CLOSING_CHARACTERS = set("}]>")  # a call can end only with one of these


class CallParser:
    """A state machine for one `ToolFormat`. Each state is a method, which returns whether the state has changed."""

    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self._form = form
        self._tool_names = {tool["function"]["name"] for tool in tools}
        self.held = ""  # the end of the text, which is not known to be content or a call yet
        self._may_close = False  # whether the newest text could end a call, so that parsing it is worth a try
        self._growth = GrowthWatch()
        self._state = self._start_of_content
        self._skipped = ""  # the characters to drop before the next text
        self._gap = ""  # the whitespace before a marker, which is content after all if no call follows

    def add(self, text: str, is_last: bool) -> ReplyDelta:
        """Take more of the answer, and return what is certain by now."""
        self.held += text
        self._may_close = not _CLOSING_CHARACTERS.isdisjoint(text)
        delta = ReplyDelta()
        while True:
            self.held = self.held.lstrip(self._skipped)
            if not self.held:
                return delta
            self._skipped = ""
            if not self._state(delta, is_last):
                return delta

    def _start_of_content(self, delta: ReplyDelta, is_last: bool) -> bool:
        text = self.held.lstrip()
        if self._form == LLAMA and text.startswith("{"):
            self._state = self._call
        elif not text and not is_last:
            return False
        else:
            self._state = self._content
        return True

    def _content(self, delta: ReplyDelta, is_last: bool) -> bool:
        text, self.held, is_opened = split_at(self.held, self._form.opener, is_last)
        delta.content += text.rstrip() if is_opened else text
        if is_opened:
            self._gap = text[len(text.rstrip()) :]
            self._state = self._call
        return is_opened

    def _call(self, delta: ReplyDelta, is_last: bool) -> bool:
        has_opener = self.held.startswith(self._form.opener)
        may_be_call = not has_opener or self._form.may_begin_call(self.held)
        found = self._form.read(self.held, is_last) if may_be_call and (is_last or self._may_close) else None
        # Without an opener, only the name tells a call from an answer in JSON.
        if found and (has_opener or found[0][0].name in self._tool_names):
            calls, self.held = found
            delta.calls += calls
            self._state = self._start_of_content
            self._skipped = " \n;"
        elif is_last or not may_be_call:  # a real call may come later
            end = len(self._form.opener) if has_opener else 0
            delta.content += self._gap + self.held[:end]
            self.held = self.held[end:]
            self._state = self._content
        else:
            begun = self._form.read_start(self.held) if self._growth.has_grown(self.held) else None
            delta.begun_call = begun if begun and begun.name in self._tool_names else None
            return False
        self._gap = ""
        return True
