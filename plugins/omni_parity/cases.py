"""A case is one request on which two targets are compared. This module makes cases from a command's flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from omni_core import InvalidRequestError, Request
from omni_core.sdk import installed_kinds
from omni_io import input_file

# The names of the core's kinds of request. Parity knows what their outputs mean, and has measures made for them.
CHAT = "chat"
EMBEDDING = "embedding"
VISUAL_KINDS = ("image", "video")
BUILT_IN_KINDS = (CHAT, EMBEDDING, *VISUAL_KINDS)


class Case(NamedTuple):
    """A request in the form that `Omni.generate` takes."""

    input: str | Mapping[str, object]  # a bare text, or request fields
    fields: dict[str, object]  # further fields

    def text(self) -> str | None:
        """The input, if it is a bare text."""
        if isinstance(self.input, str):
            return self.input
        return None

    def given_fields(self) -> dict[str, object]:
        """All the fields that were given by name."""
        if isinstance(self.input, str):
            return dict(self.fields)
        return {**self.fields, **self.input}


def built_in_request_types() -> list[type[Request]]:
    kinds = installed_kinds()
    return [kinds[name].request_type for name in BUILT_IN_KINDS if name in kinds]


def plugin_request_types() -> list[type[Request]]:
    return [kind.request_type for name, kind in installed_kinds().items() if name not in BUILT_IN_KINDS]


def field_names(request_types: list[type[Request]]) -> set[str]:
    return {name for request_type in request_types for name in request_type.model_fields}


def cases_from_flags(fields: dict[str, object], seeds: str | None, file: Path | None) -> list[Case]:
    """One case for each input and seed. The inputs are the lines of `file`, or else the one that `fields` describe."""
    if seeds and "seed" in fields:
        raise InvalidRequestError("--seeds does not go with --seed; give one of them")
    if file and "prompt" in fields:
        raise InvalidRequestError("--file does not go with --prompt; give one of them")

    # The prompt becomes a bare text, so that the model puts it in whichever field it has for a text.
    shared_fields = dict(fields)
    prompt = shared_fields.pop("prompt", None)
    if file:
        inputs = _read_inputs(file)
    elif prompt:
        inputs = [Case(str(prompt), {})]
    else:
        inputs = [Case({}, {})]

    seed_fields: list[dict[str, object]] = [{}]
    if seeds:
        seed_fields = [{"seed": seed} for seed in seeds.split(",")]
    cases = []
    for item, own_fields in inputs:
        for seed_field in seed_fields:
            cases.append(Case(item, {**shared_fields, **seed_field, **own_fields}))
    return cases


def _read_inputs(file: Path) -> list[Case]:
    known_fields = field_names([kind.request_type for kind in installed_kinds().values()])
    with input_file(file, "messages") as lines:
        return [Case(*line.as_input(known_fields)) for line in lines]
