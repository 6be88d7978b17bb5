"""Turns the fields of a body into those of the core's request. Each function changes the dict in place.

A route takes out the fields that are its own. The engine validates the rest, and refuses any that it does not know.
"""

import json
import re
from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from omni_core import RouteOptions
from omni_server.errors import FieldError, field_error
from omni_server.protocol.parsing.json_text import json_or_text

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound=RouteOptions)
Fields = dict[str, object]
INTEGER = TypeAdapter(int)
_DEVICE_INDEX = re.compile(r":\d+$")


def names_in_body(model_type: type[BaseModel]) -> list[str]:
    """The names under which a body gives the fields of a pydantic model."""
    return [field.alias or name for name, field in model_type.model_fields.items()]


def take_options(fields: Fields, options_type: type[OptionsT]) -> OptionsT:
    """Remove the fields that belong to a route, and validate them as its options."""
    given = {name: fields.pop(name) for name in names_in_body(options_type) if name in fields}
    try:
        return options_type.model_validate(given)
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        if not location:  # a check across several fields
            raise FieldError(_first_problem(error)) from None
        raise field_error(str(location[0]), _first_problem(error)) from None


def validate_field(name: str, value: object, field_type: TypeAdapter[T]) -> T:
    """Convert the value of one field to its type, or refuse the field."""
    try:
        return field_type.validate_python(value)
    except ValidationError as error:
        raise field_error(name, _first_problem(error)) from None


def _first_problem(error: ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def rename(fields: Fields, old: str, new: str) -> None:
    """Let `old` be another name for the field `new`. A body may give both, if they agree."""
    if old not in fields:
        return
    value = fields.pop(old)
    if new in fields and fields[new] != value:
        raise field_error(old, f"it contradicts {new}")
    fields[new] = value


def drop_unsupported(fields: Fields, harmless_values: Mapping[str, tuple[object, ...]]) -> None:
    """Remove fields that are not supported. Each is refused unless its value only spells out what happens anyway."""
    for name in fields.keys() & harmless_values.keys():
        value = fields.pop(name)
        if isinstance(value, str):
            value = json_or_text(name, value)
        if value not in harmless_values[name]:
            raise field_error(name, f"it is not supported, other than as {json.dumps(harmless_values[name][0])}")


def adapt_noise(fields: Fields) -> None:
    """Accept what other servers accept: a negative seed, and a `generator_device` with an index, such as cuda:0."""
    if "seed" in fields:
        seed = validate_field("seed", fields["seed"], INTEGER)
        if -(2**63) <= seed < 0:
            seed += 2**63
        fields["seed"] = seed
    device = fields.get("generator_device")
    if isinstance(device, str):
        fields["generator_device"] = _DEVICE_INDEX.sub("", device)
