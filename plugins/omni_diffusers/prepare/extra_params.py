"""Checks a request's further arguments against the pipeline's signature, its models, and the limits on cost."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Collection
from types import GenericAlias, SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from omni_core import InvalidRequestError
from omni_diffusers.prepare.meta_pipeline import Outline

_MAX_DEPTH = 4
_MAX_VALUES = 10_000
_MAX_CHARACTERS = 100_000

# The runner sets these itself, or they are tensors, pictures or functions, or they reach into the shared modules.
_RESERVED = re.compile(
    r"generator|output_type|return_dict|batch_size|num_\w+_per_prompt|fps|frame_rate|frames|video_length|callback\w*"
    r"|\w*(latents|embeds|embeds_mask|image|kwargs)"
)
# Parameters that multiply the cost as a field does, and so come under that field's limit.
_COUNTS_AS = {
    "num_inference_steps": re.compile(r"prior_num_inference_steps|num_temporal_reasoning_steps|ar_step"),
    "n": re.compile(r"ensemble_size|layers|jump_n_sample"),
    "num_frames": re.compile(r"\w*num_frames\w*|num_latent_frames_per_chunk|latent_window_size"),
    "size": re.compile(r"\w*resolution|max_input_image_size|upsampling_(width|height)"),
    "max_sequence_length": re.compile(r"\w+_max_length|\w*max_new_tokens|prompt_reps"),
}


def is_reserved(name: str) -> bool:
    return bool(_RESERVED.fullmatch(name))


def check_extra_params(outline: Outline, given: dict[str, Any], own_fields: Collection[str]) -> dict[str, Any]:
    """The values, converted to the types of the pipeline's signature. A None is left out, as it means the default."""
    _check_bulk(given)
    allowed = [name for name in outline.parameters if name not in own_fields and not is_reserved(name)]
    checked = {}
    for name, value in given.items():
        if name not in allowed:
            hint = "it is a field of the request" if name in own_fields else f"it takes: {', '.join(allowed) or 'none'}"
            raise InvalidRequestError(f"extra_params: {outline.name} takes no {name!r:.100} here; {hint}")
        if value is not None:
            converted = _typed(outline, name, _as_json(name, value))
            _as_json(name, converted)  # the text "inf" converts to a number that is not finite
            checked[name] = converted
    if "clip_skip" in checked:
        _check_clip_skip(outline, checked["clip_skip"])
    return checked


def check_costs(request: Any, check_limits: Callable[[Any], None]) -> None:
    """Hold the converted `extra_params` that multiply the cost to the limits of the fields that they resemble."""
    for name, value in (request.extra_params or {}).items():
        field = next((field for field, pattern in _COUNTS_AS.items() if pattern.fullmatch(name)), None)
        if field is None or not isinstance(value, int):
            continue
        update: dict[str, Any] = {field: value}
        if field == "size":
            update = {"width": value, "height": value}
        elif field == "max_sequence_length":
            update = {"extra_params": update}
        try:
            check_limits(request.model_copy(update=update))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"extra_params: {name} counts as {field}, and {error}") from None


def _check_bulk(given: dict[str, Any]) -> None:
    """Refuse what is too deep or too long, without going through all of it."""
    level: list[Any] = [given]
    values = characters = 0
    for _ in range(_MAX_DEPTH + 2):  # the object itself is a level, and so are the innermost values
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict | list | tuple):
                values += len(value)
                if values > _MAX_VALUES:
                    raise InvalidRequestError(f"extra_params: it holds over {_MAX_VALUES} values")
                inner.extend(value.values() if isinstance(value, dict) else value)
        level = inner
    if level:
        raise InvalidRequestError(f"extra_params: a value is nested over {_MAX_DEPTH} deep")
    if characters > _MAX_CHARACTERS:
        raise InvalidRequestError(f"extra_params: its texts have over {_MAX_CHARACTERS} characters")


def _as_json(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise InvalidRequestError(f"extra_params: {name} must be finite numbers, text, or lists of them") from None


def _typed(outline: Outline, name: str, value: Any) -> Any:
    annotation = _annotation(outline, name)
    if annotation is inspect.Parameter.empty:
        return value
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise InvalidRequestError(f"extra_params: {name}: {error.errors()[0]['msg']} (got {value!r:.60})") from None


def _annotation(outline: Outline, name: str) -> Any:
    annotation = outline.parameters[name].annotation
    if isinstance(annotation, str):  # this one alone, as diffusers has some that cannot be evaluated
        holder = SimpleNamespace(__annotations__={name: annotation})
        namespace = inspect.unwrap(type(outline.pipeline).__call__).__globals__
        try:
            annotation = typing.get_type_hints(holder, namespace)[name]
        except (NameError, TypeError):
            return inspect.Parameter.empty
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple and len(members) == 1:  # diffusers means a tuple of any length
        return GenericAlias(tuple, (members[0], ...))
    return annotation


def _check_clip_skip(outline: Outline, clip_skip: int) -> None:
    parts = outline.pipeline.components.values()
    depths = [part.config.num_hidden_layers for part in parts if type(part).__name__.startswith("CLIPText")]
    if not depths:
        return
    most = min(depths)
    if "text_encoder_2" in outline.pipeline.components:  # these count from the last layer but one
        most -= 1
    lowest = most - 2 * min(depths) - 1  # a negative one counts from the first layer
    if not lowest <= clip_skip <= most:
        raise InvalidRequestError(f"extra_params: clip_skip is {clip_skip}, and this text encoder allows 0 to {most}")
