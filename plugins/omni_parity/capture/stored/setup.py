"""Describes a setup: all that shapes a model's numbers besides the request, such as weights, configs and versions."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from pydantic import Field

from omni_core import Engine, TransformInfo
from omni_core.sdk import QuantizedWeight, UncachedFileError, model_file
from omni_parity.capture.compiled import region_names
from omni_parity.capture.stored.trace import Stored
from omni_parity.capture.stored.weight_hashes import StoredWeights, fingerprint
from omni_parity.capture.stored.weight_sketches import RoundedSketches, Weights
from omni_parity.local_paths import without_folders
from omni_parity.ops.jitter import coarsest_epsilon
from omni_parity.ops.op_call import dtype_name

_LIBRARIES = ("omni-core", "torch", "diffusers", "transformers", "tokenizers", "peft", "numpy", "pillow")
# These keys of a config say how the model was saved or loaded, not what it computes.
_IGNORED_CONFIG_KEYS = re.compile(r"_(?!class_name).*|transformers_version|(torch_)?dtype|use_cache")
_FACTS_SHOWN = ("device", "version.", "setting.")
_VECTOR_EXTENSIONS = re.compile(r"avx|amx|fma|f16c|neon|sve|sme|bf16|fp16|i8mm|dot")


class Setup(Stored):
    """The setup of one loaded model."""

    facts: dict[str, Any]  # JSON values by dotted name, such as "version.torch", "setting.dtype", "config.vae.act_fn"
    weights: dict[str, list[float]]  # a sketch of each float parameter and buffer
    transforms: tuple[TransformInfo, ...] = ()
    # How the weights are stored, for each module in which they are not plain floats.
    weight_forms: dict[str, str] = Field(default_factory=dict)
    # A cast hides small changes of a weight. So a recording has the weights as their files store them or, for a script,
    # which shows no files, as each cast would leave them. Formats 1 and 2 have neither.
    stored_weights: StoredWeights | None = None
    rounded_weights: RoundedSketches | None = None
    # If it has quantised weights: the dtype that stands for how their kernels round their inputs. Since format 5.
    input_precision: str | None = None
    # These say what ran, and are never compared. Formats before 5 have neither.
    commit: str | None = None  # of a model on the hub
    other_settings: dict[str, Any] = Field(default_factory=dict)  # of the core and the platform, if not the defaults

    def identity(self) -> dict[str, object]:
        """What a report says of this side."""
        facts = {name: value for name, value in self.facts.items() if name.startswith(_FACTS_SHOWN)}
        settings = {f"setting.{name}": value for name, value in self.other_settings.items()}
        weights = {"commit": self.commit, "fingerprint": fingerprint(self.stored_weights or {})}
        return {name: value for name, value in (weights | facts | settings).items() if value is not None}


def describe_engine(engine: Engine, modules: Mapping[str, torch.nn.Module], weights: Weights, index: int) -> Setup:
    """The setup of an engine, whose worker has these modules on the device of this index."""
    configs = read_config_files(engine.model, engine.family.config_files)
    device = engine.platform.discover()[index]
    setup = describe_setup(modules, weights, configs, engine.settings.affecting_numbers(), device, engine.transforms)
    if setup.weight_forms:
        precisions = [dtype_name(QuantizedWeight.precision_of(module, torch.float32)) for module in modules.values()]
        setup.input_precision = max(precisions, key=coarsest_epsilon)
    setup.commit = engine.settings.revision
    # Other plugins' sections are left out, as they may hold a key or an address.
    platform_package = type(engine.platform).__module__.partition(".")[0]
    for section in engine.settings.valid_sections():
        if type(section).__module__.partition(".")[0] in ("omni_core", platform_package):
            chosen = section.model_dump(mode="json", exclude_defaults=True, exclude={"revision"})
            setup.other_settings |= without_folders(chosen)
    return setup


def describe_setup(
    modules: Mapping[str, torch.nn.Module],
    weights: Weights,
    configs: Mapping[str, object],
    settings: Mapping[str, object],
    device: str,
    transforms: Iterable[TransformInfo] = (),
) -> Setup:
    """The setup of a model's top-level modules. `configs` are those that the modules do not hold themselves."""
    facts: dict[str, object] = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            facts[f"version.{library}"] = version(library)
    facts["threads"] = torch.get_num_threads()
    facts["instruction sets"] = _instruction_sets()
    regions = region_names(modules)
    if regions:
        facts["compiled"] = regions
    for name, value in settings.items():
        facts[f"setting.{name}"] = without_folders(value)
    facts["device"] = device

    module_configs = {name: module.config for name, module in modules.items() if hasattr(module, "config")}
    for name, config in {**module_configs, **configs}.items():
        if hasattr(config, "to_dict"):
            config = config.to_dict()
        facts.update(_flatten(f"config.{name}", config))
    return Setup(facts=facts, weights=weights.sketches, transforms=tuple(transforms), weight_forms=weights.forms)


def read_config_files(model: str, file_names: Iterable[str]) -> dict[str, object]:
    """The contents of those of the JSON files that the model has, each under the name of its folder or its own stem."""
    configs: dict[str, object] = {}
    for file_name in file_names:
        try:
            path = model_file(model, file_name)
        except UncachedFileError:
            continue  # the model has loaded without it
        if path is None:
            continue
        stem = file_name.removesuffix(".json")
        name = stem.split("/")[0]
        if name in configs:
            name = stem  # a second file of the same folder
        configs[name] = json.loads(path.read_bytes())
    return configs


def as_json(value: object) -> Any:
    """The value as plain JSON data. An object that JSON cannot hold becomes the name of its type."""
    return json.loads(json.dumps(value, default=lambda unknown: type(unknown).__name__))


def _flatten(prefix: str, value: object) -> dict[str, object]:
    """The values of a nested config, by dotted name."""
    if not isinstance(value, Mapping):
        return {prefix: as_json(value)}
    flat = {}
    for key, item in value.items():
        if not _IGNORED_CONFIG_KEYS.fullmatch(str(key)):
            flat.update(_flatten(f"{prefix}.{key}", item))
    return flat


def _instruction_sets() -> str:
    """The processor's vector and matrix extensions. They choose the host's kernels, and so how it rounds."""
    flags = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
    used = sorted(filter(_VECTOR_EXTENSIONS.match, flags))
    return " ".join([f"{torch.backends.cpu.get_cpu_capability()} kernels;", *used])
