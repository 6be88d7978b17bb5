"""Writes the grammar of a reply, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_core import ChatRequest, InvalidRequestError
from omni_transformers.structured.constraints import GrammarCompiler
from omni_transformers.structured.schemas import MAX_GRAMMAR_LENGTH, SchemaError, enforceable
from omni_transformers.structured.tool_formats import LLAMA, ToolFormat
from omni_transformers.structured.tool_messages import Tools

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# With free whitespace, a model that is kept from what it wants to say may write spaces until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = r"/(?s:.*)/"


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

    def calls(self, form: ToolFormat, tools: Tools, is_one_call: bool) -> str:
        """Calls whose arguments are held to their schemas. Unless a tool is strict, that goes only as far as it can."""
        arguments = {
            tool["function"]["name"]: self._json(_schema_of(tool), is_lenient=not tool["function"].get("strict"))
            for tool in tools
        }
        return self._calls(form, arguments, is_one_call)

    def calls_or_answer(self, form: ToolFormat, tools: Tools, is_one_call: bool, answer: AnswerFormat | None) -> str:
        """An answer, or calls. Only the arguments of strict tools are held to their schemas."""
        arguments = {
            tool["function"]["name"]: self._json(_schema_of(tool) if tool["function"].get("strict") else _ANY_OBJECT)
            for tool in tools
        }
        if answer:
            return self._rule(f"{self.answer(answer)} | {self._calls(form, arguments, is_one_call)}")
        if form == LLAMA:
            opener = self._text(form.opener, form.markers)
            return self._rule(rf"/[^{{](?s:.*)/ | ({opener})? {self._calls(form, arguments, is_one_call)}")
        calls = self._calls(form, arguments, is_one_call, is_opened=True)
        return self._rule(f"{_ANY_TEXT} | {self._text_up_to(form.opener)} {calls}")

    def after_reasoning(self, body: str, tags: tuple[str, str], is_opened: bool) -> str:
        reasoning = rf"{self._text_up_to(tags[1])} /\n{{1,2}}/?"
        if is_opened:
            return f"{reasoning} {body}"
        return f"({self._text(tags[0], tags)} {reasoning})? {body}"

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
        choices = [
            f"{_quoted(name)} {self._text(form.after_name, form.markers)} {rule}" for name, rule in arguments.items()
        ]
        named_call = f"{self._rule(' | '.join(choices))} {self._text(form.after_arguments, form.markers)}"
        start = form.start + form.before_name
        if is_opened:
            start = start.removeprefix(form.opener)
        further = (
            "" if is_one_call else f"({self._text(form.separator + form.before_name, form.markers)} {named_call})*"
        )
        return self._rule(f"{self._text(start, form.markers)} {named_call} {further} {self._text(form.end, ())}")

    def _json(self, schema: Mapping[str, Any], is_lenient: bool = False) -> str:
        """With `is_lenient`, a keyword that cannot be enforced gives a warning, and no refusal."""
        self._schemas_length += len(_compact(schema))
        self._check_length(self._schemas_length)
        try:
            schema = enforceable(schema, self.warnings)
        except SchemaError as error:
            raise InvalidRequestError(f"{self._field}: {error}") from None
        return self._rule("%json " + _compact({**schema, "x-guidance": {**_JSON_STYLE, "lenient": is_lenient}}))

    def _text(self, text: str, markers: tuple[str, ...]) -> str:
        """A fixed text, in which each marker that is a special token must be that token."""
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        written = []
        for piece in filter(None, pieces):
            token = self._grammars.special_token(piece) if piece in markers else None
            written.append(_quoted(piece) if token is None else f"<[{token}]>")
        return " ".join(written)

    def _text_up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        token = self._grammars.special_token(marker)
        if token is not None:
            return f"{_ANY_TEXT} <[{token}]>"
        return self._rule(f"{_ANY_TEXT} {_quoted(marker)}", options="[lazy]")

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
