"""Turns the tools of the Responses API into a chat's functions, and a chat's calls back into that API's items.

A namespace's tools get its name before their own. A custom tool, which takes free text, becomes a function with one
text argument. A search for tools that the client runs becomes a function too, and what it finds joins the tools. A
hosted tool is one that OpenAI runs itself, and is left out.
"""

import json
from contextlib import suppress
from typing import Any

from omni_core import ToolCall
from omni_server.errors import field_error

Item = dict[str, Any]
_SEARCH = "tool_search"
_HOSTED_TYPES = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", _SEARCH)
# These say when a tool is loaded, who else may call it and what it returns. Here the model sees and calls every tool.
_HINTS = ("type", "defer_loading", "allowed_callers", "output_schema", "async")
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolSet:
    """The tools of one request."""

    def __init__(self, tools: list[Item], conversation: list[Item]) -> None:
        self.warnings: list[str] = []
        self._functions: dict[str, Item] = {}  # by name, as a chat has them
        self._origins: dict[str, Item] = {}  # by the same name, the type, name and any namespace of their calls
        self._add_all(tools)
        for item in conversation:
            if item.get("type") in ("additional_tools", "tool_search_output"):
                self._add_all(_objects("input", item.get("tools")))

    @property
    def functions(self) -> list[Item]:
        return list(self._functions.values())

    def chat_choice(self, choice: str | Item) -> str | Item:
        """The `tool_choice` of a chat that means the same."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            [named, *_] = self._named_by(choice)
            return named
        allowed = [tool for tool in _objects("tool_choice", choice.get("tools")) if not _is_hosted(tool.get("type"))]
        named_tools = [named for tool in allowed for named in self._named_by(tool)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": named_tools}}

    def is_function(self, name: str) -> bool:
        """Whether a tool's calls go to the client with their arguments as the model writes them."""
        return self._origins.get(name, {}).get("type", "function_call") == "function_call"

    def call_item(self, call: ToolCall) -> Item:
        """The item that gives a call to the client, without its id and its status."""
        item = {"type": "function_call", "call_id": call.id, "name": call.name, **self._origins.get(call.name, {})}
        if item["type"] == "custom_tool_call":
            return {**item, "input": _custom_input(call.arguments)}
        if item["type"] == "tool_search_call":
            return {**item, "execution": "client", "arguments": json.loads(call.arguments)}
        return {**item, "arguments": call.arguments}

    def _add_all(self, tools: list[Item]) -> None:
        for tool in tools:
            if tool.get("type") == "namespace":
                self._add_namespace(tool)
            elif tool.get("type") == _SEARCH and tool.get("execution") == "client":
                self._add({**tool, "type": "function", "name": _SEARCH, "execution": None})
                self._origins[_SEARCH]["type"] = "tool_search_call"
            elif _is_hosted(tool.get("type")):
                self.warnings.append(f"the tool {tool['type']:.60} was left out, as this server runs no tools itself")
            else:
                self._add(tool)

    def _add_namespace(self, namespace: Item) -> None:
        if not isinstance(namespace.get("name"), str):
            raise field_error("tools", "a namespace needs a name")
        tools = _objects("tools", namespace.get("tools"))
        for index, tool in enumerate(tools):
            if index == 0 and namespace.get("description"):  # it may be long, so the model reads it once
                tool = {**tool, "description": f"{namespace['description']}\n\n{tool.get('description') or ''}"}
            self._add({**tool, "namespace": namespace["name"]})

    def _add(self, tool: Item) -> None:
        if tool.get("type") not in ("function", "custom"):
            problem = f"give tools of the types function, custom and namespace, and not {tool.get('type')!r:.60}"
            raise field_error("tools", problem)
        if not isinstance(tool.get("name"), str):
            raise field_error("tools", "a tool needs a name, beside its type")
        name = _function_name(tool)
        function = {key: value for key, value in tool.items() if key not in _HINTS and value is not None}
        origin = {"type": "function_call", "name": tool["name"]}
        if "namespace" in function:
            origin["namespace"] = function.pop("namespace")
        if tool["type"] == "custom":
            origin["type"] = "custom_tool_call"
            function["parameters"] = _CUSTOM_PARAMETERS
            self._describe_grammar(function)
        if self._origins.setdefault(name, origin) != origin:  # one that is only given again replaces the earlier
            raise field_error("tools", f"two tools would both have the name {name!r:.200}")
        self._functions[name] = {"type": "function", "function": {**function, "name": name}}

    def _describe_grammar(self, function: Item) -> None:
        """Move a custom tool's grammar, if it has one, into its description."""
        grammar = function.pop("format", None)
        if isinstance(grammar, dict) and grammar.get("type") == "grammar":
            rule = f"The input must match this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
            function["description"] = f"{function.get('description', '')}\n\n{rule}".lstrip()
            self.warnings.append(f"the model is shown the grammar of {function['name']:.60}, but is not held to it")

    def _named_by(self, reference: Item) -> list[Item]:
        """The functions that a `tool_choice` means by a tool or a namespace."""
        if reference.get("type") == "namespace":
            names = [name for name, origin in self._origins.items() if origin.get("namespace") == reference.get("name")]
        elif reference.get("type") not in ("function", "custom"):
            raise field_error("tool_choice", f"a tool of the type {reference.get('type')!r:.60} cannot be chosen")
        elif _function_name(reference) in self._origins:
            names = [_function_name(reference)]
        else:  # a choice may leave out the namespace
            names = [name for name, origin in self._origins.items() if origin["name"] == reference.get("name")]
        if not names:
            raise field_error("tool_choice", f"no tool has the name {reference.get('name')!r:.200}")
        return [{"type": "function", "function": {"name": name}} for name in names]


def _is_hosted(type_name: object) -> bool:
    """Whether this is the type of a hosted tool, in any of its versions."""
    return isinstance(type_name, str) and type_name.startswith(_HOSTED_TYPES)


def as_chat_call(item: Item) -> Item:
    """The entry of a message's `tool_calls` for an item that holds an earlier call."""
    name = _function_name(item) if isinstance(item.get("name"), str) else None
    arguments = item.get("arguments")
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input")})
    elif item["type"] == "tool_search_call":
        name = _SEARCH
    return {"id": item.get("call_id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def search_answer(item: Item) -> str:
    """The text that tells the model of a `tool_search_output`."""
    names = [tool["function"]["name"] for tool in ToolSet([], [item]).functions]
    return f"You can now call: {', '.join(names)}" if names else "No tool was found."


def _function_name(tool: Item) -> str:
    if tool.get("namespace"):
        return f"{str(tool['namespace']).removesuffix('__')}__{tool.get('name')}"
    return str(tool.get("name"))


def _custom_input(arguments: str) -> str:
    """The text of a custom tool's call. If the model has made up other arguments, the tool gets them as they are."""
    with suppress(ValueError):
        parsed = json.loads(arguments)
        if isinstance(parsed, dict) and parsed.keys() == {"input"} and isinstance(parsed["input"], str):
            return parsed["input"].encode(errors="replace").decode()  # JSON can spell half a character
    return arguments


def _objects(field: str, value: object) -> list[Item]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise field_error(field, "its tools must be a list of objects")
    return value
