"""Decides which files each of a pipeline's modules is loaded from, and refuses weights that cannot be used."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from omni_core import Checkpoint, Settings, SetupError
from omni_core.sdk import choose_variant, fetch_model_files, measure_weights, stored_quantization, weight_files
from omni_diffusers.model.files import PipelineFiles, fetch_configs
from omni_diffusers.model.single_file import SingleFile
from omni_diffusers.settings import PipelineSettings

_SHARD = re.compile(r"-\d+-of-\d+")


@dataclass(frozen=True)
class ModuleWeights:
    """The weight files of one module, in diffusers' layout."""

    names: list[str]
    variant: str | None  # None if they are the plain files, which stand in for a variant that the module lacks

    @property
    def is_pickled(self) -> bool:
        return any(name.endswith(".bin") for name in self.names)


@dataclass(frozen=True)
class PipelineCheckpoint:
    """Where a pipeline's weights are. A module that is not in `weights` comes from the `single_file`."""

    files: PipelineFiles
    variant: str | None
    weights: dict[str, ModuleWeights]
    single_file: SingleFile | None
    quantization: dict[str, str]  # the method of each module that is stored quantised

    def measure(self) -> Checkpoint:
        """Describe the weights from their files' headers."""
        if self.quantization:  # the headers count codes, and not parameters
            return Checkpoint(self.variant, "bfloat16")
        names = [name for weights in self.weights.values() for name in weights.names]
        measured = measure_weights(self.files.model, names, self.variant)
        if self.single_file is None:
            return measured
        parts = [self.single_file.measure(), measured]
        largest = max(parts, key=lambda part: part.num_parameters or 0)
        return Checkpoint(self.variant, largest.dtype, sum(part.num_parameters or 0 for part in parts))

    def fetch_weights(self) -> None:
        """Download the chosen weights, and no other variant or format. They land in `files.folder`."""
        for module, weights in self.weights.items():
            if weights.names:  # otherwise the library says which file it has looked for
                indexes = _shard_indexes(weights, self.files.file_names[module])
                fetch_model_files(self.files.model, indexes + weights.names)


def find_checkpoint(model: str, settings: Settings) -> PipelineCheckpoint:
    """Choose the files of a folder, a hub model or a single file. This downloads no weights."""
    single_file = None
    if Path(model).is_file():
        single_file = SingleFile(Path(model), settings)
        files = single_file.files
    elif settings.section(PipelineSettings).base_pipeline:
        raise SetupError(f"base_pipeline is for a checkpoint in one file, and {model} is not one; leave it unset")
    else:
        files = fetch_configs(model, settings)

    modules = [name for name in files.module_names if single_file is None or name not in single_file.module_names]
    names = [name for module in modules for name in files.file_names[module]]
    variant = choose_variant(files.model if modules else model, names, settings.variant)
    weights = {module: _choose_weights(files.file_names[module], variant) for module in modules}
    methods = {module: _stored_quantization(files, module) for module in modules}
    if single_file:
        methods |= dict.fromkeys(single_file.module_names, single_file.quantization)
    for module in modules:
        if weights[module].is_pickled and not settings.allow_pickle:
            raise _pickle_error(files, module, weights[module])
    quantization = {module: method for module, method in methods.items() if method}
    return PipelineCheckpoint(files, variant, weights, single_file, quantization)


def _choose_weights(names: list[str], variant: str | None) -> ModuleWeights:
    chosen = weight_files(names, variant)
    if chosen == weight_files(names, None):
        return ModuleWeights(chosen, None)
    return ModuleWeights(chosen, variant)


def _shard_indexes(weights: ModuleWeights, names: list[str]) -> list[str]:
    """The JSON files that list the shards of these weights. There are none if the weights are not sharded."""
    if not any(_SHARD.search(name) for name in weights.names):
        return []
    file_format = "bin" if weights.is_pickled else "safetensors"
    endings = [f".{file_format}.index.json"]
    if weights.variant:  # the second is what old versions of diffusers wrote
        endings = [f".{file_format}.index.{weights.variant}.json", f".{file_format}.{weights.variant}.index.json"]
    return [name for name in names if name.endswith(tuple(endings))]


def _stored_quantization(files: PipelineFiles, module: str) -> str | None:
    try:
        config = dict(json.loads((files.folder_of(module) / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):  # building the module will give a better message
        return None
    return stored_quantization(f"the {module} of {files.model}", config)


def _pickle_error(files: PipelineFiles, module: str, weights: ModuleWeights) -> SetupError:
    message = (
        f"the {module} of {files.model} is in {weights.names[0]}, a pickle, which can run code; "
        "set allow_pickle if you trust it"
    )
    others = [name for name in files.file_names[module] if name.endswith(".safetensors")]
    if others:
        return SetupError(f"{message}, or set variant to that of {others[0]}")
    return SetupError(f"{message}, or use a copy of the model in safetensors")
