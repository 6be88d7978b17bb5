"""How large each field of a body may be. These are checked before any field is validated."""

import sys
from dataclasses import dataclass
from typing import Any

from omni_core import InvalidRequestError

PICTURE_FIELDS = ("image", "images", "url", "input_reference", "image_reference", "reference_url", "reference_image")
_MOST_FIELDS = 256
_LONGEST_NAME = 256
_MOST_TOKEN_IDS = 2**21  # of one input
_BODY_SIZE = sys.maxsize  # no limit but that of the body
# Unless these are empty, they are refused as not supported. A message about their size would hide that.
_NOT_SUPPORTED = ("tools", "functions", "suffix")


@dataclass(frozen=True)
class _Limit:
    items: int  # of the field itself, if it is a list or an object
    values: int  # inside it, at any depth
    characters: int  # of each text in it


_USUAL = _Limit(items=256, values=10_000, characters=4_096)
_PICTURES = _Limit(items=64, values=1_000, characters=_BODY_SIZE)
_PICTURE_PROMPT = _Limit(items=256, values=10_000, characters=100_000)
_LIMITS = {
    "messages": _Limit(items=32_768, values=400_000, characters=_BODY_SIZE),
    "chat_template_kwargs": _Limit(items=256, values=100_000, characters=_BODY_SIZE),
    "logit_bias": _Limit(items=300_000, values=300_000, characters=4_096),
    "stop_token_ids": _Limit(items=4_096, values=4_096, characters=4_096),
    **dict.fromkeys(("prompt", "negative_prompt", "extra_params", "diffusers_kwargs"), _PICTURE_PROMPT),
    **dict.fromkeys((*PICTURE_FIELDS, "control_image", "mask", "mask_image"), _PICTURES),
}


def check_names(fields: dict[str, Any]) -> None:
    if len(fields) > _MOST_FIELDS:
        raise InvalidRequestError(f"the body is over this server's limit of {_MOST_FIELDS} fields")
    if any(len(name) > _LONGEST_NAME for name in fields):
        raise InvalidRequestError(f"a field's name is over this server's limit of {_LONGEST_NAME} characters")


def check_field(name: str, value: Any) -> None:
    """Refuse a field that has too many items, too many values inside it, or too long a text."""
    if name in _NOT_SUPPORTED:
        return
    limit = _LIMITS.get(name, _USUAL)
    if isinstance(value, list | dict):
        _check(name, len(value), limit.items, "items")
    values = 0
    pending = [value]
    while pending:
        inner = pending.pop()
        if isinstance(inner, str | bytes):
            _check(name, len(inner), limit.characters, "characters in one text")
        elif isinstance(inner, list | dict):
            values += len(inner)
            _check(name, values, limit.values, "values")
            pending.extend(inner)  # of an object, the keys
            if isinstance(inner, dict):
                pending.extend(inner.values())


def split_inputs(name: str, value: Any, max_items: int) -> list[Any]:
    """The inputs of a field that holds one or several. A list of token ids is one input."""
    inputs = [value]
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        inputs = value
    if not 0 < len(inputs) <= max_items:
        raise InvalidRequestError(f"{name}: it has {len(inputs)} items; give 1 to {max_items} (--max-items)")
    for item in inputs:
        if isinstance(item, list):
            _check(name, len(item), _MOST_TOKEN_IDS, "token ids in one input")
        elif isinstance(item, dict):
            raise InvalidRequestError(f"{name}: give a text or a list of token ids, not an object")
    return inputs


def _check(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name}: it is over this server's limit of {limit:,} {what}")
