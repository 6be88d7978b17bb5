"""Decides from a request how its reply is held to a grammar, and how it is taken apart."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from omni_core import ChatRequest, InvalidRequestError
from omni_transformers.prompt.template import ChatTemplate
from omni_transformers.structured.constraints import GrammarCompiler
from omni_transformers.structured.grammar import GrammarWriter, requested_answer_format
from omni_transformers.structured.schema_parts import argument_types
from omni_transformers.tools.arguments import held_arguments
from omni_transformers.tools.formats import HARMONY, HERMES, ToolFormat, Tools
from omni_transformers.tools.keyed_formats import KeyedFormat

_PROMPT_END = 256  # characters, which hold all that a template writes of the reply
_CONTENT_AND_CALLS = {"content", "tool_calls"}  # any other field of a response template is reasoning


@dataclass(frozen=True)
class ReplyFormat:
    """What the runner needs to know about the format of a reply. It is pickled."""

    grammar: str | None = None  # in llguidance's Lark syntax
    begun: str = ""  # the start of the grammar's text, which a continued message has already
    warnings: tuple[str, ...] = ()
    tools: Tools = ()  # those that the model may call
    tool_format: ToolFormat | None = None
    stops_after_one_call: bool = False
    think_tags: tuple[str, str] | None = None  # if reasoning is to be taken apart
    has_channels: bool = False  # whether it is in gpt-oss's harmony format
    starts_in_reasoning: bool = False
    expects_reasoning: bool = False  # whether the template leaves the model free to reason
    continues_text: bool = False  # as for a bare prompt or a continued message, so that a first space counts
    # If this is set, the tokenizer's `response_template` takes the reply apart. It is the end of the prompt.
    response_prefix: str | None = None


class ReplyFormats:
    """Makes the formats of one model's replies."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, grammars: GrammarCompiler) -> None:
        self._template = template
        self._grammars = grammars
        self._response_fields = set((getattr(tokenizer, "response_template", None) or {}).get("fields", ()))

    def has_tools_as_text(self, request: ChatRequest, has_calls: bool) -> bool:
        """Whether the model gets the request's tools in a system prompt, because its own way is none or is unknown."""
        tools = offered_tools(request)
        if not tools and not has_calls:
            return False
        support = self._template.tool_messages
        if not support.template_has_tools:
            return True
        return bool(tools) and self._own_form(request) is None and not self._uses_response_template(request)

    def for_prompt(self, request: ChatRequest) -> ReplyFormat:
        """The format of the continuation of a bare text."""
        if request.tools or request.tool_choice not in ("auto", "none"):
            raise InvalidRequestError("tools: they need messages, as a prompt takes no template")
        return self._with_grammar(request, ReplyFormat(continues_text=True))

    def for_conversation(
        self, request: ChatRequest, prompt: str, options: dict[str, object], last_text: str
    ) -> ReplyFormat:
        """The format of a reply, given the template's output and arguments, and the text of the last message."""
        tools = offered_tools(request)
        reply = ReplyFormat(
            tools=tools,
            stops_after_one_call=not request.parallel_tool_calls,
            continues_text=bool(options.get("continue_final_message")),
        )
        if self._uses_response_template(request):
            return replace(
                reply, tools=[_with_stated_types(tool) for tool in tools], response_prefix=prompt[-_PROMPT_END:]
            )
        if self._template.tool_messages.form == HARMONY:
            if reply.continues_text and tools and _is_constrained(request):
                raise InvalidRequestError("continue_final_message: this model cannot add a call to a message")
            reply = replace(reply, has_channels=not reply.continues_text)
        if tools:
            form = self._own_form(request) or HERMES
            reply = replace(reply, tool_format=form.for_tools(tools, {_name_of(tool) for tool in _held_tools(request)}))

        tags = self._template.think_tags
        end_of_prompt = prompt[-_PROMPT_END:].rstrip()
        has_closed_reasoning = end_of_prompt.endswith(tags[1]) and not reply.has_channels  # there, any message ends so
        is_new_reply = bool(options["add_generation_prompt"]) and not has_closed_reasoning
        if is_new_reply:
            reply = replace(reply, think_tags=tags, starts_in_reasoning=end_of_prompt.endswith(tags[0]))
        may_think = is_new_reply and self._template.has_reasoning and not self._template.is_reasoning_off(options)
        if reply.continues_text and _is_constrained(request):
            reply = replace(reply, begun=self._begun(request, reply, prompt, options, last_text))
        reply = self._with_grammar(request, replace(reply, expects_reasoning=may_think))
        if not request.separate_reasoning or (reply.grammar and not may_think and not reply.starts_in_reasoning):
            return replace(reply, think_tags=None, starts_in_reasoning=False)
        return reply

    def _begun(
        self, request: ChatRequest, reply: ReplyFormat, prompt: str, options: dict[str, object], text: str
    ) -> str:
        """The part of a continued message that belongs to the reply's grammar."""
        if options["continue_final_message"] not in (True, "content"):
            raise InvalidRequestError("continue_final_message: a reply that has a shape can only continue the content")
        _, closer, answer = text.rpartition(self._template.think_tags[1])
        if closer and self._template.has_reasoning:
            text = answer.lstrip("\n")
        if reply.tool_format and reply.tool_format.opener in text:
            raise InvalidRequestError("continue_final_message: a call that is held to a schema cannot be continued")
        if reply.tool_format and (request.tool_choice != "auto" or not requested_answer_format(request)):
            return ""  # calls may follow any text
        return text if prompt[-1:].isspace() else text.rstrip()  # as the template has left it

    def _own_form(self, request: ChatRequest) -> ToolFormat | None:
        """The template's form of calls, if it is known, and its arguments can be held to the request's schemas."""
        form = self._template.tool_messages.form
        schemas = (tool["function"].get("parameters") for tool in _held_tools(request))
        return None if isinstance(form, KeyedFormat) and None in map(held_arguments, schemas) else form

    def _uses_response_template(self, request: ChatRequest) -> bool:
        """transformers' parser serves a free reply of a model whose calls or reasoning have no known form."""
        if not self._response_fields or _is_constrained(request):
            return False
        support = self._template.tool_messages
        has_other_reasoning = not self._template.has_reasoning and not self._response_fields <= _CONTENT_AND_CALLS
        is_unknown = support.form is None or (isinstance(support.form, KeyedFormat) and has_other_reasoning)
        return is_unknown and (support.template_has_tools if offered_tools(request) else request.separate_reasoning)

    def _with_grammar(self, request: ChatRequest, reply: ReplyFormat) -> ReplyFormat:
        if not _is_constrained(request):
            return reply
        answer = requested_answer_format(request)
        field = answer.field if answer else "tools"
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request, name):
                raise InvalidRequestError(f"{name}: it cannot be used with {field}, which decides where a reply ends")

        writer = GrammarWriter(self._grammars, field)
        choice = request.tool_choice
        if reply.tool_format and choice != "auto":
            is_one_call = isinstance(choice, dict) or not request.parallel_tool_calls
            body = writer.calls(reply.tool_format, _held_tools(request), is_one_call)
        elif reply.tool_format:
            body = writer.calls_or_answer(reply.tool_format, reply.tools, not request.parallel_tool_calls, answer)
        elif reply.has_channels:
            body = writer.on_final_channel(answer)
        else:
            assert answer is not None
            body = writer.answer(answer)
        if reply.think_tags and (reply.expects_reasoning or reply.starts_in_reasoning):
            body = writer.after_reasoning(body, reply.think_tags, reply.starts_in_reasoning)
        grammar = writer.finish(body, reply.begun)
        return replace(reply, grammar=grammar, warnings=tuple(dict.fromkeys(writer.warnings)))


def offered_tools(request: ChatRequest) -> Tools:
    """The tools that the model is told of. This refuses a `tool_choice` that none of them can meet."""
    tools = request.tools or []
    names = [_name_of(tool) for tool in tools]
    if len(set(names)) < len(names):
        raise InvalidRequestError("tools: two of them have the same name")
    choice = request.tool_choice
    if isinstance(choice, dict) and _name_of(choice) not in names:
        raise InvalidRequestError(f"tool_choice: there is no tool named {_name_of(choice)!r:.100}")
    if choice == "required" and not tools:
        raise InvalidRequestError("tool_choice: a call is required, and there are no tools")
    return [] if choice == "none" else tools


def _held_tools(request: ChatRequest) -> Tools:
    """The tools whose arguments are held to their schemas."""
    choice = request.tool_choice
    if isinstance(choice, dict):
        return [tool for tool in offered_tools(request) if _name_of(tool) == _name_of(choice)]
    return [tool for tool in offered_tools(request) if choice == "required" or tool["function"].get("strict")]


def _is_constrained(request: ChatRequest) -> bool:
    return bool(requested_answer_format(request) or _held_tools(request))


def _with_stated_types(tool: Any) -> Any:
    """transformers' parser casts an argument by its `type`, and looks for none behind a `$ref` or in an `enum`."""
    types = argument_types(tool["function"].get("parameters") or {})
    properties = {name: {"type": each} for name, each in types.items()}
    return {"type": "function", "function": {"name": _name_of(tool), "parameters": {"properties": properties}}}


def _name_of(tool: Any) -> str:
    return tool["function"]["name"]
