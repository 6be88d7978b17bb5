"""Finds the parts of a JSON schema. The schema may be malformed, which is for llguidance to report."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TABLES_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples", "example")
_MAX_REFERENCES = 64  # that are followed from one place
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def subschemas(root: Schema) -> Iterator[Schema]:
    """Yield the schema and all those inside it. Each may be changed in place before its own parts are found."""
    pending: list[object] = [root]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for keyword, value in part.items():
                if keyword in _TABLES_OF_SCHEMAS:
                    pending += table_of(part, keyword).values()
                elif keyword not in _VALUES:  # a `$ref` may point under any keyword
                    pending.append(value)


def table_of(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def list_of(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def required_names(schema: Schema) -> set[str]:
    return set(map(str, list_of(schema, "required")))


def listed_values(schema: Schema) -> list[Any]:
    """The values of its `const` or its `enum`, or an empty list if it has neither."""
    return [schema["const"]] if "const" in schema else list_of(schema, "enum")


def stated_types(schema: Schema) -> list[str]:
    """The types that its own keywords allow, or an empty list if they do not say."""
    if isinstance(schema.get("type"), str):
        return [schema["type"]]
    types = list_of(schema, "type") or [_JSON_TYPES.get(type(value)) for value in listed_values(schema)]
    return list(dict.fromkeys(map(str, types)))


def resolved(schema: object, root: Schema) -> Schema:
    """Follow `$ref` to a schema that has none, or that has properties of its own. What is not found reads as {}."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, dict):
            break
        if not isinstance(schema.get("$ref"), str) or "properties" in schema:
            return schema
        start, *names = unquote(schema["$ref"]).split("/")
        schema = root if start == "#" else None
        for name in names:
            key = name.replace("~1", "/").replace("~0", "~")
            if isinstance(schema, list) and key.isdecimal() and int(key) < len(schema):
                schema = schema[int(key)]
            else:
                schema = schema.get(key) if isinstance(schema, dict) else None
    return {}


def argument_types(parameters: Schema) -> dict[str, list[str]]:
    """The types that each of a tool's arguments may have, through references and unions."""
    types: dict[str, list[str]] = {}
    for name, schema in table_of(resolved(parameters, parameters), "properties").items():
        types[name] = []
        parts = [schema]
        for part in parts:
            target = resolved(part, parameters)
            types[name] += stated_types(target) + ["null"] * bool(target.get("nullable"))
            for keyword in ("anyOf", "oneOf", "allOf"):
                parts += list_of(target, keyword)[: _MAX_REFERENCES - len(parts)]
    return types
