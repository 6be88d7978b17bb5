"""A recording holds the reference's setup and traces. This module writes it to a file and reads it back.

The file is safetensors, with the format's number in its header. Each tensor is stored under its digest. One more
tensor, the index, holds everything else as compressed JSON. `tensor_store` says what is dropped to fit a size budget.
"""

import zlib
from collections import deque
from pathlib import Path

import torch
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize

from omni_core import SetupError
from omni_io import written_aside
from omni_parity.capture.stored.setup import Setup
from omni_parity.capture.stored.tensor_store import TensorStore, digest_of
from omni_parity.capture.stored.trace import Stored, Trace
from omni_parity.report.schema import Baseline, Cost

FORMAT = 5  # it goes up with each new key. Formats have only added keys, so the same classes read them all.
SCRIPT_KIND = "script"  # the kind of a recording that `omni_parity.record` made

_FORMAT_KEY = "omni_parity_format"
_INDEX_KEY = "index"
_HEADER_BYTES = 1024
_HEADER_BYTES_PER_TENSOR = 128
# A small file must not fill the memory. Its index may expand to the larger of these sizes.
_INDEX_BYTES = 32 * 2**20
_INDEX_BYTES_PER_FILE_BYTE = 20
# Once parsed, each object or list, and each item after a comma, counts as so many bytes of that size.
_BYTES_PER_CONTAINER = 128
_BYTES_PER_COMMA = 8


class Recording(Stored):
    """What one model did on the reference target."""

    kind: str  # the name of the kind of request, or `SCRIPT_KIND`
    model: str  # a hub name, or a path that may begin with ~
    target: str
    dtype: str
    setup: Setup
    cases: list[Trace]  # one for each request
    cost: Cost | None = None  # of the first case; since format 2
    two_seeds_error: float | None = None  # the relative error between its output and that of another seed
    fast_paths: dict[str, str] | None = None  # the record of the reference's results; since format 4
    token_texts: dict[int, str] = Field(default_factory=dict)  # by the token's id; since format 5
    baseline: Baseline | None = None  # since format 5


def save(recording: Recording, path: Path, budget: int) -> None:
    """Write a file of at most `budget` bytes. To make room for the index, this may drop tensors from the traces."""
    index = zlib.compress(recording.model_dump_json(exclude_defaults=True).encode())
    stores = list(dict.fromkeys(trace.store for trace in recording.cases))
    if not _fit(stores, budget - len(index) - _HEADER_BYTES):
        raise SetupError(f"the outputs and the index alone do not fit in {budget} bytes; raise the size budget")
    tensors = {digest: tensor for store in stores for digest, tensor in store.tensors.items()}
    tensors[_INDEX_KEY] = torch.frombuffer(bytearray(index), dtype=torch.uint8)

    with written_aside(path) as draft:
        # safetensors' own `save_file` would make a file that only its owner can read.
        draft.write_bytes(serialize(tensors, {_FORMAT_KEY: str(FORMAT)}))
        _check_readable(tensors[_INDEX_KEY], draft)


def _fit(stores: list[TensorStore], room: int) -> bool:
    """Drop a tensor of each store in turn until all fit. Return whether they do."""
    excess = sum(store.num_bytes + _HEADER_BYTES_PER_TENSOR * len(store.tensors) for store in stores) - room
    turns = deque(stores)
    while excess > 0 and turns:
        store = turns.popleft()
        size = store.drop_one()
        if size is not None:
            excess -= size + _HEADER_BYTES_PER_TENSOR
            turns.append(store)
    return excess <= 0


def _check_readable(index: torch.Tensor, path: Path) -> None:
    try:
        _expand_index(index, path)
    except ValueError as error:
        raise SetupError(f"the recording could not be read again, as {error}; raise the size budget") from None


def load(path: Path) -> Recording:
    """Read a recording, or raise a `SetupError` that says what is wrong with the file."""
    if not path.is_file():
        raise SetupError(f"cannot read {path}: there is no such file")
    try:
        tensors = _read_tensors(path)
        recording = Recording.model_validate_json(_expand_index(tensors.pop(_INDEX_KEY), path))
        if any(digest_of(tensor) != digest for digest, tensor in tensors.items()):
            raise ValueError("a tensor does not match its checksum")
    except (SafetensorError, OSError, KeyError, ValueError, zlib.error) as error:
        cause = "its index is malformed" if isinstance(error, ValidationError) else error
        raise SetupError(f"{path} is truncated, damaged or not a parity recording: {cause}") from None
    store = TensorStore(tensors=tensors)
    recording.cases = [trace.with_store(store) for trace in recording.cases]
    return recording


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
        number = header.get(_FORMAT_KEY, "")
        if not number.isdecimal():
            raise SetupError(f"{path} holds tensors, but it is not a parity recording")
        if int(number) > FORMAT:
            raise SetupError(f"{path} has format {number}, and this omni-core reads up to {FORMAT}; upgrade it")
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}


def _expand_index(compressed: torch.Tensor, path: Path) -> bytes:
    """Decompress the index. Raise `ValueError` if it is incomplete, or too large for the size of the file."""
    limit = max(_INDEX_BYTES, _INDEX_BYTES_PER_FILE_BYTE * path.stat().st_size)
    inflater = zlib.decompressobj()
    index = inflater.decompress(compressed.numpy().tobytes(), limit + 1)
    num_containers = index.count(b"{") + index.count(b"[")
    size = max(len(index), num_containers * _BYTES_PER_CONTAINER, index.count(b",") * _BYTES_PER_COMMA)
    if size > limit:
        raise ValueError(f"its index expands past {limit // 2**20} MiB, which is the limit for a file of its size")
    if not inflater.eof:
        raise ValueError("its index is cut short")
    return index
