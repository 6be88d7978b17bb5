"""Checks a request's `extra_params` against the pipeline's signature, its models, and the limits on cost."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Collection, Mapping
from types import GenericAlias, SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from omni_core import InvalidRequestError, Request
from omni_diffusers.payload import Arguments, VisualRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline

_MAX_DEPTH = 4
_MAX_VALUES = 10_000
_MAX_CHARACTERS = 100_000

# The runner sets these itself, or they are tensors, pictures or functions, or they reach into the shared modules.
_RESERVED = re.compile(
    r"generator|output_type|return_dict|batch_size|num_\w+_per_prompt|fps|frame_rate|frames|video_length|callback\w*"
    r"|\w*(latents|embeds|embeds_mask|image|kwargs)"
)
# For each field, the parameters that multiply the cost as it does, and so come under its limit.
_COUNTS_AS = {
    "num_inference_steps": re.compile(r"prior_num_inference_steps|num_temporal_reasoning_steps|ar_step"),
    "n": re.compile(r"ensemble_size|layers|jump_n_sample"),
    "num_frames": re.compile(r"\w*num_frames\w*|num_latent_frames_per_chunk|latent_window_size"),
    "size": re.compile(r"\w*resolution|max_input_image_size|upsampling_(width|height)"),
    "max_sequence_length": re.compile(r"\w+_max_length|\w*max_new_tokens|prompt_reps"),
}


def is_reserved(name: str) -> bool:
    """Whether a pipeline's parameter is one that `extra_params` may never set."""
    return bool(_RESERVED.fullmatch(name))


def check_extra_params(meta: MetaPipeline, given: Mapping[str, object], request_fields: Collection[str]) -> Arguments:
    """Return the values, converted to the types in the pipeline's signature. A value of None is dropped."""
    _check_size(given)
    allowed = [name for name in meta.parameters if name not in request_fields and not is_reserved(name)]
    checked: Arguments = {}
    for name, value in given.items():
        if name not in allowed:
            hint = f"it takes: {', '.join(allowed) or 'none'}"
            if name in request_fields:
                hint = "it is a field of the request"
            raise InvalidRequestError(f"extra_params: {meta.name} takes no {name!r:.100} here; {hint}")
        if value is None:
            continue
        checked[name] = _convert(meta, name, _as_plain_json(name, value))
        _as_plain_json(name, checked[name])  # the text "inf" converts to a number that is not finite
    if "clip_skip" in checked:
        _check_clip_skip(meta, checked["clip_skip"])
    return checked


def check_costs(request: VisualRequest, check_limits: Callable[[Request], None]) -> None:
    """Hold each converted value that multiplies the cost to the limit of the field that it resembles."""
    for name, value in (request.extra_params or {}).items():
        field = _field_resembling(name)
        if field is None or not isinstance(value, int):
            continue
        update: dict[str, object] = {field: value}
        if field == "size":
            update = {"width": value, "height": value}
        elif field == "max_sequence_length":  # it has a limit, though it is no field of a request
            update = {"extra_params": update}
        try:
            check_limits(request.model_copy(update=update))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"extra_params: {name} counts as {field}, and {error}") from None


def _field_resembling(parameter: str) -> str | None:
    for field, pattern in _COUNTS_AS.items():
        if pattern.fullmatch(parameter):
            return field
    return None


def _check_size(given: Mapping[str, object]) -> None:
    """Refuse values that are nested too deeply or are too long, without going through all of them."""
    level: list[object] = [given]
    num_values = 0
    num_characters = 0
    for _ in range(_MAX_DEPTH + 2):  # the object itself is a level, and so are the innermost values
        next_level: list[object] = []
        for value in level:
            if isinstance(value, str):
                num_characters += len(value)
            elif isinstance(value, dict | list | tuple):
                num_values += len(value)
                if num_values > _MAX_VALUES:
                    raise InvalidRequestError(f"extra_params: it holds over {_MAX_VALUES} values")
                next_level.extend(value.values() if isinstance(value, dict) else value)
        level = next_level
    if level:
        raise InvalidRequestError(f"extra_params: a value is nested over {_MAX_DEPTH} deep")
    if num_characters > _MAX_CHARACTERS:
        raise InvalidRequestError(f"extra_params: its texts have over {_MAX_CHARACTERS} characters")


def _as_plain_json(name: str, value: object) -> object:
    """The value as it would come over HTTP. This raises for one that JSON cannot hold."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise InvalidRequestError(f"extra_params: {name} must be finite numbers, text, or lists of them") from None


def _convert(meta: MetaPipeline, name: str, value: object) -> object:
    """Convert a value to the type that the pipeline declares for the parameter, if it declares one."""
    annotation = _annotation_of(meta, name)
    if annotation is inspect.Parameter.empty:
        return value
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise InvalidRequestError(f"extra_params: {name}: {error.errors()[0]['msg']} (got {value!r:.60})") from None


def _annotation_of(meta: MetaPipeline, name: str) -> Any:
    annotation = meta.parameters[name].annotation
    if isinstance(annotation, str):
        # Only this one is evaluated, because diffusers has some annotations that cannot be.
        holder = SimpleNamespace(__annotations__={name: annotation})
        namespace = inspect.unwrap(type(meta.pipeline).__call__).__globals__
        try:
            annotation = typing.get_type_hints(holder, namespace)[name]
        except (NameError, TypeError):
            return inspect.Parameter.empty
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple and len(members) == 1:  # diffusers means a tuple of any length
        return GenericAlias(tuple, (members[0], ...))
    return annotation


def _check_clip_skip(meta: MetaPipeline, clip_skip: int) -> None:
    """Refuse a `clip_skip` that points at a layer which a CLIP text encoder does not have."""
    components = meta.pipeline.components
    encoders = [part for part in components.values() if type(part).__name__.startswith("CLIPText")]
    if not encoders:
        return
    num_layers = min(encoder.config.num_hidden_layers for encoder in encoders)
    highest = num_layers
    if "text_encoder_2" in components:  # these pipelines count from the last layer but one
        highest -= 1
    lowest = highest - 2 * num_layers - 1  # a negative value counts from the first layer
    if not lowest <= clip_skip <= highest:
        raise InvalidRequestError(
            f"extra_params: clip_skip is {clip_skip}, and this text encoder allows 0 to {highest}"
        )
