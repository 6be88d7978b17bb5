"""Makes the choices of a `oneOf` exclude each other, as a grammar cannot say that a value fits only one of them."""

from omni_transformers.structured.schema_parts import (
    Schema,
    list_of,
    listed_values,
    required_names,
    resolved,
    stated_types,
    table_of,
)

_MAX_COMPARISONS = 200_000  # for one schema


class OneOfRewriter:
    """Turns a `oneOf` of objects into an `anyOf`. Each object gets its tag, or lacks a key that the others require."""

    def __init__(self, root: Schema, original: Schema) -> None:
        """`root` is changed in place. `original` is the schema as it was given, which a reply must fit."""
        self._root = root
        self._original = original
        self._comparisons_left = _MAX_COMPARISONS

    def rewrite(self, schema: Schema) -> None:
        """If its choices cannot all be told apart here, it is left for llguidance to prove that, or to refuse."""
        branches = list_of(schema, "oneOf")
        if not branches or "anyOf" in schema:
            return
        choices = [resolved(branch, self._original) for branch in branches]
        narrowings = []
        for index, choice in enumerate(choices):
            keys: dict[str, bool] = {}
            if not all(self._separate(choice, other, keys) for other in choices[:index] + choices[index + 1 :]):
                return
            narrowings.append(keys)

        narrowed = [self._narrowed(branch, keys) for branch, keys in zip(branches, narrowings, strict=True)]
        keywords = [
            ("anyOf", narrowed) if keyword == "oneOf" else (keyword, value) for keyword, value in schema.items()
        ]
        schema.clear()  # the order of the keywords decides that of the properties
        schema.update(keywords)

    def _separate(self, choice: Schema, other: Schema, keys: dict[str, bool]) -> bool:
        """Return whether `choice` can be kept from fitting `other`. Note in `keys` which key it must have, or lack."""
        properties = table_of(choice, "properties")
        self._comparisons_left -= 1 + _size_of(choice) + _size_of(other)
        if self._comparisons_left < 0:
            return False
        if _have_other_types(choice, other):
            return True
        if stated_types(choice) != ["object"] and (stated_types(choice) or not (properties or "required" in choice)):
            return False

        required = required_names(choice)
        other_properties = table_of(other, "properties")
        tags = [name for name in properties if self._differ(properties[name], other_properties.get(name))]
        missing = sorted(required_names(other) - required - properties.keys())
        is_closed = other.get("additionalProperties") is False and "patternProperties" not in other
        present = sorted(required.intersection(tags)) or sorted(required - other_properties.keys()) * is_closed or tags
        if present:
            keys[present[0]] = True
        elif missing:
            keys[missing[0]] = False
        return bool(present or missing)

    def _differ(self, first: object, second: object) -> bool:
        """Whether two schemas both list their values, and share none."""
        values, others = (listed_values(resolved(each, self._original)) for each in (first, second))
        self._comparisons_left -= len(values) * len(others)
        return bool(values and others) and self._comparisons_left >= 0 and not any(each in others for each in values)

    def _narrowed(self, branch: object, keys: dict[str, bool]) -> object:
        if not keys:
            return branch
        target = resolved(branch, self._root)
        # In place, since llguidance cannot add keywords to a reference that is recursive.
        required = required_names(target)
        target["required"] = list_of(target, "required") + [key for key in keys if keys[key] and key not in required]
        target.setdefault("type", "object")
        absent = {key: False for key in keys if not keys[key]}
        return {"allOf": [branch, {"properties": absent}]} if absent else branch


def _size_of(schema: Schema) -> int:
    return len(table_of(schema, "properties")) + len(list_of(schema, "required")) + len(list_of(schema, "enum"))


def _have_other_types(first: Schema, second: Schema) -> bool:
    types, others = ({each.replace("integer", "number") for each in stated_types(part)} for part in (first, second))
    return bool(types and others) and types.isdisjoint(others)
