"""Writes the grammar of a reply, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_core import ChatRequest, InvalidRequestError
from omni_transformers.structured.constraints import GrammarCompiler
from omni_transformers.structured.schemas import MAX_GRAMMAR_LENGTH, SchemaError, enforceable
from omni_transformers.tools.arguments import Argument, held_arguments
from omni_transformers.tools.formats import HARMONY, LLAMA, ToolFormat, Tools
from omni_transformers.tools.keyed_formats import KeyedFormat

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# With free whitespace, a model that is kept from what it wants to say may write spaces until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = r"/(?s:.*)/"
_ANY_KEY = r"/[\w.$-]{1,128}/"
_FINAL_CHANNEL = "<|channel|>final<|message|>"


class AnswerFormat(NamedTuple):
    """What a request's answer must be. One of the last three is set."""

    field: str  # of the request
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = None


def requested_answer_format(request: ChatRequest) -> AnswerFormat | None:
    """Read `response_format` and `structured_outputs`. It is None if the answer is free."""
    given = request.response_format or {"type": "text"}
    named_schema = given.get("json_schema")
    if (given["type"] == "json_schema") != (named_schema is not None):
        raise InvalidRequestError("response_format: give a json_schema if its type is json_schema, and otherwise none")
    outputs = request.structured_outputs
    if outputs and given["type"] != "text":
        raise InvalidRequestError("structured_outputs: it cannot be used with response_format; give only one")
    if outputs and len(outputs) > 1:
        raise InvalidRequestError(f"structured_outputs: give only one of {' and '.join(outputs)}")

    if outputs:
        schema = _ANY_OBJECT if "json_object" in outputs else outputs.get("json")
        return AnswerFormat("structured_outputs", schema, outputs.get("regex"), outputs.get("choice"))
    if given["type"] == "text":
        return None
    return AnswerFormat("response_format", named_schema["schema"] if named_schema else _ANY_OBJECT)


class GrammarWriter:
    """Collects the rules of one grammar. Each method returns an expression, for another method or for `finish`."""

    def __init__(self, grammars: GrammarCompiler, field: str) -> None:
        """Each `InvalidRequestError` begins with `field`, which is the request's field that the grammar is from."""
        self._grammars = grammars
        self._field = field
        self._rules: list[str] = []
        self._schemas_length = 0
        self._written: dict[str, str] = {}  # the expression of each fixed text
        self.warnings: list[str] = []  # about the parts of schemas that the grammar leaves out

    def answer(self, answer_format: AnswerFormat) -> str:
        if answer_format.schema is not None:
            return self._json(answer_format.schema)
        if answer_format.regex is not None:
            self._check_length(len(answer_format.regex))
            return self._rule(_as_lark_regex(answer_format.regex))
        # One terminal, as the parser has a far lower limit on alternatives than the lexer.
        self._rules.append("CHOICE: " + " | ".join(map(_quoted, answer_format.choices or ())))
        return "CHOICE"

    def on_final_channel(self, answer_format: AnswerFormat | None) -> str:
        """An answer in the harmony format."""
        return f"{self._text(_FINAL_CHANNEL)} {self.answer(answer_format) if answer_format else _ANY_TEXT}"

    def calls(self, form: ToolFormat, tools: Tools, is_one_call: bool) -> str:
        """Calls whose arguments are held to their schemas. Unless a tool is strict, that goes only as far as it can."""
        arguments = {tool["function"]["name"]: self._held_arguments(form, tool) for tool in tools}
        return self._calls(form, arguments, is_one_call)

    def calls_or_answer(self, form: ToolFormat, tools: Tools, is_one_call: bool, answer: AnswerFormat | None) -> str:
        """An answer, or calls. Only the arguments of strict tools are held to their schemas."""
        free = self._free_arguments(form)
        arguments = {
            tool["function"]["name"]: self._held_arguments(form, tool) if tool["function"].get("strict") else free
            for tool in tools
        }
        if form == HARMONY:
            return self._rule(f"{self.on_final_channel(answer)} | {self._calls(form, arguments, is_one_call)}")
        if answer:
            return self._rule(f"{self.answer(answer)} | {self._calls(form, arguments, is_one_call)}")
        if form == LLAMA:
            opener = self._text(form.opener)
            return self._rule(rf"/[^{{](?s:.*)/ | ({opener})? {self._calls(form, arguments, is_one_call)}")
        calls = self._calls(form, arguments, is_one_call, is_opened=True)
        return self._rule(f"{_ANY_TEXT} | {self._text_up_to(form.opener)} {calls}")

    def after_reasoning(self, body: str, tags: tuple[str, str], is_opened: bool) -> str:
        reasoning = rf"{self._text_up_to(tags[1])} /\n{{1,2}}/?"
        if is_opened:
            return f"{reasoning} {body}"
        return f"({self._text(tags[0])} {reasoning})? {body}"

    def finish(self, body: str, begun: str) -> str:
        """Return the grammar, once it has been tried. `begun` is the text that the reply continues."""
        grammar = "\n".join([f"start: {body}", *self._rules])
        self._check_length(len(grammar))
        self.warnings += self._grammars.check(grammar, begun, self._field)
        return grammar

    def _check_length(self, length: int) -> None:
        if length > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(
                f"{self._field}: it has at least {length:,} characters, and the limit is {MAX_GRAMMAR_LENGTH:,}"
            )

    def _calls(self, form: ToolFormat, arguments: Mapping[str, str], is_one_call: bool, is_opened: bool = False) -> str:
        """`arguments` has a rule for each tool. With `is_opened`, the form's opener is left out at the start."""
        choices = [f"{_quoted(name)} {self._text(form.after_name)} {rule}" for name, rule in arguments.items()]
        named_call = f"{self._rule(' | '.join(choices))} {self._text(form.after_arguments)}"
        start = form.start + form.before_name
        if is_opened:
            start = start.removeprefix(form.opener)
        further = f"({self._text(form.separator + form.before_name)} {named_call})*"
        if is_one_call or form == HARMONY:
            further = ""
        return self._rule(f"{self._text(start)} {named_call} {further} {self._text(form.end)}")

    def _held_arguments(self, form: ToolFormat, tool: Any) -> str:
        is_lenient = not tool["function"].get("strict")
        if not isinstance(form, KeyedFormat):
            return self._json(_schema_of(tool), is_lenient)
        arguments = held_arguments(tool["function"].get("parameters"))
        assert arguments is not None  # otherwise the model has been told of another form
        if form.sorts_keys:
            arguments.sort(key=lambda argument: argument.name.lower())

        # These are the arguments from one on: `later` if another has come before them, and otherwise `first`.
        first = later = '""'
        for argument in reversed(arguments):
            value = self._value(form, argument, is_lenient)
            written = self._rule(f"{self._text(form.before_key)} {_quoted(argument.name)} {value}")
            first = self._rule(f"{written} {later}" + ("" if argument.is_required else f" | {first}"))
            following = f"{self._text(form.between_arguments)} {written}"
            later = self._rule(f"{following} {later}" if argument.is_required else f"({following})? {later}")
        return first

    def _value(self, form: KeyedFormat, argument: Argument, is_lenient: bool) -> str:
        """An argument's value, with the marks around it."""
        if form.around_text is None or argument.texts is None:
            before, after = map(self._text, form.around_value)
            return f"{before} {self._json(argument.schema, is_lenient)} {after}"
        before, after = form.around_text
        if argument.texts:
            return f"{self._text(before)} ({' | '.join(map(_quoted, argument.texts))}) {self._text(after)}"
        _, tag, trailing = after.partition(after.strip())  # the reader takes the tag without its line break too
        return f"{self._text(before)} {self._text_up_to(tag)} {self._text(trailing)}"

    def _free_arguments(self, form: ToolFormat) -> str:
        if not isinstance(form, KeyedFormat):
            return self._json(_ANY_OBJECT)
        as_json, as_text = Argument("", False, {}, None), Argument("", False, {}, [])
        kinds = [as_text] if form.around_text == form.around_value else [as_json, as_text]
        values = " | ".join(self._value(form, kind, is_lenient=False) for kind in kinds)
        written = self._rule(f"{self._text(form.before_key)} {_ANY_KEY} ({values})")
        return self._rule(f"({written} ({self._text(form.between_arguments)} {written})*)?")

    def _json(self, schema: Mapping[str, Any], is_lenient: bool = False) -> str:
        """With `is_lenient`, a keyword that cannot be enforced gives a warning, and no refusal."""
        self._schemas_length += len(_compact(schema))
        self._check_length(self._schemas_length)
        try:
            schema = enforceable(schema, self.warnings)
        except SchemaError as error:
            raise InvalidRequestError(f"{self._field}: {error}") from None
        return self._rule("%json " + _compact({**schema, "x-guidance": {**_JSON_STYLE, "lenient": is_lenient}}))

    def _text(self, text: str) -> str:
        """A fixed text, in which each special token must be that token."""
        if text not in self._written:
            pieces = self._pieces(text)
            self._written[text] = " ".join(f"<[{each}]>" if isinstance(each, int) else _quoted(each) for each in pieces)
        return self._written[text]

    def _text_up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        pieces = self._pieces(marker)
        if all(isinstance(piece, str) for piece in pieces):
            return self._rule(f"{_ANY_TEXT} {_quoted(marker)}", options="[lazy]")
        start = pieces[0] if isinstance(pieces[0], str) else ""  # the text ends only at a special token
        return f"{_as_lark_regex('(?s:.*)' + re.escape(start))} {self._text(marker.removeprefix(start))}"

    def _pieces(self, text: str) -> list[str | int]:
        """A text as the ids of its special tokens, and the texts between them."""
        tokens = self._grammars.special_tokens_in(text)
        spellings = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        return [tokens.get(piece, piece) for piece in (re.split(f"({spellings})", text) if tokens else [text]) if piece]

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name


def _compact(schema: Mapping[str, Any]) -> str:
    return json.dumps(schema, separators=(",", ":"))


def _schema_of(tool: Any) -> Mapping[str, Any]:
    parameters = tool["function"].get("parameters")
    return {**_ANY_OBJECT, **parameters} if parameters else _NO_ARGUMENTS


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _as_lark_regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='d')}/"
