"""Rewrites a JSON schema into one that llguidance enforces exactly. Whatever fits the new one fits the given one."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from omni_transformers.structured.one_of import OneOfRewriter
from omni_transformers.structured.schema_parts import (
    Schema,
    listed_values,
    required_names,
    resolved,
    stated_types,
    subschemas,
    table_of,
)

MAX_GRAMMAR_LENGTH = 100_000  # characters

_ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_FORMATS_OF_ANY_TEXT = {"path", "file-path", "directory-path", "binary", "password"}
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_BASE64 = "^({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?$"
_SCHEMAS_OF_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID.format(version=version)} for version in range(1, 9)},
    "base64": {"pattern": _BASE64.format(letter="[A-Za-z0-9+/]")},
    "byte": {"pattern": _BASE64.format(letter="[A-Za-z0-9+/]")},
    "base64url": {"pattern": _BASE64.format(letter="[A-Za-z0-9_-]")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
}
_ANNOTATIONS = {"title", "description", "default", "examples", "type"}  # in a schema of names, which are all strings
# llguidance reads numbers as float64, and writes the range between two bounds with int64.
_LARGEST_EXACT = 2**53 - 1
_LARGEST_BOUND = 2**63 - 2048
_NARROW_RANGE = 2**32  # rounding its bounds would take away a share of the values that matters
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # with their outward directions


class SchemaError(ValueError):
    """No grammar can hold a reply to the schema."""


def enforceable(given: Mapping[str, Any], warnings: list[str]) -> Schema:
    """Return the rewritten schema, and add to `warnings` what it leaves out. Raises `SchemaError`."""
    text = json.dumps(given)
    root = json.loads(text)
    original = json.loads(text)
    added_length = 0
    for schema in subschemas(root):
        schema.pop("discriminator", None)  # only a hint, with which llguidance would refuse a recursive union
        added_length += _rewrite_property_names(schema, original)
        if added_length > MAX_GRAMMAR_LENGTH:  # many objects may refer to one long list of names
            raise SchemaError(f"its propertyNames come to over {MAX_GRAMMAR_LENGTH:,} characters")
        _check_values(listed_values(schema))
        _check_min_properties(schema)
        _round_bounds(schema, warnings)
        _rewrite_format(schema, warnings)
    one_of = OneOfRewriter(root, original)
    for schema in subschemas(root):
        one_of.rewrite(schema)
    return root


def _check_values(values: list[Any]) -> None:
    pending = list(values)
    for value in pending:
        if isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and not _is_read_exactly(value):
            raise SchemaError(f"the number {value!r:.40} has too many digits to be written exactly; make it a string")


def _is_read_exactly(number: float) -> bool:
    """llguidance makes a float64 of a number's digits, and divides that by a power of ten."""
    if not abs(number) <= _LARGEST_BOUND:
        return False
    if number % 1 == 0:
        return float(number) == number
    mantissa, _, exponent = repr(number).partition("e")
    num_decimals = len(mantissa.partition(".")[2]) - int(exponent or 0)
    return float(mantissa.replace(".", "")) / float(f"1e{num_decimals}") == number


def _check_min_properties(schema: Schema) -> None:
    """A grammar counts keys, and cannot keep one that the schema does not list from being repeated."""
    count = schema.get("minProperties")
    if isinstance(count, int | float) and count > len(required_names(schema)) + 1:
        raise SchemaError(f"minProperties of {count} cannot be enforced, as a key may repeat; list the required keys")


def _is_large(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT


def _round_bounds(schema: Schema, warnings: list[str]) -> None:
    """Move a large bound inwards, to a number that llguidance reads as it is."""
    bounds = {keyword: schema[keyword] for keyword in _BOUNDS if isinstance(schema.get(keyword), int | float)}
    for keyword, bound in bounds.items():
        if not _is_large(bound):
            continue
        outwards = _BOUNDS[keyword]
        opposites = [other for name, other in bounds.items() if _BOUNDS[name] != outwards]
        if bound * outwards < -_LARGEST_BOUND or any(
            bound - _NARROW_RANGE < other < bound + _NARROW_RANGE for other in opposites
        ):
            raise SchemaError(f"the {keyword} {bound!r:.40} has too many digits to be enforced; use a string's pattern")
        if abs(bound) > 2**63:
            warnings.append("a schema allows numbers beyond 2^63, and the reply is held to smaller ones")
        clamped = max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
        # Two steps, since both the conversion and the printing of a float may round outwards.
        schema[keyword] = int(clamped - 2 * outwards * math.ulp(clamped))


def _rewrite_format(schema: Schema, warnings: list[str]) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in _ENFORCED_FORMATS:
        return
    del schema["format"]
    if name in _SCHEMAS_OF_FORMATS:
        schema["allOf"] = [{"allOf": schema.get("allOf", [{}])}, _SCHEMAS_OF_FORMATS[name]]
    elif name not in _FORMATS_OF_ANY_TEXT and "string" in (stated_types(schema) or ["string"]):
        warnings.append(f"the format {name!r:.40} of a schema is not enforced, so any string may stand there")


def _rewrite_property_names(schema: Schema, root: Schema) -> int:
    """Turn `propertyNames` into a pattern if possible, and return the length of the rules that it has read."""
    given = schema.get("propertyNames")
    if not isinstance(given, dict):
        return 0
    target = resolved(given, root)
    rules = {keyword: value for keyword, value in target.items() if keyword not in _ANNOTATIONS}
    is_understood = target is given or (target and given.keys() - _ANNOTATIONS == {"$ref"})
    if not is_understood or target.get("type", "string") != "string":
        return len(str(rules))

    pattern = _pattern_of(rules)
    if not rules:
        del schema["propertyNames"]
    elif pattern is not None and not table_of(schema, "properties") and "patternProperties" not in schema:
        del schema["propertyNames"]
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False
    return len(str(rules))


def _pattern_of(rules: Schema) -> str | None:
    """One pattern for the strings that some keywords allow, or None if there is none."""
    if rules.keys() == {"pattern"}:
        return str(rules["pattern"])
    if rules.keys() in ({"enum"}, {"const"}):
        names = [
            re.sub(r"[][(){}.*+?^$|\\]", r"\\\g<0>", name) for name in listed_values(rules) if isinstance(name, str)
        ]
        return f"^({'|'.join(names)})$" if names else None
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules == {"format": "uuid"}:
        return _UUID.format(version="[1-8]")
    if rules.keys() == {"format"}:
        return _SCHEMAS_OF_FORMATS.get(str(rules["format"]), {}).get("pattern")
    return None
