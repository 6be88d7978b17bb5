"""Takes apart the replies of a model whose tokenizer has a `response_template`, with transformers' own parser."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing.response_templates import load_response_template

from omni_transformers.structured.delta import ReplyDelta, ReplyEnd
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.tools.formats import ParsedToolCall


class TemplateParser:
    """Splits a reply into content, reasoning and calls. What does not parse is content, as is a call cut short."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> None:
        self._parser = tokenizer.get_response_parser(
            prefix=reply_format.response_prefix, tools=list(reply_format.tools) or None
        )
        calls = load_response_template(tokenizer.response_template).fields.get("tool_calls")
        self._call_closer = calls.close_re if calls else None
        self._unparsed = ""  # the text after the last that the parser has given back
        self._has_failed = False

    def needs_special_token(self, special_token: str) -> bool:
        return True

    def add(self, text: str, end: ReplyEnd | None) -> ReplyDelta:
        self._unparsed += text
        delta = ReplyDelta()
        if not self._has_failed:
            try:
                for event in self._parser.feed(text):
                    self._add_event(delta, event)
                for event in self._parser.finalize()[1] if end else ():
                    self._add_event(delta, event, end)
            except (ValueError, LookupError, TypeError):
                self._has_failed = True
        if self._has_failed:
            delta.content += self._unparsed
            self._unparsed = ""
        return delta

    def _add_event(self, delta: ReplyDelta, event: dict[str, Any], end: ReplyEnd | None = None) -> None:
        """`end` is given for the events of the reply's end, at which transformers closes whatever is open."""
        if event["field"] == "tool_calls" and event["type"] == "region_close":
            if end and not self._is_closed(end):
                raise ValueError("the call is cut short")
            value = event["value"]
            delta.calls += [_as_call(each) for each in (value if isinstance(value, list) else [value])]
            closer = self._call_closer and self._call_closer.search(self._unparsed)
            self._unparsed = self._unparsed[closer.end() :] if closer else ""
        elif event["field"] != "tool_calls" and event["type"] == "region_chunk":
            if event["field"] == "content":
                delta.content += event["text"]
            else:
                delta.reasoning += event["text"]
            self._unparsed = self._unparsed.partition(event["text"])[2]

    def _is_closed(self, end: ReplyEnd) -> bool:
        """Whether the model has finished its last call. Some models do that with their end token."""
        if self._call_closer is None:
            return not end.is_cut
        closer = self._call_closer.search(self._unparsed + end.token)
        return closer is not None and (bool(closer[0]) or not end.is_cut)


def _as_call(value: dict[str, Any]) -> ParsedToolCall:
    function = value["function"]
    arguments = function.get("arguments") or {}
    return ParsedToolCall(str(function["name"]), arguments if isinstance(arguments, str) else json.dumps(arguments))
