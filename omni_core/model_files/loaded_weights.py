"""Lists the weight files of a whole loaded model, for the digests and the recordings that stand for its weights."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from omni_core.model_files.hub import fetch_model_files, list_model_files, read_model_json
from omni_core.model_files.weights import WEIGHT_SUFFIXES, WeightFiles, find_weights, gguf_parts
from omni_core.settings import Settings

FilesByComponent = dict[str, list[Path]]

_TRAINING_STATE = re.compile("scheduler|optimizer|checkpoint")  # diffusers takes no such file for an adapter


def loaded_weight_files(model: str, settings: Settings, configs: Mapping[str, object]) -> FilesByComponent:
    """The weight files of each component of a loaded model, and of each adapter. It is empty if there are none.

    `settings` are the engine's, which name the variant. `configs` has the `config` of each top-level module, or None.
    """
    options = settings.affecting_numbers()
    found: FilesByComponent = {}
    if Path(model).is_file():
        found = {"model": [Path(name) for name in gguf_parts(model)]}
        if options.get("base_pipeline"):
            # Both libraries note the folder that they load a module from.
            folders = {name: Path(getattr(config, "_name_or_path", "")).name for name, config in configs.items()}
            from_base = [name for name, folder in folders.items() if folder == name]
            found |= _pipeline_files(str(options["base_pipeline"]), settings.variant, from_base)
    elif Path(model).is_dir() or settings.revision:  # a plugin's model may be only a name
        found = _model_files(model, settings.variant, configs)

    adapters: Any = options.get("lora_modules") or {}
    for name, source in adapters.items():
        found[f"adapter {name}"] = _lora_files(source)
    return {component: files for component, files in found.items() if files}


def _model_files(model: str, variant: str | None, configs: Mapping[str, object]) -> FilesByComponent:
    names = list_model_files(model)
    if "model_index.json" in names:
        found = _pipeline_files(model, variant, configs)
    else:
        found = _text_model_files(model, variant, getattr(configs.get("model"), "extra_files", ()))
    if any(found.values()):
        return found
    # A plugin's model has a layout of its own, so each file that could hold weights counts.
    return {name: _fetch(model, [name]) for name in names if name.endswith((*WEIGHT_SUFFIXES, ".npy", ".npz"))}


def _pipeline_files(model: str, variant: str | None, components: Iterable[str]) -> FilesByComponent:
    folders = {name.partition("/")[0] for name in list_model_files(model) if "/" in name}
    unlisted_folders = sorted(folders - read_model_json(model, "model_index.json").keys())
    found = {}
    for component in components:
        own_folder = component if component in folders else ""  # old pipelines use their top folder
        found[component] = _fetch_weights(model, find_weights(model, own_folder, variant))
        # Several ControlNets are one component, in the folders NAME, NAME_1, NAME_2 and so on.
        for folder in unlisted_folders:
            if re.fullmatch(rf"{re.escape(component)}_\d+", folder):
                found[folder] = _fetch_weights(model, find_weights(model, folder, variant))
    return found


def _text_model_files(model: str, variant: str | None, extra_files: Iterable[str]) -> FilesByComponent:
    """The files of a transformers model, and of the parts after it that sentence-transformers lists in modules.json."""
    names = list_model_files(model)
    parts = read_model_json(model, "modules.json") if "modules.json" in names else []
    first, *others = [part["path"] for part in parts] or [""]
    weights = find_weights(model, first, variant)
    extras = [PurePosixPath(first, name).as_posix() for name in extra_files]
    found = {"model": _fetch_weights(model, weights) + _fetch(model, [name for name in extras if name in names])}
    if weights and weights.adapter:
        found["adapter"] = _fetch(model, [weights.adapter])
    return found | {folder: _fetch_weights(model, find_weights(model, folder, variant)) for folder in others}


def _lora_files(source: str) -> list[Path]:
    """The file that diffusers takes as a LoRA or, where its choice among several is arbitrary, all of those."""
    if Path(source).is_file():
        return [Path(source)]
    for suffix in (".safetensors", ".bin"):
        names = [name for name in list_model_files(source) if name.endswith(suffix)]
        names = [name for name in names if not _TRAINING_STATE.search(name)]
        if Path(source).is_dir():
            names = [name for name in names if "/" not in name]
        if names:
            return _fetch(source, [name for name in names if name.endswith(f"pytorch_lora_weights{suffix}")] or names)
    return []


def _fetch_weights(model: str, weights: WeightFiles | None) -> list[Path]:
    return _fetch(model, weights.names) if weights else []


def _fetch(model: str, names: list[str]) -> list[Path]:
    return [fetch_model_files(model, [name]) / name for name in names]
