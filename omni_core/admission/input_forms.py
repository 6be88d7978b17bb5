"""The forms in which a caller may give the inputs of a call, each turned into a list with one item for each input."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from omni_core.kinds.tasks import RunRequest
from omni_core.request import Request

# One input or several. An input is a request, a dict of its fields, or a text.
Inputs = Request | Mapping[str, object] | str | Iterable[object]


def as_list(inputs: Inputs) -> list[object]:
    """The inputs as a list. A single input becomes a list of one."""
    if isinstance(inputs, Request | Mapping | str) or not isinstance(inputs, Iterable):
        return [inputs]
    return list(inputs)


def as_conversations(inputs: Inputs) -> list[object]:
    """The inputs of a chat call. A list of messages is one conversation, whether it is an input or the whole call."""
    items = as_list(inputs)
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        items = [items]
    return [_list_as_field("messages", item) for item in items]


def as_texts(inputs: Inputs) -> list[object]:
    """The inputs of an embedding call. A list of token ids is one text, whether it is an input or the whole call."""
    items = as_list(inputs)
    if items and all(isinstance(item, int) for item in items):
        items = [items]
    return [_list_as_field("input", item) for item in items]


def as_recordings(inputs: object) -> list[object]:
    """The inputs of a transcription. Bytes and arrays are one recording each, though they can be iterated."""
    return _as_field("audio", inputs)


def as_task_inputs(inputs: object) -> list[object]:
    """The inputs of a task. A picture, bytes or an array is one input."""
    return _as_field("input", inputs)


def with_parameters(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a task's call, with those that are neither its own nor a request's put into `parameters`."""
    own = {name: keywords[name] for name in keywords.keys() & {"on_error", "on_progress", *RunRequest.model_fields}}
    others = {name: value for name, value in keywords.items() if name not in own}
    return {**own, "parameters": {**own.get("parameters", {}), **others}} if others else own


def _as_field(name: str, inputs: object) -> list[object]:
    is_several = isinstance(inputs, list | tuple | Iterator)
    items = list(inputs) if is_several else [inputs]  # type: ignore[call-overload]
    return [item if isinstance(item, Request | Mapping) else {name: item} for item in items]


def _list_as_field(name: str, item: object) -> object:
    if isinstance(item, list | tuple):
        return {name: item}
    return item
