"""The file: safetensors, with the format's number in its header and one tensor that holds compressed JSON."""

import os
import zlib
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from omni_core import SetupError
from omni_parity.capture.trace import Model, Trace, digest_of

FORMAT = 1
_FORMAT_KEY, _INDEX = "omni_parity_format", "index"
_HEADER_BYTES_PER_TENSOR = 128
# A small file must not fill the memory. Its index may expand to the larger of these sizes.
_INDEX_BYTES = 32 * 2**20
_INDEX_BYTES_PER_FILE_BYTE = 20
# An index that large may have an object or list, and a comma, for every so many bytes. Each takes memory once parsed.
_BYTES_PER_CONTAINER = 128
_BYTES_PER_COMMA = 8


class Setup(Model):
    facts: dict[str, Any]  # versions, switches and config values, by dotted name
    weights: dict[str, list[float]]  # a sketch of each


class Recording(Model):
    kind: Literal["image", "video", "chat", "embedding", "script"]
    model: str
    target: str
    dtype: str
    setup: Setup
    cases: list[Trace]


def save(recording: Recording, path: Path, budget: int) -> None:
    index = zlib.compress(recording.model_dump_json().encode())
    for case in recording.cases:
        overhead = (len(index) + 1024) / len(recording.cases) + _HEADER_BYTES_PER_TENSOR * len(case._tensors)
        if not case.make_room(overhead):
            raise SetupError(f"the outputs and the index alone do not fit in {budget} bytes; raise the size budget")
    tensors = {digest: tensor for case in recording.cases for digest, tensor in case._tensors.items()}
    tensors[_INDEX] = torch.frombuffer(bytearray(index), dtype=torch.uint8)
    draft = path.with_name(f".{path.name}.{os.getpid()}")  # a full disk must not cost the last recording
    try:
        save_file(tensors, draft, {_FORMAT_KEY: str(FORMAT)})
        _check_readable(tensors[_INDEX], draft)
        draft.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _check_readable(index: torch.Tensor, path: Path) -> None:
    try:
        _expand_index(index, path)
    except ValueError as error:
        raise SetupError(f"the recording could not be read again, as {error}; raise the size budget") from None


def load(path: Path) -> Recording:
    if not path.is_file():
        raise SetupError(f"cannot read {path}: there is no such file")
    try:
        with safe_open(path, "pt") as file:
            number = (file.metadata() or {}).get(_FORMAT_KEY, "")
            if not number.isdecimal():
                raise SetupError(f"{path} holds tensors, but it is not a parity recording")
            if int(number) > FORMAT:
                raise SetupError(f"{path} has format {number}, and this omni-core reads up to {FORMAT}; upgrade it")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        recording = Recording.model_validate_json(_expand_index(tensors.pop(_INDEX), path))
        if any(digest_of(tensor) != digest for digest, tensor in tensors.items()):
            raise ValueError("a tensor does not match its checksum")
    except (SafetensorError, OSError, KeyError, ValueError, zlib.error) as error:
        cause = "its index is malformed" if isinstance(error, ValidationError) else error
        raise SetupError(f"{path} is truncated, damaged or not a parity recording: {cause}") from None
    for case in recording.cases:
        case._tensors = tensors
    return recording


def _expand_index(compressed: torch.Tensor, path: Path) -> bytes:
    limit = max(_INDEX_BYTES, _INDEX_BYTES_PER_FILE_BYTE * path.stat().st_size)
    inflater = zlib.decompressobj()
    index = inflater.decompress(compressed.numpy().tobytes(), limit + 1)
    containers = index.count(b"{") + index.count(b"[")
    size = max(len(index), containers * _BYTES_PER_CONTAINER, index.count(b",") * _BYTES_PER_COMMA)
    if size > limit:
        raise ValueError(f"its index expands past {limit // 2**20} MiB, which is the limit for a file of its size")
    if not inflater.eof:
        raise ValueError("its index is cut short")
    return index
