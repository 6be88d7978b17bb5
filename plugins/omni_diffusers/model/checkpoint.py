"""Decides which files each of a pipeline's modules is loaded from, and refuses weights that cannot be used."""

from dataclasses import dataclass
from pathlib import Path

from omni_core import Checkpoint, Settings, SetupError
from omni_core.sdk import (
    WeightFiles,
    choose_variant,
    fetch_model_files,
    find_weights,
    measure_weights,
    read_model_json,
    stored_quantization,
)
from omni_diffusers.model.files import PipelineFiles, fetch_configs
from omni_diffusers.model.single_file import SingleFile
from omni_diffusers.settings import PipelineSettings


@dataclass(frozen=True)
class PipelineCheckpoint:
    """Where a pipeline's weights are. A module that is not in `weights` comes from the `single_file`."""

    files: PipelineFiles
    variant: str | None
    weights: dict[str, list[WeightFiles]]  # a module of several ControlNets has an entry for each
    single_file: SingleFile | None
    quantization: dict[str, str]  # the method of each module that is stored quantised

    def measure(self) -> Checkpoint:
        """Describe the weights from their files' headers."""
        if self.quantization:  # the headers count codes, and not parameters
            return Checkpoint(self.variant, "bfloat16")
        measured = measure_weights(self.files.model, self._weight_names(), self.variant)
        if self.single_file is None:
            return measured
        parts = [self.single_file.measure(), measured]
        largest = max(parts, key=lambda part: part.num_parameters or 0)
        return Checkpoint(self.variant, largest.dtype, sum(part.num_parameters or 0 for part in parts))

    def fetch_weights(self) -> None:
        """Download the chosen weights, and no other variant or format. They land in `files.folder`."""
        for name in self._weight_names():
            fetch_model_files(self.files.model, [name])

    def _weight_names(self) -> list[str]:
        return [name for members in self.weights.values() for member in members for name in member.names]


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
    weights = {module: _usable_weights(files, module, variant, settings) for module in modules}
    methods = {module: _stored_quantization(files, module) for module in modules}
    if single_file:
        methods |= dict.fromkeys(single_file.module_names, single_file.quantization)
    quantization = {module: method for module, method in methods.items() if method}
    return PipelineCheckpoint(files, variant, weights, single_file, quantization)


def _usable_weights(files: PipelineFiles, module: str, variant: str | None, settings: Settings) -> list[WeightFiles]:
    """The weights in each of a module's folders. If there are none, its library will say what it has looked for."""
    folders = sorted({name.partition("/")[0] if "/" in name else "" for name in files.file_names[module]})
    members = [find_weights(files.model, folder, variant) for folder in folders]
    for weights in members:
        if weights and weights.is_pickled and not settings.allow_pickle:
            raise _pickle_error(files, module, weights)
    return [weights for weights in members if weights]


def _stored_quantization(files: PipelineFiles, module: str) -> str | None:
    config = read_model_json(str(files.folder_of(module)), "config.json")
    owner = f"the {module} of {files.model}"
    method = stored_quantization(owner, config)
    if method in ("awq", "gptq", "compressed-tensors"):
        raise SetupError(f"{owner} is a quantized checkpoint ({method}), which only a text model may be")
    return method


def _pickle_error(files: PipelineFiles, module: str, weights: WeightFiles) -> SetupError:
    message = (
        f"the {module} of {files.model} is in {weights.names[0]}, a pickle, which can run code; "
        "set allow_pickle if you trust it"
    )
    others = [name for name in files.file_names[module] if name.endswith(".safetensors")]
    if others:
        return SetupError(f"{message}, or set variant to that of {others[0]}")
    return SetupError(f"{message}, or use a copy of the model in safetensors")
