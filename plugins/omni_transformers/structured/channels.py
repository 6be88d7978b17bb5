"""Takes apart a reply in gpt-oss's harmony format, whose reasoning, answer and calls are messages on channels."""

import re

from omni_transformers.structured.delta import GrowthWatch, ReplyDelta, ReplyEnd, split_at
from omni_transformers.tools.formats import NAME, ParsedToolCall, read_json_arguments, start_of_json_call

_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_HEADER_END = "<|message|>"
_END = "<|end|>"
_OTHER_ENDS = ("<|call|>", "<|return|>")
_RECIPIENT = re.compile(rf"to=(?:functions\.({NAME}))?")


class ChannelParser:
    """A state machine whose states are methods. A call that is cut short or does not parse is content."""

    def __init__(self, separates_reasoning: bool) -> None:
        self._separates_reasoning = separates_reasoning
        self._held = ""
        self._header = ""  # of the message that is being written
        self._growth = GrowthWatch()
        self._state = self._read_header

    def needs_special_token(self, special_token: str) -> bool:
        return special_token in (*_HEADER_STARTS, _HEADER_END, "<|constrain|>", _END, *_OTHER_ENDS)

    def add(self, text: str, end: ReplyEnd | None) -> ReplyDelta:
        self._held += _END if text in _OTHER_ENDS else text
        delta = ReplyDelta()
        while self._state(delta, end is not None):
            pass
        return delta

    def _read_header(self, delta: ReplyDelta, is_last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(_HEADER_STARTS):
            if _HEADER_END not in text:
                return False
            header, _, self._held = text.partition(_HEADER_END)
            self._header = header + _HEADER_END
        elif any(start.startswith(text) for start in _HEADER_STARTS) and not (is_last and text):
            return False
        else:  # the model has left the header out
            self._header = ""
        self._state = self._read_call if _RECIPIENT.search(self._header) else self._read_text
        if self._state == self._read_text and self._is_analysis and not self._separates_reasoning:
            delta.content += self._header
        return True

    def _read_text(self, delta: ReplyDelta, is_last: bool) -> bool:
        text, self._held, is_closed = split_at(self._held, _END, is_last)
        if self._is_analysis and self._separates_reasoning:
            delta.reasoning += text
        else:
            delta.content += text + _END * (is_closed and self._is_analysis)
        return is_closed and self._close(delta)

    def _read_call(self, delta: ReplyDelta, is_last: bool) -> bool:
        recipient = _RECIPIENT.search(self._header)
        if _END not in self._held and not is_last:
            if recipient and recipient[1] and self._growth.has_grown(self._held):
                delta.begun_call = start_of_json_call(recipient[1], self._held.lstrip())
            return False
        text, self._held, _ = split_at(self._held, _END, is_last=True)
        arguments = read_json_arguments(text)
        if recipient and recipient[1] and arguments is not None:
            delta.calls.append(ParsedToolCall(recipient[1], arguments))
        else:
            delta.content += self._header + text
        return self._close(delta)

    def _close(self, delta: ReplyDelta) -> bool:
        delta.markers += _END * self._held.startswith(_END)
        self._held = self._held.removeprefix(_END)
        self._state = self._read_header
        return True

    @property
    def _is_analysis(self) -> bool:
        return "<|channel|>analysis" in self._header
