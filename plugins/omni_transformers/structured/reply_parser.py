"""Takes a reply apart as it is written. Reasoning comes off first, then stop strings count, then calls are found."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from omni_transformers.output.stop_strings import StopStringFilter
from omni_transformers.structured.call_parser import CallParser
from omni_transformers.structured.pieces import End, Pieces
from omni_transformers.structured.reasoning import ReasoningParser
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.template_parser import TemplateParser


class ReplyParser:
    """A stop string counts in the answer. In the reasoning, only a special token or a tag around it can make one."""

    def __init__(self, shape: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> None:
        self._first_parser: TemplateParser | ReasoningParser | None = None
        if shape.response_prefix is not None:
            self._first_parser = TemplateParser(shape, tokenizer)
        elif shape.think_tags:
            self._first_parser = ReasoningParser(shape)
        self._call_parser = CallParser(shape.tool_form, shape.tools) if shape.tool_form else None
        self._call_markers = shape.tool_form.markers if shape.tool_form else ()
        self._expects_reasoning = shape.expects_reasoning
        self._stop_strings: Sequence[str] = ()
        self._stop_filter: StopStringFilter | None = None
        self.found_stop_string = False

    def watch_for(self, stop_strings: Sequence[str]) -> None:
        """Look for stop strings from here on."""
        self._stop_strings = stop_strings
        self._stop_filter = StopStringFilter(stop_strings) if stop_strings else None

    def add(self, text: str, special_token: str = "", end: End | None = None) -> Pieces:
        """Take a token's text, and its spelling if it is a special one. Return what is certain by now."""
        is_shown = bool(special_token) and self._shows(special_token) and not (end and end.token)
        if is_shown:
            text += special_token
        pieces = self._first_parser.add(text, end) if self._first_parser else Pieces(text)
        if self._stop_filter:
            self._apply_stop_strings(pieces, special_token, is_shown, is_last=end is not None)
        if self._call_parser:
            answer = self._call_parser.add(pieces.content, is_last=end is not None or self.found_stop_string)
            pieces.content = answer.content
            pieces.calls += answer.calls
        return pieces

    def _apply_stop_strings(self, pieces: Pieces, special_token: str, is_shown: bool, is_last: bool) -> None:
        """Cut the content at a stop string, and hold back what may be the start of one."""
        assert self._stop_filter is not None
        if not is_last and self._first_parser and self._stops_now(special_token):
            rest = self._first_parser.add("", End(is_cut=True))
            pieces.content += rest.content
            pieces.reasoning += rest.reasoning
        taken_out = pieces.markers or (special_token if is_shown and special_token not in pieces.content else "")
        if taken_out and any(taken_out in stop_string for stop_string in self._stop_strings):
            self._stop_filter.add_special_token(taken_out)
        self._stop_filter.add_text(pieces.content)
        self._stop_filter.add_special_token("" if is_shown else special_token)
        pieces.content = self._stop_filter.release(is_last)
        self.found_stop_string = self._stop_filter.found

    def _stops_now(self, special_token: str) -> bool:
        """Whether the reply is sure to stop, so that the first parser must give up the text that it holds back."""
        if special_token in self._stop_strings:
            return True
        if self._expects_reasoning or not isinstance(self._first_parser, ReasoningParser):
            return False
        start = self._first_parser.undecided_start
        return bool(start) and any(stop_string in start for stop_string in self._stop_strings)

    def _shows(self, special_token: str) -> bool:
        """Whether a parser must get this special token as text."""
        return special_token in self._call_markers or bool(
            self._first_parser and self._first_parser.shows(special_token)
        )
