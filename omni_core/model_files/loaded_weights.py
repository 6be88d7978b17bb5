"""Finds the files that a loaded model's weights came from, for whatever vouches for those weights."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from omni_core.model_files.hub import fetch_model_files, list_model_files
from omni_core.settings import Settings

WeightFiles = dict[str, list[Path]]  # by component

# The file that holds a folder's weights or lists their shards. diffusers and transformers take the first that exists.
_ENTRY_FILES = (
    "diffusion_pytorch_model.safetensors.index{variant}.json",
    "diffusion_pytorch_model.safetensors{variant}.index.json",
    "diffusion_pytorch_model{variant}.safetensors",
    "model{variant}.safetensors",
    "model.safetensors.index{variant}.json",
    "diffusion_pytorch_model.bin.index{variant}.json",
    "diffusion_pytorch_model{variant}.bin",
    "pytorch_model{variant}.bin",
    "pytorch_model.bin.index{variant}.json",
)
_ANY_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npy", ".npz")
_TRAINING_STATE = re.compile("scheduler|optimizer|checkpoint")  # diffusers takes no such file for an adapter


def loaded_weight_files(model: str, settings: Settings, configs: Mapping[str, object]) -> WeightFiles:
    """The weight files of each component of a loaded model, and of each adapter. It is empty if there are none.

    `settings` are the engine's, which name the variant. `configs` has the `config` of each top-level module, or None.
    """
    options = settings.affecting_numbers()
    found: WeightFiles = {}
    if Path(model).is_file():
        found = {"model": [Path(model)]}
        if options.get("base_pipeline"):
            base = _Repository(str(options["base_pipeline"]), settings.variant)
            # Both libraries note the folder that they load a module from.
            folders = {name: Path(getattr(config, "_name_or_path", "")).name for name, config in configs.items()}
            found |= base.pipeline_files([name for name, folder in folders.items() if folder == name])
    elif Path(model).is_dir() or settings.revision:  # a plugin's model may be only a name
        found = _Repository(model, settings.variant).model_files(configs)

    adapters: Any = options.get("lora_modules") or {}
    for name, source in adapters.items():
        found[f"adapter {name}"] = [Path(source)] if Path(source).is_file() else _Repository(source).adapter_files()
    return {component: files for component, files in found.items() if files}


class _Repository:
    """A model's folder, or its repository on the hub."""

    def __init__(self, model: str, variant: str | None = None) -> None:
        self._model = model
        self._variant = variant
        self._names = list_model_files(model)

    def model_files(self, configs: Mapping[str, object]) -> WeightFiles:
        if "model_index.json" in self._names:
            found = self.pipeline_files(list(configs))
        else:
            found = dict(self._text_model_files(configs.get("model")))
        if any(found.values()):
            return found
        # A plugin's model has a layout of its own, so each file that could hold weights counts.
        return {name: self._fetch([name]) for name in self._names if name.endswith(_ANY_WEIGHTS)}

    def pipeline_files(self, components: list[str]) -> WeightFiles:
        index = self._read_json("model_index.json")
        found = {}
        for component in components:
            has_folder = any(name.startswith(f"{component}/") for name in self._names)
            found[component] = self._weights_in(component if has_folder else "")  # old pipelines use their top folder
            # Several ControlNets are one component, in the folders NAME, NAME_1, NAME_2 and so on.
            for folder in sorted({name.partition("/")[0] for name in self._names} - index.keys()):
                if re.fullmatch(rf"{re.escape(component)}_\d+", folder):
                    found[folder] = self._weights_in(folder)
        return found

    def adapter_files(self) -> list[Path]:
        """The file that diffusers takes as a LoRA or, where its choice among several is arbitrary, all of those."""
        for suffix in (".safetensors", ".bin"):
            names = [name for name in self._names if name.endswith(suffix) and not _TRAINING_STATE.search(name)]
            if Path(self._model).is_dir():
                names = [name for name in names if "/" not in name]
            if names:
                return self._fetch([name for name in names if name.endswith(f"pytorch_lora_weights{suffix}")] or names)
        return []

    def _text_model_files(self, config: object) -> Iterator[tuple[str, list[Path]]]:
        """sentence-transformers lists a model's parts in modules.json, with the encoder first."""
        first, *others = [part["path"] for part in self._read_json("modules.json")] or [""]
        extras = [_path_in(first, name) for name in getattr(config, "extra_files", ())]
        yield "model", (self._weights_in(first) or self._gguf_file()) + self._fetch(extras)
        if _path_in(first, "adapter_config.json") in self._names:  # transformers adds an adapter that it finds there
            adapters = [_path_in(first, f"adapter_model.{suffix}") for suffix in ("safetensors", "bin")]
            yield "adapter", self._fetch(adapters)[:1]
        for folder in others:
            yield folder, self._weights_in(folder)

    def _weights_in(self, folder: str) -> list[Path]:
        variants = [f".{self._variant}", ""] if self._variant else [""]  # the plain files stand in for a variant
        entries = [name.format(variant=variant) for variant in variants for name in _ENTRY_FILES]
        named_in_config = self._read_json(_path_in(folder, "config.json")).get("transformers_weights")
        for entry in filter(None, [named_in_config, *entries]):
            name = _path_in(folder, entry)
            if name not in self._names:
                continue
            if not name.endswith(".json"):
                return self._fetch([name])
            shards = [_path_in(folder, shard) for shard in sorted(set(self._read_json(name)["weight_map"].values()))]
            top = fetch_model_files(self._model, shards)
            return [top / shard for shard in shards]
        return []

    def _gguf_file(self) -> list[Path]:
        """The variant is a part of the file's name, and usually its end."""
        variant = (self._variant or "").lower()
        names = [name for name in self._names if name.endswith(".gguf") and "mmproj" not in name]
        names = [name for name in names if variant in PurePosixPath(name).name.lower()]
        return self._fetch([name for name in names if name.lower().endswith(f"{variant}.gguf")] or names)

    def _fetch(self, names: list[str]) -> list[Path]:
        """The local paths of those of the files that exist."""
        return [fetch_model_files(self._model, [name]) / name for name in names if name in self._names]

    def _read_json(self, name: str) -> Any:
        paths = self._fetch([name])
        return json.loads(paths[0].read_bytes()) if paths else {}


def _path_in(folder: str, name: str) -> str:
    return PurePosixPath(folder, name).as_posix()
