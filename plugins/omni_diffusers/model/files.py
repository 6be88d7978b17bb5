"""Finds a pipeline's files and the classes of its components. It downloads configs and tokenizers, and no weights."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import diffusers
from diffusers import DiffusionPipeline
from diffusers.pipelines import pipeline_loading_utils
from diffusers.utils.constants import TRANSFORMERS_COMPONENT_AUX_FILES
from torch import nn
from transformers import PreTrainedTokenizerBase

from omni_core import Settings, SetupError
from omni_core.sdk import fetch_model_files, list_model_files, model_file, read_model_json

# The classes that hold several models, and the class of their members. diffusers saves the members in the folders
# NAME, NAME_1, NAME_2 and so on.
MEMBER_CLASSES = {"MultiControlNetModel": "ControlNetModel", "MultiAdapter": "T2IAdapter"}

# What an old pipeline keeps in its top folder, besides weights.
_TOP_FOLDER_CONFIGS = ("config.json", "scheduler_config.json", *TRANSFORMERS_COMPONENT_AUX_FILES)
_WEIGHTS_OF_ANY_FORMAT = re.compile(r".*\.(safetensors|bin|ckpt|pt|pth|gguf|onnx|onnx_data|pb|h5|msgpack|flashpack)")


class IndexEntry(NamedTuple):
    """The class of a component, as `model_index.json` names it."""

    library: str
    class_name: str


@dataclass(frozen=True)
class PipelineFiles:
    """A pipeline in diffusers' layout. Its weights may not have been downloaded yet."""

    model: str  # its folder or its hub name
    folder: Path  # the local folder that has its configs and tokenizers
    pipeline_class: type[DiffusionPipeline]
    entries: dict[str, IndexEntry]
    classes: dict[str, type]  # of the components, by name
    file_names: dict[str, list[str]]  # each component's files, including those that are only on the hub
    absent_components: list[str]  # those that were saved as None, as in Stable Diffusion 3 without T5

    @property
    def module_names(self) -> list[str]:
        """The names of the components that have weights."""
        return [name for name, component_class in self.classes.items() if issubclass(component_class, nn.Module)]

    def folder_of(self, component: str) -> Path:
        """Where a component's files are. Old pipelines keep them in their top folder."""
        if (self.folder / component).is_dir():
            return self.folder / component
        return self.folder


def fetch_configs(model: str, settings: Settings) -> PipelineFiles:
    """Fetch all that a pipeline needs except for its weights. Its own code is refused unless the settings trust it."""
    index = read_model_json(model, "model_index.json")
    if not isinstance(index, dict) or "_class_name" not in index:
        raise SetupError(f"{model} is not a pipeline, as it has no model_index.json with a _class_name")
    entries = {name: IndexEntry(*entry) for name, entry in index.items() if _names_a_class(name, entry)}
    if not settings.trust_remote_code:
        _refuse_own_code(model, index["_class_name"], entries)
    pipeline_class = _fetch_pipeline_class(model, index, settings)
    parameters = inspect.signature(pipeline_class).parameters
    entries = {name: entry for name, entry in entries.items() if name in parameters}  # diffusers ignores the others

    all_names = [name for name in list_model_files(model) if name not in index.get("_ignore_files", ())]
    file_names = {name: _files_of(name, entry, all_names) for name, entry in entries.items()}
    needed = ["model_index.json"]
    for names in file_names.values():
        needed += _config_files(names)
    folder = fetch_model_files(model, needed)

    classes = {name: _class_of(name, entry, folder, settings) for name, entry in entries.items()}
    for name, component_class in classes.items():
        if issubclass(component_class, PreTrainedTokenizerBase):
            _check_tokenizer_files(model, name, component_class, file_names[name])
    absent_components = [name for name, entry in index.items() if entry == [None, None]]
    return PipelineFiles(model, folder, pipeline_class, entries, classes, file_names, absent_components)


def _names_a_class(key: str, entry: object) -> bool:
    return not key.startswith("_") and isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _refuse_own_code(model: str, pipeline_class: object, entries: dict[str, IndexEntry]) -> None:
    own_code = [name for name, entry in entries.items() if not _is_stock_library(entry.library)]
    if not isinstance(pipeline_class, str):  # it is the name of a file and of a class in it
        own_code.append("the pipeline")
    if own_code:
        raise SetupError(f"{model} brings its own code for {own_code[0]}; set trust_remote_code if you trust it")


def _is_stock_library(library: str) -> bool:
    return library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, library)


def _fetch_pipeline_class(model: str, index: dict[str, Any], settings: Settings) -> type[DiffusionPipeline]:
    """The class that diffusers would build. For a model's own code, the index names a file and a class in it."""
    own_file = None
    own_class = None
    if not isinstance(index["_class_name"], str):
        module_name, own_class = index["_class_name"]
        own_file = str(fetch_model_files(model, [f"{module_name}.py"]) / f"{module_name}.py")
    return pipeline_loading_utils._get_pipeline_class(
        DiffusionPipeline,
        index,
        custom_pipeline=own_file,
        class_name=own_class,
        trust_remote_code=settings.trust_remote_code,
    )


def _files_of(component: str, entry: IndexEntry, all_names: list[str]) -> list[str]:
    """The files in a component's folder or, if it has none, those in the top folder."""
    folder = re.escape(component)
    if entry.class_name in MEMBER_CLASSES:
        folder += r"(_\d+)?"
    in_own_folder = [name for name in all_names if re.match(f"{folder}/", name)]
    return in_own_folder or [name for name in all_names if "/" not in name]


def _config_files(names: list[str]) -> list[str]:
    """Those of a component's files that it needs besides its weights."""
    if not any("/" in name for name in names):
        return [name for name in names if name in _TOP_FOLDER_CONFIGS]
    if any(_WEIGHTS_OF_ANY_FORMAT.fullmatch(name) for name in names):
        return [name for name in names if PurePosixPath(name).name == "config.json" or name.endswith(".py")]
    return names


def _class_of(component: str, entry: IndexEntry, folder: Path, settings: Settings) -> type:
    """The class that diffusers would load a component with. It may be the model's own code, if that is trusted."""
    component_class, _ = pipeline_loading_utils.get_class_obj_and_candidates(
        entry.library,
        entry.class_name,
        pipeline_loading_utils.ALL_IMPORTABLE_CLASSES,
        diffusers.pipelines,
        is_pipeline_module=hasattr(diffusers.pipelines, entry.library),
        component_name=component,
        cache_dir=folder,
        trust_remote_code=settings.trust_remote_code,
    )
    return component_class


def _check_tokenizer_files(
    model: str, component: str, tokenizer_class: type[PreTrainedTokenizerBase], names: list[str]
) -> None:
    """Raise if a tokenizer's files are not all there. transformers would go on with defaults, or with no vocabulary."""
    present = {PurePosixPath(name).name for name in names}
    if "tokenizer_config.json" not in present:
        model_file(model, f"{component}/tokenizer_config.json")  # this raises if it may only be missing from the cache
    vocabularies = set(tokenizer_class.vocab_files_names.values())
    if vocabularies and not present & {"tokenizer.json", *vocabularies}:
        raise SetupError(f"the {component} of {model} has no vocabulary; download or copy the model again")
