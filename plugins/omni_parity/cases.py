"""A case is one request on which two targets are compared. This module makes cases from a command's flags."""

import base64
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from omni_core import InvalidRequestError, Request
from omni_core.sdk import installed_kinds
from omni_io import input_file, media_suffixes, read_file, read_text_file

# The names of the core's kinds of request. Parity knows what their outputs mean, and has measures made for them.
CHAT = "chat"
EMBEDDING = "embedding"
VISUAL_KINDS = ("image", "video")
BUILT_IN_KINDS = (CHAT, EMBEDDING, *VISUAL_KINDS)

USUAL_NUM_EXAMINED = 2
_PROMPT_SUFFIXES = ("", ".txt", ".text", ".md", ".prompt")
_log = logging.getLogger("omni_core")


class Case(NamedTuple):
    """A request in the form that `Omni.generate` takes."""

    input: str | Mapping[str, object]  # a bare text, or request fields
    fields: dict[str, object]  # further fields
    id: str | None = None  # the user's own name for it
    prompt_set: str = ""  # if it stands for a built-in set of prompts, which depends on the model, that set's name

    def with_fields(self, **fields: object) -> "Case":
        """The case with these fields, whether or not it has others of the same names."""
        if isinstance(self.input, str):
            return self._replace(fields={**self.fields, **fields})
        return self._replace(input={**self.given_fields(), **fields}, fields={})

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


def evenly_spaced(num_cases: int, count: int) -> list[int]:
    """The indices of so many cases, from the first to the last."""
    count = min(count, num_cases)
    return [round(place * (num_cases - 1) / max(count - 1, 1)) for place in range(count)]


def cases_from_flags(
    fields: dict[str, object], seeds: str | None, file: Path | None, prompt_sets: Sequence[str] = ()
) -> list[Case]:
    """One case for each input and seed. With no file and no set of prompts, `fields` describe the only input."""
    if seeds and "seed" in fields:
        raise InvalidRequestError("--seeds does not go with --seed; give one of them")
    if file and "prompt" in fields:
        raise InvalidRequestError("--file does not go with --prompt; give one of them")

    # The prompt becomes a bare text, so that the model puts it in whichever field it has for a text.
    shared_fields = dict(fields)
    prompt = shared_fields.pop("prompt", None)
    inputs = [Case(str(prompt), {})] if prompt else []
    if file:
        inputs = _read_folder(file) if file.is_dir() else _read_inputs(file)
    inputs += [Case({}, {}, prompt_set=name) for name in prompt_sets]

    seed_fields: list[dict[str, object]] = [{}]
    if seeds:
        seed_fields = [{"seed": seed} for seed in seeds.split(",")]
    cases = []
    for case in inputs or [Case({}, {})]:
        for seed_field in seed_fields:
            cases.append(case._replace(fields={**shared_fields, **seed_field, **case.fields}))
    return cases


def prompt_files(folder: Path) -> list[Path]:
    """The text files of a folder and of those inside it, with the numbers in their names in order.

    If it has none, they are its pictures and recordings.
    """
    paths = _visible_files(folder)
    texts = [path for path in paths if path.suffix.lower() in _PROMPT_SUFFIXES]
    return texts or [path for path in paths if path.suffix.lower() in media_suffixes()]


def _visible_files(folder: Path) -> list[Path]:
    paths = [path for path in folder.rglob("*") if path.is_file()]
    visible = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _read_folder(folder: Path) -> list[Case]:
    paths = prompt_files(folder)
    if not paths:
        raise InvalidRequestError(f"{folder} has no text files; each file that ends in .txt or .md is a prompt")
    others = sorted(set(_visible_files(folder)) - set(paths))
    if others:
        _log.warning("%d files of %s are not taken for prompts, such as %s", len(others), folder, others[0].name)
    return [_whole_file(path, path.relative_to(folder).as_posix()) for path in paths]


def _whole_file(path: Path, name: str) -> Case:
    if path.suffix.lower() in media_suffixes():  # by value, so that the recording has it
        return Case(
            f"data:application/octet-stream;base64,{base64.b64encode(read_file('--file', path)).decode()}", {}, name
        )
    text = read_text_file(path).replace("\r\n", "\n")
    if not text:
        raise InvalidRequestError(f"{path} is empty; give it a prompt, or remove it")
    return Case(text, {}, name)


def _read_inputs(file: Path) -> list[Case]:
    if file.suffix.lower() in media_suffixes():
        return [_whole_file(file, file.name)]
    known_fields = field_names([kind.request_type for kind in installed_kinds().values()])
    with input_file(file, "messages") as lines:
        return [Case(*line.as_input(known_fields), "/".join(map(str, line.labels.values())) or None) for line in lines]
