"""Describes a setup: all that shapes a model's numbers besides the request, such as weights, configs and versions."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from omni_core import TransformInfo
from omni_core.sdk import UncachedFileError, model_file
from omni_parity.capture.sketch import sketch
from omni_parity.capture.trace import Stored
from omni_parity.ops.op_call import plain_torch

_LIBRARIES = ("omni-core", "torch", "diffusers", "transformers", "tokenizers", "peft", "numpy", "pillow")
# These keys of a config say how the model was saved or loaded, not what it computes.
_IGNORED_CONFIG_KEYS = re.compile(r"_(?!class_name).*|transformers_version|(torch_)?dtype|use_cache")


class Setup(Stored):
    """The setup of one loaded model."""

    facts: dict[str, Any]  # JSON values by dotted name, such as "version.torch", "setting.dtype", "config.vae.act_fn"
    weights: dict[str, list[float]]  # a sketch of each float parameter and buffer
    transforms: tuple[TransformInfo, ...] = ()


def describe_setup(
    modules: Mapping[str, torch.nn.Module],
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
    for name, value in settings.items():
        facts[f"setting.{name}"] = value
    facts["device"] = device

    module_configs = {name: module.config for name, module in modules.items() if hasattr(module, "config")}
    for name, config in {**module_configs, **configs}.items():
        if hasattr(config, "to_dict"):
            config = config.to_dict()
        facts.update(_flatten(f"config.{name}", config))
    return Setup(facts=facts, weights=_sketch_weights(modules), transforms=tuple(transforms))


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


def _sketch_weights(modules: Mapping[str, torch.nn.Module]) -> dict[str, list[float]]:
    sketches = {}
    with plain_torch():
        for root, module in modules.items():
            for name, weight in [*module.named_parameters(), *module.named_buffers()]:
                if weight.is_floating_point() and not weight.is_meta:
                    sketches[f"{root}.{name}"] = sketch([weight.detach()]).tolist()
    return sketches
