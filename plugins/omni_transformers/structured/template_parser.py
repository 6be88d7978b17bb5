"""Takes apart the replies of a model whose tokenizer has a `response_template`, with transformers' own parser."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing.response_templates import load_response_template

from omni_transformers.structured.pieces import End, Pieces
from omni_transformers.structured.reply_format import ReplyFormat
from omni_transformers.structured.tool_forms import Call


class TemplateParser:
    """What it cannot parse is content, and so is a call that is cut short."""

    def __init__(self, shape: ReplyFormat, tokenizer: PreTrainedTokenizerBase) -> None:
        self._parser = tokenizer.get_response_parser(prefix=shape.response_prefix, tools=list(shape.tools) or None)
        calls = load_response_template(tokenizer.response_template).fields.get("tool_calls")
        self._call_closer = calls.close_re if calls else None
        self._unexplained = ""  # the text after the last that the parser has given back
        self._has_failed = False

    def shows(self, special_token: str) -> bool:
        return True

    def add(self, text: str, end: End | None) -> Pieces:
        self._unexplained += text
        pieces = Pieces()
        if not self._has_failed:
            try:
                for event in self._parser.feed(text):
                    self._add_event(pieces, event)
                for event in self._parser.finalize()[1] if end else ():
                    self._add_event(pieces, event, end)
            except (ValueError, LookupError, TypeError):
                self._has_failed = True
        if self._has_failed:
            pieces.content += self._unexplained
            self._unexplained = ""
        return pieces

    def _add_event(self, pieces: Pieces, event: dict[str, Any], end: End | None = None) -> None:
        """`end` is given for the events of the reply's end, at which transformers closes whatever is open."""
        if event["field"] == "tool_calls" and event["type"] == "region_close":
            if end and not self._is_closed(end):
                raise ValueError("the call is cut short")
            value = event["value"]
            pieces.calls += [_as_call(each) for each in (value if isinstance(value, list) else [value])]
            closer = self._call_closer and self._call_closer.search(self._unexplained)
            self._unexplained = self._unexplained[closer.end() :] if closer else ""
        elif event["field"] != "tool_calls" and event["type"] == "region_chunk":
            if event["field"] == "content":
                pieces.content += event["text"]
            else:
                pieces.reasoning += event["text"]
            self._unexplained = self._unexplained.partition(event["text"])[2]

    def _is_closed(self, end: End) -> bool:
        """Whether the model has finished its last call. Some models do that with their end token."""
        if self._call_closer is None:
            return not end.is_cut
        closer = self._call_closer.search(self._unexplained + end.token)
        return closer is not None and (bool(closer[0]) or not end.is_cut)


def _as_call(value: dict[str, Any]) -> Call:
    function = value["function"]
    arguments = function.get("arguments") or {}
    return Call(str(function["name"]), arguments if isinstance(arguments, str) else json.dumps(arguments))
