"""Checks a request's further arguments against the pipeline's signature."""

import inspect
import json
import re
import typing
from collections.abc import Collection
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from omni_core import InvalidRequestError
from omni_diffusers._outline import Outline

# The runner sets these itself, or they are tensors, pictures or functions, or they reach into the shared modules.
_RESERVED = re.compile(
    r"generator|output_type|return_dict|batch_size|num_\w+_per_prompt|fps|frame_rate|callback\w*"
    r"|\w*(latents|embeds|embeds_mask|image|kwargs)"
)


def check_extra_params(outline: Outline, given: dict[str, Any], own_fields: Collection[str]) -> dict[str, Any]:
    allowed = [name for name in outline.parameters if name not in own_fields and not _RESERVED.fullmatch(name)]
    checked = {}
    for name, value in given.items():
        if name not in allowed:
            hint = "it is a field of the request" if name in own_fields else f"it takes: {', '.join(allowed) or 'none'}"
            raise InvalidRequestError(f"extra_params: {outline.name} takes no {name!r} here; {hint}")
        try:
            text = json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise InvalidRequestError(f"extra_params: {name} must be finite numbers, text, or lists of them") from None
        if value is not None:
            checked[name] = _typed(outline, name, json.loads(text))
    return checked


def _typed(outline: Outline, name: str, value: Any) -> Any:
    annotation = outline.parameters[name].annotation
    if isinstance(annotation, str):
        annotation = typing.get_type_hints(inspect.unwrap(type(outline.pipeline).__call__))[name]
    if annotation is inspect.Parameter.empty:
        return value
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise InvalidRequestError(f"extra_params: {name}: {error.errors()[0]['msg']} (got {value!r:.60})") from None
