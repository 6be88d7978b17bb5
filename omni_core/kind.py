"""A kind of request tells the server, parity and conformance what they need to know about a request type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic

import numpy as np
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypeVar

from omni_core.request import Request
from omni_core.result import Output, Result


class RouteOptions(BaseModel):
    """The fields of an HTTP body that belong to the route and not to the request, such as the format of the reply."""

    model_config = ConfigDict(frozen=True, extra="forbid")


OptionsT = TypeVar("OptionsT", bound=RouteOptions, default=Any)


class Route(ABC, Generic[OptionsT]):
    """An HTTP route that takes a JSON body by POST. It is plain data, from which the server makes the endpoint.

    The body holds `model`, the fields of `options_type`, and the fields of the kind's request type. The server supplies
    the key check, the size limits, the queue limit, cancellation, errors and metrics. The class's docstring describes
    the route on the OpenAPI page.
    """

    path: str  # such as "/v1/embeddings"
    options_type: type[RouteOptions] = RouteOptions
    inputs_field: str | None = None  # a field of the body that may hold a list, which makes one request for each item
    input_name: str | None = None  # the request's name for each of those inputs, if it is not `inputs_field`
    takes_several = True  # if not, `inputs_field` must hold one input
    takes_forms = False  # whether the body may also be a form, whose uploads arrive as bytes

    def request_fields(self, fields: dict[str, object], options: OptionsT) -> dict[str, object]:
        """The fields of one request, given those that the body has for it."""
        return fields

    @abstractmethod
    def reply(self, model: str, results: list[Result], options: OptionsT) -> Mapping[str, object] | str:
        """The JSON object or the plain text to send back, given a successful result for each input.

        A value may be an iterator. It is sent as a list, a piece at a time, so a large reply is never whole in memory.
        """


class RequestKind:
    """A type of request, with its HTTP routes and the way to compare its outputs. `omni_kinds` supplies these."""

    name: str  # stored in parity recordings
    request_type: type[Request]
    usage: str | None = None  # how to use such a model, for the error that a request of another kind gets
    routes: Sequence[Route] = ()

    def arrays(self, output: Output) -> dict[str, np.ndarray]:
        """The values of an output that two devices should agree on, by name. Parity and conformance compare these.

        By default they are the pixels (as frames, height, width and any channels), the token ids, the embedding, and
        each value of `Output.data` that is a number or an array of numbers.
        """
        arrays = {}
        if output.image is not None:
            arrays["pixels"] = np.asarray(output.image)[np.newaxis]
        elif output.frames:
            arrays["pixels"] = np.stack([np.asarray(frame) for frame in output.frames])
        if output.token_ids:
            arrays["token_ids"] = np.asarray(output.token_ids)
        if output.embedding is not None:
            arrays["embedding"] = np.asarray(output.embedding)
        for name, value in output.data.items():
            array = _as_numbers(value)
            if array is not None:
                arrays[name] = array
        return arrays

    def tolerance(self, name: str, array: np.ndarray) -> float:
        """How far a value of one of the `arrays` may be from the CPU's, in float32, for conformance to pass."""
        if name == "pixels" and np.issubdtype(array.dtype, np.integer):
            return 1
        if np.issubdtype(array.dtype, np.inexact):
            return 1e-4
        return 0


def _as_numbers(value: object) -> np.ndarray | None:
    """The value as an array, or None if it is not a number or a rectangular array of numbers."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if np.issubdtype(array.dtype, np.number) or array.dtype == np.bool_:
        return array
    return None
