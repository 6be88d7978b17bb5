"""The forms of a tool call whose arguments are not one JSON object, but are written one by one after their names."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

from omni_transformers.structured.schema_parts import argument_types, stated_types
from omni_transformers.tools.arguments import held_arguments
from omni_transformers.tools.formats import JSON_DECODER, NAME, ParsedToolCall, ToolFormat, Tools
from omni_transformers.tools.literals import quoted, read_literals

_LONGEST_HEAD = 512  # characters, which hold all of a call up to the end of its name
_LONGEST_ENDING = 48  # characters, from a value's closing tag to the end of the tag after it
_UNFINISHED_ESCAPE = re.compile(r'(\\[^\s"\']{0,10}|<\|?"?\|?)+\Z')  # or a part of Gemma's quote


@dataclass(frozen=True)
class KeyedFormat(ToolFormat, ABC):
    """An argument is `before_key`, its name, and then a value in JSON or a bare text, each between its own marks."""

    before_key: str = ""
    around_value: tuple[str, str] = ("", "")
    around_text: tuple[str, str] | None = None  # None if a text is written as in JSON
    between_arguments: str = ""
    sorts_keys: bool = False

    def may_begin_call(self, text: str) -> bool:
        head, text = ("".join(each.split()) for each in (self.start + self.before_name, text[:_LONGEST_HEAD]))
        return head.startswith(text) or re.match(rf'{re.escape(head)}{NAME}($|[<>"({{])', text) is not None

    def _read(self, text: str, is_last: bool) -> tuple[list[ParsedToolCall], str]:
        if not is_last and (self.end or self.after_arguments).split()[-1] not in text:  # spares parsing a long call
            raise ValueError("it is not closed")
        calls = []
        place = _expect(_loosely(self.start), text, 0).end()
        while True:
            head = self._read_name(text, place)
            arguments, place = self._read_arguments(head[1], text, head.end())
            calls.append(ParsedToolCall(head[1], arguments))
            place = _expect(self._closing(is_last), text, place).end()
            end = re.compile(_loosely(self.end) + r"|\s*\Z" * is_last).match(text, place)
            if end:
                return calls, text[end.end() :]
            place = _expect(_loosely(self.separator), text, place).end()

    def read_start(self, text: str) -> ParsedToolCall | None:
        with suppress(ValueError, RecursionError):
            head = self._read_name(text, _expect(_loosely(self.start), text, 0).end())
            arguments = self._read_start_of_arguments(head[1], text, head.end())
            return ParsedToolCall(head[1], arguments) if arguments != "{" else None  # the name may not be whole yet
        return None

    def _read_name(self, text: str, place: int) -> re.Match[str]:
        return _expect(rf"{_loosely(self.before_name)}\s*({NAME}){_loosely(self.after_name)}", text, place)

    def _closing(self, is_last: bool) -> str:
        """The pattern of `after_arguments`. A stop string may have taken all but its first tag."""
        first_tag = self.after_arguments.split()[0]
        return _loosely(self.after_arguments) + rf"|{_loosely(first_tag)}\s*\Z" * is_last

    @abstractmethod
    def _read_arguments(self, name: str, text: str, start: int) -> tuple[str, int]:
        """Return a tool's arguments as JSON, and the place where they end."""

    @abstractmethod
    def _read_start_of_arguments(self, name: str, text: str, start: int) -> str:
        """Return what the JSON of unfinished arguments is sure to begin with."""


@dataclass(frozen=True)
class LiteralFormat(KeyedFormat):
    """Each value is a literal, which shows its own type."""

    def _read_arguments(self, name: str, text: str, start: int) -> tuple[str, int]:
        members, end = read_literals(text, start)
        arguments = f"{{{members.strip().removesuffix(',')}}}"
        JSON_DECODER.decode(arguments)
        return arguments, end

    def _read_start_of_arguments(self, name: str, text: str, start: int) -> str:
        members, end = read_literals(text, start)
        quote = next((each for each in ('<|"|>', '"', "'") if text.startswith(each, end)), None)
        if quote is None:  # its last word may be a part of a key or of a value
            return "{" + members[: members.rfind('"') + 1].lstrip()
        body = text[end + len(quote) :]
        body = body[:-_LONGEST_ENDING] + _UNFINISHED_ESCAPE.sub("", body[-_LONGEST_ENDING:])
        return "{" + (members + read_literals(quote + body + quote)[0]).lstrip()[:-1]


@dataclass(frozen=True)
class TaggedFormat(KeyedFormat):
    """Each value stands between tags. A text has no quotes, so the tool's schema must say what is a text."""

    types: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict, compare=False)  # by tool and argument

    def for_tools(self, tools: Tools, held_names: Collection[str]) -> Self:
        types = {}
        for function in (tool["function"] for tool in tools):
            types[function["name"]] = own_types = argument_types(function.get("parameters") or {})
            if function["name"] in held_names:  # the grammar writes JSON where bare text cannot be held to a schema
                arguments = held_arguments(function.get("parameters")) or ()
                own_types.update({each.name: [] if each.texts is None else ["string"] for each in arguments})
        return replace(self, types=types)

    def _read_arguments(self, name: str, text: str, start: int) -> tuple[str, int]:
        assert self.around_text is not None
        # A value may quote its own closing tag. The real one has another argument or the end of the call after it.
        following = f"{_loosely(self.before_key)}|{self._closing(is_last=True)}"
        pattern = re.compile(
            rf"{self._before_value()}(?P<value>.*?){_ending(self.around_text[1])}(?={following})", re.DOTALL
        )
        members = {}
        while argument := pattern.match(text, start):
            members[argument["key"].strip()] = _typed(argument["value"], self._types_of(name, argument))
            start = argument.end()
        return "{" + ", ".join(f"{quoted(key)}: {value}" for key, value in members.items()) + "}", start

    def _read_start_of_arguments(self, name: str, text: str, start: int) -> str:
        finished, start = self._read_arguments(name, text, start)
        argument = re.compile(self._before_value()).match(text, start)
        if argument is None or self._types_of(name, argument) != ["string"]:  # any other value is read whole
            return finished[:-1]
        tag = text.find("<", max(argument.end(), len(text) - _LONGEST_ENDING))  # it may be the closing one
        value = text[argument.end() : tag if tag >= 0 else None].removesuffix("\n")
        separator = ", " if finished != "{}" else ""
        return f"{finished[:-1]}{separator}{quoted(argument['key'].strip())}: {quoted(value)[:-1]}"

    def _before_value(self) -> str:
        assert self.around_text is not None
        return (
            rf"{_loosely(self.before_key)}(?P<key>[^<>\n]+?)"
            rf"(?:(?P<is_text>{_opening(self.around_text[0])})|{_opening(self.around_value[0])})"
        )

    def _types_of(self, name: str, argument: re.Match[str]) -> list[str]:
        types = self.types.get(name, {}).get(argument["key"].strip(), [])
        if self.around_text != self.around_value and not types:  # the tag says which it is
            return ["string"] if argument["is_text"] else []
        return types


GEMMA = LiteralFormat(
    opener="<|tool_call>",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
    before_name="<|tool_call>call:",
    after_name="{",
    after_arguments="}<tool_call|>",
    around_value=(":", ""),
    around_text=(':<|"|>', '<|"|>'),
    between_arguments=",",
    sorts_keys=True,
)
LFM = LiteralFormat(
    opener="<|tool_call_start|>",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    start="<|tool_call_start|>[",
    before_name="",
    after_name="(",
    after_arguments=")",
    separator=", ",
    end="]<|tool_call_end|>",
    around_value=("=", ""),
    between_arguments=", ",
)
OLMO = replace(
    LFM,
    opener="<function_calls>",
    markers=("<function_calls>", "</function_calls>"),
    start="<function_calls>",
    separator="\n",
    end="</function_calls>",
)


def _typed(written: str, types: list[str]) -> str:
    """The JSON of a value between tags. It is a text unless it reads as something else that its schema allows."""
    if types != ["string"]:
        with suppress(ValueError, RecursionError):
            translated, end = read_literals(written)
            [found] = stated_types({"const": JSON_DECODER.decode(translated)})
            is_allowed = found != "string" and (found in types or (found == "integer" and "number" in types))
            if end == len(written) and (is_allowed or "string" not in types):
                return translated.strip()
    return json.dumps(written, ensure_ascii=False)


@cache
def _loosely(marks: str) -> str:
    """A pattern for some marks, with any white space before each tag and for each space."""
    return "".join(rf"\s*{re.escape(word)}" for word in marks.replace("><", "> <").split())


def _opening(marks: str) -> str:
    """The marks before a value. Of the white space that follows, only the form's own line break is not the value's."""
    return _loosely(marks) + r"\n?" * marks.endswith("\n")


def _ending(marks: str) -> str:
    return r"\n?" * marks.startswith("\n") + _loosely(marks).removeprefix(r"\s*")


def _expect(pattern: str, text: str, place: int) -> re.Match[str]:
    match = re.compile(pattern).match(text, place)
    if match is None:
        raise ValueError("it is unfinished or malformed")
    return match
