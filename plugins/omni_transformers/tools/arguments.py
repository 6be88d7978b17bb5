"""What a tool's schema says about each of its arguments, for the forms that write them one by one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_transformers.structured.schema_parts import (
    Schema,
    listed_values,
    required_names,
    resolved,
    stated_types,
    subschemas,
    table_of,
)

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}


class Argument(NamedTuple):
    """One argument of a tool whose calls are held to its schema."""

    name: str
    is_required: bool
    schema: Schema  # it stands alone
    # Set if the value can be written as bare text: to the texts that it may be, or to an empty list for any text.
    texts: list[str] | None


def held_arguments(parameters: Mapping[str, Any] | None) -> list[Argument] | None:
    """A tool's arguments, or None if holding each to its own schema would not hold them all to the tool's."""
    root = dict(parameters or {})
    properties, required = table_of(root, "properties"), required_names(root)
    references = [str(part["$ref"]) for part in subschemas(root) if "$ref" in part]
    is_open = bool(root) and "properties" not in root and root.get("additionalProperties") is not False
    if (
        root.keys() - _PLAIN_OBJECT
        or required - properties.keys()
        or not all(isinstance(schema, dict) for schema in properties.values())
        or not all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
        or is_open
    ):
        return None
    definitions = {keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}
    arguments = []
    for name, schema in properties.items():
        has_references = any("$ref" in part for part in subschemas(schema))
        alone = {**schema, **definitions} if has_references else schema
        arguments.append(Argument(name, name in required, alone, _texts_of(schema, root)))
    return arguments


def _texts_of(schema: Schema, root: Schema) -> list[str] | None:
    target = resolved(schema, root)
    keywords = {*schema, *target} - _ANNOTATIONS - {"$ref"}
    if target is not schema and schema.keys() - _ANNOTATIONS != {"$ref"}:
        return None
    texts = listed_values(target)
    is_text = stated_types(target) == ["string"] and all(isinstance(text, str) for text in texts)
    return texts if is_text and keywords <= {"type", "enum", "const"} else None
