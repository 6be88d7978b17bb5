"""Hashes each weight as its file stores it, before any cast, quantisation or other transform."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open

from omni_parity.capture.stored.trace import Stored
from omni_parity.ops.jitter import HALF_DTYPES
from omni_parity.ops.op_call import dtype_name

_PIECE_ELEMENTS = 2**22  # a larger weight is rounded in pieces, so that its copy takes little memory
_HASHING_THREADS = 8
_FILES_REMEMBERED = 256


class StoredWeight(Stored):
    """One tensor of a weight file."""

    dtype: str
    # Of its values in that dtype and, for floats, rounded to each half precision. So a copy in those can be recognised.
    hashes: dict[str, str]

    @property
    def own_hash(self) -> tuple[str, str | None]:
        return self.dtype, self.hashes.get(self.dtype)

    def is_same(self, other: "StoredWeight") -> bool:
        """Whether the two are equal, or one is exactly what rounding the other gives."""
        return self.own_hash in other.hashes.items() or other.own_hash in self.hashes.items()


StoredWeights = dict[str, dict[str, StoredWeight]]  # by component, and then by the name in the file


def hash_stored_weights(files: Mapping[str, list[Path]]) -> StoredWeights:
    """`files` has the weight files of each component."""
    weights: StoredWeights = {component: {} for component in files}
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:  # its threads are also free of any backend's torch modes
        for component, paths in files.items():
            for tensors in pool.map(lambda path: _hash_file(path.absolute(), _stamp(path)), paths):
                weights[component].update(tensors)
    return weights


def fingerprint(weights: StoredWeights) -> str | None:
    """A short hash of all the weights, which does not depend on their names or on how they are sharded."""
    hashes = sorted(str(weight.own_hash) for component in weights.values() for weight in component.values())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16] if hashes else None


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(_FILES_REMEMBERED)
def _hash_file(path: Path, stamp: tuple[int, ...]) -> dict[str, StoredWeight]:
    """`stamp` changes when the file does."""
    if path.suffix not in (".safetensors", ".gguf", ".bin", ".ckpt"):  # a plugin's own format
        return _hash_as_one(path)
    if path.suffix == ".gguf":
        return dict(_hash_gguf(path))
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: _hash_tensor(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        tensors = contents.get("state_dict", contents)
        return {name: _hash_tensor(value) for name, value in tensors.items() if isinstance(value, torch.Tensor)}
    except Exception:  # it is no pickle of tensors, and torch has many ways to say so
        return _hash_as_one(path)


def _hash_gguf(path: Path) -> Iterator[tuple[str, StoredWeight]]:
    import gguf  # the file could not have been loaded without it

    for tensor in gguf.GGUFReader(path).tensors:
        dtype = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}.get(tensor.tensor_type.name)
        if dtype:
            yield tensor.name, _hash_tensor(torch.tensor(tensor.data).view(getattr(torch, dtype)))
        else:
            yield tensor.name, _of_bytes(tensor.tensor_type.name, hashlib.sha256(tensor.data.data).hexdigest())


def _hash_as_one(path: Path) -> dict[str, StoredWeight]:
    with path.open("rb") as file:
        return {"contents": _of_bytes("bytes", hashlib.file_digest(file, "sha256").hexdigest())}


def _of_bytes(dtype: str, digest: str) -> StoredWeight:
    return StoredWeight(dtype=dtype, hashes={dtype: digest[:16]})


def _hash_tensor(tensor: torch.Tensor) -> StoredWeight:
    dtypes = [tensor.dtype, *HALF_DTYPES] if tensor.is_floating_point() and tensor.itemsize > 1 else [tensor.dtype]
    hashes = {}
    for dtype in dict.fromkeys(dtypes):
        digest = hashlib.sha256()
        for piece in tensor.detach().reshape(-1).split(_PIECE_ELEMENTS):
            digest.update(piece.to(dtype).contiguous().view(torch.uint8).numpy().data)
        hashes[dtype_name(dtype)] = digest.hexdigest()[:16]
    return StoredWeight(dtype=dtype_name(tensor.dtype), hashes=hashes)
