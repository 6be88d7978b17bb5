"""Brings tools, and the calls and answers of a conversation, into the form that a chat template takes."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress

from omni_core import InvalidRequestError
from omni_transformers.prompt.messages import SYSTEM_ROLES, Message, joined, with_text_after, without_system_message
from omni_transformers.tools.formats import HARMONY, HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED, ToolFormat, Tools
from omni_transformers.tools.keyed_formats import GEMMA, LFM, OLMO
from omni_transformers.tools.learning import learn_tags

Render = Callable[[list[Message], Tools], str]

# For a model whose template has no tools. docs/tools.md quotes it.
TOOLS_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the_name", "arguments": {{"a_parameter": "its value"}}}}
</tool_call>
Its answer then comes to you between <tool_response> tags. If you need no function, reply as usual."""

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "described probe",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": []},
    },
}
_PROBE_CALL = {"id": "a12345678", "type": "function", "function": {"name": "probe", "arguments": {"x": 7351}}}
_PROBE_CONVERSATION: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "b", "tool_call_id": _PROBE_CALL["id"], "name": "probe"},
]
# How a template of each form writes the probe's call.
_SIGNS = {
    HERMES: r'<tool_call>\s*\{"name": ?"probe"',
    MISTRAL_LIST: r'\[TOOL_CALLS\]\s*\[\{"name": ?"probe"',
    MISTRAL_NAMED: r"\[TOOL_CALLS\]probe\[",
    LLAMA: r'\{"name": ?"probe", ?"parameters": ?\{"x"',
    HARMONY: r"to=functions\.probe<\|channel\|>commentary",
    GEMMA: r"<\|tool_call>call:probe\{",
    LFM: r"<\|tool_call_start\|>\[probe\(",
    OLMO: r"<function_calls>probe\(",
}
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


class ToolMessages:
    """What one chat template knows of tools, which is found out by rendering a call."""

    def __init__(self, render: Render) -> None:
        text = _tried(render, _PROBE_CONVERSATION, [_PROBE_TOOL])
        self.template_has_tools = "described probe" in text and "7351" in text
        self.form: ToolFormat | None = None  # the template's own, if it is a known one
        if self.template_has_tools:
            self.form = next((form for form, sign in _SIGNS.items() if re.search(sign, text)), None)
            self.form = self.form or learn_tags(lambda messages: _tried(render, messages, ()))
        with_system = [{"role": "system", "content": "probe"}, {"role": "user", "content": "a"}]
        self._takes_system_message = "probe" in _tried(render, with_system, ())

    def for_template(self, messages: list[Message]) -> list[Message]:
        """The conversation for a template that has tools."""
        if self.form == MISTRAL_LIST:  # its template drops the system message unless the user has spoken last
            messages = without_system_message(messages, into=-1)
        if self.form in (MISTRAL_LIST, MISTRAL_NAMED):
            return [_with_short_ids(message) for message in messages]
        if self.form == LLAMA:  # its template takes one call in a message
            return [part for message in messages for part in _one_call_each(message)]
        return _for_harmony(messages) if self.form == HARMONY else messages

    def as_plain_text(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The conversation with `TOOLS_PROMPT`, and with calls and answers as the texts of ordinary messages."""
        plain: list[Message] = []
        follows_answer = False
        for message in messages:
            if message["role"] == "tool":
                answer = joined("<tool_response>\n", message["content"], "\n</tool_response>")
                if follows_answer:
                    answer = joined(plain.pop()["content"], "\n", answer)
                plain.append({"role": "user", "content": answer})
            else:
                plain.append(_with_calls_as_text(message))
            follows_answer = message["role"] == "tool"
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            prompt = TOOLS_PROMPT.format(tools=listed)
            if plain[0]["role"] in SYSTEM_ROLES:
                plain[0] = with_text_after(plain[0], "\n\n" + prompt)
            else:
                plain.insert(0, {"role": "system", "content": prompt})
        return plain if self._takes_system_message else without_system_message(plain)


def check_tool_calls(message: Message, index: int) -> None:
    """Refuse the `tool_calls` of a message unless each names a function."""
    calls = message.get("tool_calls", [])
    is_list = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    functions = [call.get("function", call) for call in calls] if is_list else [None]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise InvalidRequestError(f"messages.{index} needs a list as its tool_calls, each with a function and its name")


def _tried(render: Render, messages: list[Message], tools: Tools) -> str:
    try:
        return render(messages, tools)
    except Exception:  # a template refuses a role by raising
        return ""


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text, and templates take an object."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        calls.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _with_calls_as_text(message: Message) -> Message:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    written = [HERMES.write(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]
    gap = "\n" if message["content"] else ""
    return {"role": message["role"], "content": joined(message["content"], gap, "\n".join(written))}


def _one_call_each(message: Message) -> list[Message]:
    return [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _for_harmony(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows one call of a message, and takes an answer to be that of the last call."""
    arranged: list[Message] = []
    later_calls: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            arranged += later_calls
            if message.get("tool_calls") and message.get("reasoning_content") and not message["content"]:
                message = {"thinking": message["reasoning_content"], **message}
            first, *others = _one_call_each(message)
            arranged.append(first)
            later_calls = [{"role": "assistant", "content": "", "tool_calls": each["tool_calls"]} for each in others]
            continue
        ids = [each["tool_calls"][0].get("id") for each in later_calls]
        if message.get("tool_call_id") in ids:
            arranged.append(later_calls.pop(ids.index(message.get("tool_call_id"))))
        arranged.append(message)
    return arranged + later_calls


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: object) -> str:
        text = str(given)
        return text if _MISTRAL_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    message = dict(message)
    if "tool_calls" in message:
        message["tool_calls"] = [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]
    if message["role"] == "tool":
        message["tool_call_id"] = short(message.get("tool_call_id"))
    return message
