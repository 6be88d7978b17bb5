"""The `lora` field, by which a request chooses among the adapters of the setting `lora_modules`."""

import json
import re
from collections.abc import Collection
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from omni_core.errors import InvalidRequestError

_MAX_LORAS = 16  # each one adds two matrix products to every layer that it adapts
_JSON_LIST = re.compile(r'\s*\[\s*[{"\]]')  # an adapter's name may start with a bracket too


class Lora(BaseModel):
    """An adapter from the `lora_modules` setting, and the weight to give it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


def parse_json_object(value: object) -> object:
    """Parse an object that is given as JSON text, as a flag or a form gives it."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    return value


def _parse_loras(value: object) -> Lora | list[Lora] | None:
    """Parse the `lora` field. One adapter gives a `Lora`, even if it came in a list, and several give a list."""
    items = _lora_items(value)
    if len(items) > _MAX_LORAS:
        raise ValueError(f"it has {len(items)} adapters; give at most {_MAX_LORAS}")
    loras = [_parse_lora(item) for item in items]
    names = [lora.name for lora in loras]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is given twice; give it once, with the scale that you want")
    if not loras:
        return None
    if len(loras) == 1:
        return loras[0]
    return loras


def _lora_items(value: object) -> list[object]:
    """The adapters of the `lora` field, not yet parsed. A flag or a form may give a list of them as JSON text."""
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        value = [value]
    items = []
    for item in value:
        if isinstance(item, str) and _JSON_LIST.match(item):
            items += json.loads(item)
        else:
            items.append(item)
    return items


def _parse_lora(value: object) -> Lora:
    """Parse one adapter. Its name alone stands for the adapter at full weight."""
    value = parse_json_object(value)
    if isinstance(value, str):
        return Lora(name=value)
    return Lora.model_validate(value)


LoraField = Annotated[
    Lora | list[Lora] | None,
    BeforeValidator(_parse_loras),
    Field(description='A name from lora_modules, or {"name": ..., "scale": ...}, or several of these.'),
]


def listed_loras(lora: Lora | list[Lora] | None) -> list[Lora]:
    """The adapters in a request's `lora` field, which holds none, one or a list."""
    if isinstance(lora, Lora):
        return [lora]
    return list(lora or ())


def check_loras(lora: Lora | list[Lora] | None, known_names: Collection[str]) -> None:
    """Refuse a request that names an adapter which has not been loaded."""
    for each in listed_loras(lora):
        if each.name not in known_names:
            names = ", ".join(known_names) or "none"
            raise InvalidRequestError(f"no LoRA named {each.name!r:.100}; lora_modules has: {names}")
