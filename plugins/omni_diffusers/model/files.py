"""Finds a pipeline's files, and refuses its own code and its pickles unless the settings allow them."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import diffusers
import transformers

from omni_core import Settings, SetupError
from omni_core.sdk import hub_revision, model_file

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


class ComponentClass(NamedTuple):
    """The class of a component, as `model_index.json` names it."""

    library: str
    name: str


@dataclass(frozen=True)
class PipelineFiles:
    """A pipeline's local folder, and what its `model_index.json` lists."""

    folder: Path
    components: dict[str, ComponentClass]
    absent_components: list[str]  # those that were saved as None, as in Stable Diffusion 3 without T5

    def folder_of(self, component: str) -> Path:
        """Where a component's files are. Old pipelines keep them in their top folder."""
        if (self.folder / component).is_dir():
            return self.folder / component
        return self.folder


def fetch_pipeline(model: str, settings: Settings) -> PipelineFiles:
    """Find the files of a folder or of a hub model, downloading them if need be."""
    path = model_file(model, "model_index.json")
    assert path is not None
    try:
        index = json.loads(path.read_text(encoding="utf-8"))
        pipeline_class = index["_class_name"]
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is not a pipeline's index: {error!r}") from None

    components = {}
    for name, entry in index.items():
        if not name.startswith("_") and _names_a_class(entry):
            components[name] = ComponentClass(*entry)
    if not settings.trust_remote_code:
        _refuse_own_code(model, pipeline_class, components)

    folder = Path(model)
    if not folder.is_dir():
        options = safety_options(settings)
        folder = Path(diffusers.DiffusionPipeline.download(model, revision=hub_revision(model), **options))
    if not settings.allow_pickle:
        _refuse_pickles(folder)
    absent_components = [name for name, entry in index.items() if entry == [None, None]]
    return PipelineFiles(folder, components, absent_components)


def find_library(name: str) -> ModuleType | None:
    """The installed module that `model_index.json` means by a library's name, or None for the model's own code."""
    return _LIBRARIES.get(name) or getattr(diffusers.pipelines, name, None)


def use_safetensors(settings: Settings) -> bool | None:
    """The value of the libraries' `use_safetensors` keyword. None lets them fall back on a pickle."""
    if settings.allow_pickle:
        return None
    return True


def safety_options(settings: Settings) -> dict[str, object]:
    """The keywords that tell diffusers whether it may load a pipeline's pickles and run its code."""
    return {"use_safetensors": use_safetensors(settings), "trust_remote_code": settings.trust_remote_code}


def _names_a_class(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _refuse_own_code(model: str, pipeline_class: object, components: dict[str, ComponentClass]) -> None:
    own_code = [name for name, component in components.items() if find_library(component.library) is None]
    if not isinstance(pipeline_class, str):  # it is the name of a file and of a class in it
        own_code.append("the pipeline")
    if own_code:
        raise SetupError(f"{model} brings its own code for {own_code[0]}; set trust_remote_code if you trust it")


def _refuse_pickles(folder: Path) -> None:
    for weights in (*folder.glob("*.bin"), *folder.glob("*/*.bin")):
        is_model = (weights.parent / "config.json").exists()
        if is_model and not any(weights.parent.glob("*.safetensors")):
            raise SetupError(f"{weights} is a pickle, which can run code; set allow_pickle if you trust it")
