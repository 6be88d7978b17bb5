"""Requests for a task of transformers' pipelines, such as tagging a text or classifying a picture, and their route."""

import base64
import io
import zlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from omni_core.kind import RequestKind, Route, RouteOptions
from omni_core.kinds.lora import parse_json_object
from omni_core.request import Request
from omni_core.result import Output, Result


class RunRequest(Request):
    """One input of a task. A text is only ever a text, and never names a file or an address."""

    input: Any = Field(description="A text, or else a picture or a recording: its bytes, a data URL, or an object.")
    parameters: Annotated[dict[str, Any], BeforeValidator(parse_json_object)] = Field(
        default_factory=dict, description='Those of the task, such as {"top_k": 3}.'
    )


def task_output_as_json(output: object) -> object:
    """A task's output as plain data. A picture, such as a mask, becomes a data URL."""
    if isinstance(output, Mapping):
        return {name: task_output_as_json(value) for name, value in output.items()}
    if isinstance(output, list | tuple):
        return [value if isinstance(value, float) else task_output_as_json(value) for value in output]
    if isinstance(output, np.ndarray):
        return output.tolist()
    if hasattr(output, "save"):
        file = io.BytesIO()
        output.save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return output


class RunRoute(Route):
    """What the model's task gives for each input. A picture or a recording is a data URL or an upload."""

    path = "/v1/run"
    inputs_field = "input"
    takes_forms = True

    def reply(self, model: str, results: list[Result], options: RouteOptions) -> dict[str, object]:
        def items() -> Iterator[dict[str, object]]:
            for index, result in enumerate(results):
                yield {"index": index, "output": task_output_as_json(result.data["output"])}

        tokens = sum(result.outputs[0].prompt_tokens for result in results)
        return {
            "object": "list",
            "model": model,
            "data": items(),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class RunKind(RequestKind):
    name = "task"
    request_type = RunRequest
    usage = "it runs a task of transformers' pipelines, so use `omni run` or `Omni.run`"
    routes = (RunRoute(),)

    def arrays(self, output: Output) -> dict[str, np.ndarray]:
        """The output's values under each key, such as all its scores. A text stands as its checksum."""
        columns: dict[str, list[np.ndarray]] = {}
        for name, value in _leaves(output.data["output"], "output"):
            values = zlib.crc32(value.encode()) if isinstance(value, str) else value
            columns.setdefault(name, []).append(np.ravel(values))
        return {name: np.concatenate(parts) for name, parts in columns.items()}

    def tolerance(self, name: str, array: np.ndarray) -> float:
        """A box's corners and a map of depths are rounded to whole numbers."""
        return 1 if name in ("xmin", "ymin", "xmax", "ymax", "depth") else super().tolerance(name, array)


def _leaves(value: object, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, key)
    elif isinstance(value, list | tuple) and not all(isinstance(item, float) for item in value):
        for item in value:
            yield from _leaves(item, name)
    elif value is not None:
        yield name, value
