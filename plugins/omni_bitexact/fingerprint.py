"""The fingerprint of a model's weights, which is the middle part of a digest.

Version 2 hashes the files that were loaded, each with the name of its component. Version 1 hashes the files that have
the libraries' usual names, whichever component they belong to. Where those are the loaded files of a model's only
component, version 1 says just as much, so such a model keeps the digests that users have stored.

Version 3 has the fingerprint of version 2. It is for models with recurrent layers, which it computes token by token.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from omni_bitexact.settings import BitExactSettings
from omni_core import ModelSpec, SetupError
from omni_core.sdk import fetch_model_files, list_model_files, loaded_weight_files, weight_files

_HASHING_THREADS = 8
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


def weights_fingerprint(spec: ModelSpec, configs: Mapping[str, object]) -> tuple[str, str]:
    """Return the version and the fingerprint. `configs` are as for `loaded_weight_files`."""
    version = spec.settings.section(BitExactSettings).digest_version
    if version == "v1":
        return "v1", _short_hash(" ".join(_sorted_hashes(_usual_files(spec))))

    loaded = loaded_weight_files(spec.model, spec.settings, configs)
    if not loaded:
        raise SetupError(f"bit_exact cannot be used, as {spec.model} has no weight files for its digests to stand for")
    if version is None and _has_recurrent_layers(configs.get("model")):
        version = "v3"
    if version is None and _is_version_1_enough(spec, loaded):
        return "v1", _short_hash(" ".join(_sorted_hashes(*loaded.values())))
    hashes = {component: _sorted_hashes(files) for component, files in loaded.items()}
    return version or "v2", _short_hash(json.dumps(hashes, sort_keys=True))


def _has_recurrent_layers(config: Any) -> bool:
    layer_types = getattr(config.get_text_config(decoder=True), "layer_types", None) if config else None
    return not _RECURRENT_LAYER_TYPES.isdisjoint(layer_types or ())


def _is_version_1_enough(spec: ModelSpec, loaded: Mapping[str, list[Path]]) -> bool:
    """Whether version 1 would hash just the loaded files. Only names are compared, so that no other is downloaded."""
    if len(loaded) > 1:
        return False
    [files] = loaded.values()
    usual = [*_local_extras(spec), *map(Path, _usual_names(spec))]
    return sorted(path.name for path in usual) == sorted(path.name for path in files)


def _usual_files(spec: ModelSpec) -> list[Path]:
    """The files that version 1 hashes."""
    return _local_extras(spec) + [fetch_model_files(spec.model, [name]) / name for name in _usual_names(spec)]


def _usual_names(spec: ModelSpec) -> list[str]:
    names = list_model_files(spec.model)
    return weight_files(names, spec.settings.variant) or [name for name in names if name.endswith(".gguf")]


def _local_extras(spec: ModelSpec) -> list[Path]:
    paths = [Path(spec.model)] if Path(spec.model).is_file() else []
    for extra in spec.extra_files:
        paths += [extra] if extra.is_file() else extra.rglob("*.safetensors")
    return paths


def _sorted_hashes(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return sorted(pool.map(_file_hash, paths))


def _file_hash(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):  # the hub's cache names it so
        return stored.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
