"""Takes a reply apart as it is written. Reasoning comes off first, then stop strings count, then calls are found."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from omni_transformers.output.stop_strings import StopStringFilter
from omni_transformers.structured.channels import ChannelParser
from omni_transformers.structured.delta import ReplyDelta, ReplyEnd
from omni_transformers.structured.reasoning import ReasoningParser
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.template_parser import TemplateParser
from omni_transformers.tools.call_parser import CallParser


class ReplyParser:
    """Parses one reply. A stop string counts in its reasoning only if it has a special token or a reasoning tag."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> None:
        self._first_parser: TemplateParser | ChannelParser | ReasoningParser | None = None
        if reply_format.response_prefix is not None:
            self._first_parser = TemplateParser(reply_format, tokenizer)
        elif reply_format.has_channels:
            self._first_parser = ChannelParser(separates_reasoning=reply_format.think_tags is not None)
        elif reply_format.think_tags:
            self._first_parser = ReasoningParser(reply_format)
        tool_format = None if reply_format.has_channels else reply_format.tool_format
        self._call_parser = CallParser(tool_format, reply_format.tools) if tool_format else None
        self._call_markers = tool_format.markers if tool_format else ()
        self._expects_reasoning = reply_format.expects_reasoning
        self._stop_strings: Sequence[str] = ()
        self._stop_filter: StopStringFilter | None = None
        self.found_stop_string = False

    def set_stop_strings(self, stop_strings: Sequence[str]) -> None:
        """Look for stop strings from here on."""
        self._stop_strings = stop_strings
        self._stop_filter = StopStringFilter(stop_strings) if stop_strings else None

    def add(self, text: str, special_token: str = "", end: ReplyEnd | None = None) -> ReplyDelta:
        """Take a token's text, and its spelling if it is a special one. Return what is certain by now."""
        is_parsed = bool(special_token) and self._parser_needs(special_token) and not (end and end.token)
        if is_parsed:
            text += special_token
        delta = self._first_parser.add(text, end) if self._first_parser else ReplyDelta(text)
        if self._stop_filter:
            self._apply_stop_strings(delta, special_token, is_parsed, is_last=end is not None)
        if self._call_parser:
            answer = self._call_parser.add(delta.content, is_last=end is not None or self.found_stop_string)
            delta.content = answer.content
            delta.calls += answer.calls
            delta.begun_call = answer.begun_call
        return delta

    def _apply_stop_strings(self, delta: ReplyDelta, special_token: str, is_parsed: bool, is_last: bool) -> None:
        """Cut the content at a stop string, and hold back what may be the start of one."""
        assert self._stop_filter is not None
        if not is_last and self._first_parser and self._stops_now(special_token):
            rest = self._first_parser.add("", ReplyEnd(is_cut=True))
            delta.content += rest.content
            delta.reasoning += rest.reasoning
        taken_out = delta.markers or (special_token if is_parsed and special_token not in delta.content else "")
        if taken_out and any(taken_out in stop_string for stop_string in self._stop_strings):
            self._stop_filter.add_special_token(taken_out)
        self._stop_filter.add_text(delta.content)
        self._stop_filter.add_special_token("" if is_parsed else special_token)
        delta.content = self._stop_filter.release(is_last)
        self.found_stop_string = self._stop_filter.found

    def _stops_now(self, special_token: str) -> bool:
        """Whether the reply is sure to stop, so that the first parser must give up the text that it holds back."""
        if special_token in self._stop_strings:
            return True
        if self._expects_reasoning or not isinstance(self._first_parser, ReasoningParser):
            return False
        start = self._first_parser.undecided_start
        return bool(start) and any(stop_string in start for stop_string in self._stop_strings)

    def _parser_needs(self, special_token: str) -> bool:
        """Whether a parser must get this special token as text."""
        return any(special_token in marker for marker in self._call_markers) or bool(
            self._first_parser and self._first_parser.needs_special_token(special_token)
        )
