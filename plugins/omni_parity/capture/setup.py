"""What a side is made of, and how two sides differ in it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from omni_core import SetupError, model_file
from omni_core.sdk import UncachedFileError
from omni_parity.capture.recording import Setup
from omni_parity.capture.sketch import sketch, sketch_distance
from omni_parity.ops.op_call import plain_torch

_LIBRARIES = ("omni-core", "torch", "diffusers", "transformers", "tokenizers", "peft", "numpy", "pillow")
_FILES = ("model_index.json", "scheduler/scheduler_config.json", "1_Pooling/config.json", "sentence_bert_config.json")
_NOT_ABOUT_THE_MODEL = re.compile(r"_(?!class_name).*|transformers_version|(torch_)?dtype|use_cache")
# A difference in one of these can explain a difference in the values. The others, such as the device, are the question.
_MATERIAL = re.compile(r"(config|weight|input)\..*|setting\.(allow_tf32|vae_use_tiling)")


def describe_setup(modules: Mapping[str, Any], configs: Mapping[str, Any], facts: Mapping[str, Any]) -> Setup:
    setup = Setup(facts={**dict(_versions()), "threads": torch.get_num_threads(), **facts}, weights={})
    own = {name: module.config for name, module in modules.items() if hasattr(module, "config")}
    for name, config in {**own, **configs}.items():
        setup.facts.update(_flatten(f"config.{name}", config.to_dict() if hasattr(config, "to_dict") else config))
    with plain_torch():
        for root, module in modules.items():
            for name, weight in (*module.named_parameters(), *module.named_buffers()):
                if weight.is_floating_point() and not weight.is_meta:
                    setup.weights[f"{root}.{name}"] = sketch([weight.detach()]).tolist()
    return setup


def config_files(model: str) -> dict[str, Any]:
    """Those of a model's settings that belong to no module."""
    configs = {}
    for name in _FILES:
        with suppress(UncachedFileError):  # the model has loaded without it
            path = model_file(model, name)
            if path:
                configs[name.removesuffix(".json").split("/")[0]] = json.loads(path.read_bytes())
    return configs


def _versions() -> Iterator[tuple[str, str]]:
    for name in _LIBRARIES:
        try:
            yield f"version.{name}", version(name)
        except PackageNotFoundError:
            continue


def _flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not _NOT_ABOUT_THE_MODEL.fullmatch(str(key)):
                yield from _flatten(f"{prefix}.{key}", item)
    else:
        yield prefix, json.loads(json.dumps(value, default=lambda odd: type(odd).__name__))


def row(name: str, reference: Any, candidate: Any) -> dict[str, Any]:
    return {"name": name, "reference": reference, "candidate": candidate, "material": bool(_MATERIAL.fullmatch(name))}


def compare_setups(reference: Setup, candidate: Setup, epsilon: float, recorded_model: str) -> list[dict[str, Any]]:
    shared = [name for name, ours in reference.weights.items() if candidate.weights.get(name, [0])[-1] == ours[-1]]
    gaps = {name: float(sketch_distance(reference.weights[name], candidate.weights[name])) for name in shared}
    changed = {name: gap for name, gap in gaps.items() if gap > max(4 * epsilon, 1e-5)}
    total = max(len(reference.weights), len(candidate.weights))
    if len(shared) < 0.9 * total or sum(gap > 0.5 for gap in changed.values()) > total / 4:
        raise SetupError(
            f"the recording is for another model, {recorded_model}: "
            f"only {len(shared) - len(changed)} of {total} weights are the same in this one"
        )
    rows = [
        row(name, ours, candidate.facts[name])
        for name, ours in reference.facts.items()
        if name in candidate.facts and ours != candidate.facts[name] and ours == ours  # NaN equals nothing
    ]
    for name in sorted(reference.facts.keys() ^ candidate.facts.keys()):  # newer libraries have more keys
        rows.append(row(name, reference.facts.get(name), candidate.facts.get(name)) | {"material": False})
    rows += [row(f"weight.{name}", "as recorded", f"off by {gap:.2g} of its norm") for name, gap in changed.items()]
    for name in sorted((reference.weights.keys() | candidate.weights.keys()) - set(shared)):
        sizes = (int(side.weights[name][-1]) if name in side.weights else None for side in (reference, candidate))
        rows.append(row(f"weight.{name}", *(f"{size} elements" if size else None for size in sizes)))
    return sorted(rows, key=lambda entry: not entry["material"])
