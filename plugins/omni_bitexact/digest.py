"""The digest of an output, `VERSION:WEIGHTS:VALUES`. It is a stored format, so later releases must reproduce it."""

import hashlib
from typing import NamedTuple

import numpy as np

from omni_core import Output


class Digest(NamedTuple):
    version: str  # the versions differ in how they make `weights`, and v1 leaves out a video's sound
    weights: str
    values: str

    def __str__(self) -> str:
        return ":".join(self)


def digest_difference(stored: Digest, made: Digest) -> str | None:
    """What differs between a file's digest and the one that its request gives here, if anything."""
    if made.version != stored.version:
        return f"the version differs: the file has {stored.version}, and this release gives {made.version}"
    if made.weights != stored.weights:
        return f"the weights differ: the file's have the fingerprint {stored.weights}, and these {made.weights}"
    if made.values != stored.values:
        return (
            f"the bits differ, {made.values} here against {stored.values}, with the same weights and version; "
            "compare the request, the model's configs and the versions of diffusers and transformers"
        )
    return None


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
    if output.audio is not None:
        arrays["audio"] = output.audio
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
