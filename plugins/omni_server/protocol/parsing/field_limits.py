"""How large each field of a body may be. Validation holds the GIL, so these limits are checked before it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from omni_core import InvalidRequestError
from omni_server.errors import field_error

# The names under which the clients of various servers send input pictures.
PICTURE_FIELDS = ("image", "images", "url", "input_reference", "image_reference", "reference_url", "reference_image")
_MAX_FIELDS = 256
_MAX_NAME_LENGTH = 256
_MAX_TOKEN_IDS = 2**21  # of one input
_BODY_SIZE = sys.maxsize  # no limit but that of the body
# Unless these are empty, they are refused as not supported. A message about their size would hide that.
_NOT_SUPPORTED = ("functions", "suffix")


@dataclass(frozen=True)
class _Limit:
    items: int  # of the field itself, if it is a list or an object
    values: int  # inside it, at any depth
    characters: int  # of each text in it


_USUAL = _Limit(items=256, values=10_000, characters=4_096)
_PLUGIN_FIELD = _Limit(items=100_000, values=100_000, characters=_BODY_SIZE)
_PICTURES = _Limit(items=64, values=1_000, characters=_BODY_SIZE)
_PICTURE_PROMPT = _Limit(items=256, values=10_000, characters=100_000)
_SCHEMAS = _Limit(items=1_024, values=100_000, characters=100_000)
_LIMITS = {
    **dict.fromkeys(("messages", "input", "instructions"), _Limit(items=32_768, values=400_000, characters=_BODY_SIZE)),
    **dict.fromkeys(("tools", "response_format", "text", "structured_outputs"), _SCHEMAS),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), _SCHEMAS),
    "chat_template_kwargs": _Limit(items=256, values=100_000, characters=_BODY_SIZE),
    "logit_bias": _Limit(items=300_000, values=300_000, characters=4_096),
    "stop_token_ids": _Limit(items=4_096, values=4_096, characters=4_096),
    **dict.fromkeys(("prompt", "negative_prompt", "extra_params", "diffusers_kwargs"), _PICTURE_PROMPT),
    **dict.fromkeys((*PICTURE_FIELDS, "control_image", "mask", "mask_image"), _PICTURES),
}


def check_names(fields: Mapping[str, object]) -> None:
    """Refuse a body that has too many fields, or a field with too long a name."""
    if len(fields) > _MAX_FIELDS:
        raise InvalidRequestError(f"the body is over this server's limit of {_MAX_FIELDS} fields")
    if any(len(name) > _MAX_NAME_LENGTH for name in fields):
        raise InvalidRequestError(f"a field's name is over this server's limit of {_MAX_NAME_LENGTH} characters")


def check_field(name: str, value: object) -> None:
    """Refuse a field that has too many items, too many values inside it, or too long a text."""
    if name not in _NOT_SUPPORTED:
        _check_size(name, value, _LIMITS.get(name, _USUAL))


def check_plugin_field(name: str, value: object) -> None:
    """Refuse a plugin's field that is too large. The server cannot know what it holds, so the limit is roomy."""
    _check_size(name, value, _PLUGIN_FIELD)


def split_inputs(name: str, value: object, max_items: int, numbers_are_one_input: bool = True) -> list[object]:
    """Return the inputs of a field that holds one input or a list of them.

    With `numbers_are_one_input`, a list of numbers, such as token ids, is not split.
    """
    if not isinstance(value, list):
        return [value]
    if numbers_are_one_input and value and isinstance(value[0], int | float):
        return [value]
    if not 0 < len(value) <= max_items:
        raise field_error(name, f"it has {len(value)} items; give 1 to {max_items} (--max-items)")
    return value


def check_text_input(name: str, value: object) -> None:
    """Refuse an input of a text model if it is an object, or has too many token ids."""
    if isinstance(value, list):
        _check_count(name, len(value), _MAX_TOKEN_IDS, "token ids in one input")
    elif isinstance(value, dict):
        raise field_error(name, "give a text or a list of token ids, not an object")


def _check_size(name: str, value: object, limit: _Limit) -> None:
    if isinstance(value, list | dict):
        _check_count(name, len(value), limit.items, "items")
    num_values = 0
    pending = [value]
    while pending:
        inner = pending.pop()
        if isinstance(inner, str | bytes):
            _check_count(name, len(inner), limit.characters, "characters in one text")
        elif isinstance(inner, list | dict):
            num_values += len(inner)
            _check_count(name, num_values, limit.values, "values")
            pending.extend(inner)  # a list's items, or an object's keys
            if isinstance(inner, dict):
                pending.extend(inner.values())


def _check_count(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise field_error(name, f"it is over this server's limit of {limit:,} {what}")
