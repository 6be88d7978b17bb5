"""The ways in which families of models write a tool call, where its arguments are one JSON object."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

Tools = Sequence[Any]  # in OpenAI's form

NAME = r"[\w.:-]{1,128}"
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_OPEN_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_STRING_OR_BRACE = re.compile(rf"{_OPEN_STRING.pattern}|[{{}}]")
_JSON_HEAD = re.compile(rf'\s*\[?\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*{_ARGUMENTS_KEY.pattern}')
_MISTRAL_HEAD = re.compile(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class ParsedToolCall(NamedTuple):
    """A tool call as the model wrote it. It has no id yet."""

    name: str
    arguments: str  # in JSON, with its numbers as the model wrote them


@dataclass(frozen=True)
class ToolFormat:
    """A reply's calls are `start`, then each call with `separator` between, then `end`.

    One call is `before_name`, its name, `after_name`, its arguments and `after_arguments`.
    """

    opener: str  # a reply's calls begin with this
    markers: tuple[str, ...]  # a special token that is part of one of these belongs to the call
    before_name: str
    after_name: str
    after_arguments: str = ""
    start: str = ""
    separator: str = ""
    end: str = ""

    def write(self, name: str, arguments: str) -> str:
        """One call, without `start` and `end`."""
        return f"{self.before_name}{name}{self.after_name}{arguments}{self.after_arguments}"

    def for_tools(self, tools: Tools, held_names: Collection[str]) -> Self:
        """The form that reads the calls of these tools. A grammar holds those in `held_names` to their schemas."""
        return self

    def may_begin_call(self, text: str) -> bool:
        """Whether what follows the opener at the start of a text could still turn out to be a call."""
        start = rf"{NAME}(\[|$)" if self == MISTRAL_NAMED else r"[\[{]"
        return re.compile(rf"\s*($|{start})").match(text, len(self.opener)) is not None

    def read(self, text: str, is_last: bool) -> tuple[list[ParsedToolCall], str] | None:
        """The calls at the start of a text, and the text after them. It is None if they are unfinished or malformed."""
        try:
            return self._read(text, is_last)
        except (ValueError, RecursionError):
            return None

    def read_start(self, text: str) -> ParsedToolCall | None:
        """The name of the first call in an unfinished text, and as much of its arguments as is certain by now."""
        head = (_MISTRAL_HEAD if self == MISTRAL_NAMED else _JSON_HEAD).match(text.removeprefix(self.opener))
        return start_of_json_call(head[1], head.string[head.end() :]) if head else None

    def _read(self, text: str, is_last: bool) -> tuple[list[ParsedToolCall], str]:
        text = text.removeprefix(self.opener).lstrip()
        if self == MISTRAL_NAMED:
            head = _MISTRAL_HEAD.match(text)
            if head is None:
                raise ValueError("it has no name")
            arguments, end = JSON_DECODER.raw_decode(text, head.end())
            return [ParsedToolCall(head[1], _as_arguments(arguments, text[head.end() : end]))], text[end:]

        value, end = JSON_DECODER.raw_decode(text)
        keys = _ARGUMENTS_KEY.finditer(text, 0, end)
        calls = [_as_call(item, keys) for item in (value if isinstance(value, list) else [value])]
        rest = text[end:].lstrip()
        closer = self.after_arguments.lstrip("}\n")
        if not calls or not (rest.startswith(closer) or is_last):
            raise ValueError("it is not closed")
        return calls, "" if closer.startswith(rest) else rest.removeprefix(closer)  # the reply may end inside it


HERMES = ToolFormat(
    opener="<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
# The opener is optional: a reply that begins with a brace may be a call too.
LLAMA = ToolFormat(
    opener="<|python_tag|>",
    markers=("<|python_tag|>",),
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    separator="; ",
)
MISTRAL_LIST = ToolFormat(
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]",),
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    start="[TOOL_CALLS][",
    separator=", ",
    end="]",
)
MISTRAL_NAMED = ToolFormat(
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    before_name="[TOOL_CALLS]",
    after_name="[ARGS]",
)
# gpt-oss's. A reply has one call at most, which `ChannelParser` finds.
HARMONY = ToolFormat(
    opener="<|channel|>commentary",
    markers=(),
    before_name="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
)
CALL_MARKERS = {*HERMES.markers, *LLAMA.markers, *MISTRAL_NAMED.markers}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


JSON_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)  # models write line breaks into strings


def read_json_arguments(text: str) -> str | None:
    """A call's arguments, from a text that has only them. It is None if they are unfinished or malformed."""
    try:
        return _as_arguments(JSON_DECODER.decode(text), text.strip())
    except (ValueError, RecursionError):
        return None


def start_of_json_call(name: str, arguments: str) -> ParsedToolCall | None:
    """A call whose arguments are being written. They never include the last brace, so no client can run them yet."""
    if not arguments.startswith("{"):
        return None
    depth = 0
    for token in _STRING_OR_BRACE.finditer(arguments):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            arguments = arguments[: token.start()]
            break
    return ParsedToolCall(name, _OPEN_STRING.sub(lambda string: string[0].translate(_ESCAPES), arguments))


def _as_call(item: Any, keys: Iterator[re.Match[str]]) -> ParsedToolCall:
    """Make a call of a parsed object. Its arguments are copied from the text, so that their numbers stay as written.

    `keys` gives the places in the text where arguments may begin, after those of the calls before.
    """
    if not isinstance(item, dict) or not isinstance(item.get("name"), str) or not re.fullmatch(NAME, item["name"]):
        raise ValueError("it has no name")
    arguments = item.get("arguments", item.get("parameters"))
    if isinstance(arguments, str) and arguments.strip():  # some models write them as a string that holds JSON
        return ParsedToolCall(item["name"], _as_arguments(JSON_DECODER.decode(arguments), arguments))
    if arguments in (None, "") and item.keys() <= {"name", "arguments", "parameters"}:
        return ParsedToolCall(item["name"], "{}")
    for key in keys:
        value, end = JSON_DECODER.raw_decode(key.string, key.end())
        if isinstance(value, dict) and repr(value) == repr(arguments):  # to `==`, false is 0
            return ParsedToolCall(item["name"], _as_arguments(value, key.string[key.end() : end]))
    raise ValueError("it has no arguments")


def _as_arguments(value: object, written: str) -> str:
    """The JSON that the model wrote for a value, with any control characters in its strings escaped."""
    if value is None:
        return "{}"
    if not isinstance(value, dict):
        raise ValueError("its arguments are no object")
    return _STRING.sub(lambda string: string[0].translate(_ESCAPES), written)
