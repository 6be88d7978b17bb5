"""The digest of an output, which is `v1:WEIGHTS:VALUES`. It is a stored format, so later releases must reproduce it."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omni_core import Output, RunnerSpec
from omni_core.sdk import fetch_model_files, list_model_files, weight_files

VERSION = "v1"
_HASHING_THREADS = 8


class Digest(NamedTuple):
    version: str  # of the definition
    weights: str
    values: str

    def __str__(self) -> str:
        return ":".join(self)


def values_hash(output: Output) -> str:
    """A hash of each array of an output, with its name and its shape."""
    arrays: dict[str, np.ndarray] = {}
    pictures = [output.image] if output.image else output.frames
    if pictures:
        arrays["pixels"] = np.stack([np.asarray(picture) for picture in pictures])
    if output.token_ids:
        arrays["token_ids"] = np.array(output.token_ids)
    if output.logprobs:
        entries = [each for entry in output.logprobs for each in (entry, *entry.top)]
        arrays["logprobs"] = np.array([entry.logprob for entry in entries])
    if output.embedding is not None:
        arrays["embedding"] = output.embedding
    for name, value in sorted(output.data.items()):
        is_numeric = isinstance(value, int | float | np.ndarray)
        arrays[f"data.{name}"] = np.asarray(value) if is_numeric else np.frombuffer(repr(value).encode(), np.uint8)

    digest = hashlib.sha256()
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            array = (array + 0.0).astype("<f4")  # the sum turns a negative zero into zero
        elif array.dtype != np.uint8:
            array = array.astype("<i8")
        digest.update(f"{name} {' '.join(map(str, array.shape))}\n".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()[:32]


def weights_fingerprint(spec: RunnerSpec) -> str:
    """A hash of the contents of the model's weight files and its adapters, whatever their names and their place."""
    paths = []
    for extra in [Path(spec.model), *spec.family.extra_files(spec.settings)]:
        if extra.is_file():
            paths.append(extra)
        elif extra != Path(spec.model):
            paths += extra.rglob("*.safetensors")
    all_names = list_model_files(spec.model)
    names = weight_files(all_names, spec.settings.variant) or [name for name in all_names if name.endswith(".gguf")]
    if names:
        folder = fetch_model_files(spec.model, names)
        paths += [folder / name for name in names]
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        hashes = sorted(pool.map(_file_hash, paths))
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:16]


def _file_hash(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):  # the hub's cache names it so
        return stored.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
