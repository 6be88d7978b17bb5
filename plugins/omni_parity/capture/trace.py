"""What one run did: plain data, and the tensors that fit its budget."""

import hashlib
import heapq
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, PrivateAttr

from omni_parity.capture.sketch import UNLIKE, sketch, sketch_distance, without_mask
from omni_parity.compare.metrics import relative_error
from omni_parity.ops.op_call import plain_torch

# What is given up last. Passes rank below these, in an order that thins them out evenly.
ESSENTIAL, NOISE, SKETCHES = 300, 200, 100


class Model(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants", extra="forbid")


class Value(Model):
    """A tensor. Its elements are in the trace's store under `digest`, unless the budget had no room."""

    shape: list[int]
    dtype: str
    digest: str
    sketch: list[float]


class Pass(Model):
    """One outermost call of a watched module."""

    module: str
    ordinal: int  # among that module's passes
    step: int
    inputs: dict[str, Value] = {}
    outputs: list[Value] = []
    inner: list[str] = []  # the modules that it called, and itself, in the order in which they returned
    sketches: str = ""  # the digest of a table with a row for each of those


class Trace(Model):
    request: dict[str, Any] = {}
    pictures: dict[str, list[Value]] = {}  # the request's, by field
    prompt_ids: list[int] = []
    draws: list[tuple[int, Value]] = []  # each with the step that it came after
    steps: list[Value] = []  # a denoiser's output, logits, or a vector
    passes: list[Pass] = []
    output: Value | None = None  # frames of pixels, token ids, or a vector
    text: str | None = None
    stream: str | None = None
    warnings: list[str] = []
    failure: str | None = None

    _tensors: dict[str, torch.Tensor] = PrivateAttr(default_factory=dict)
    _ranks: dict[str, int] = PrivateAttr(default_factory=dict)
    _by_rank: list[tuple[int, int, str]] = PrivateAttr(default_factory=list)
    _room: float = PrivateAttr(default=np.inf)

    def keep(self, tensor: torch.Tensor, rank: int) -> Value:
        with plain_torch():
            host = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            host = torch.view_as_real(host) if host.is_complex() else host
            digest, summary = digest_of(host), sketch([without_mask(host)]).tolist()
        if digest not in self._tensors:
            self._tensors[digest], self._ranks[digest] = host, -1
            self._room -= host.nbytes
        if rank > self._ranks[digest]:
            self._ranks[digest] = rank
            heapq.heappush(self._by_rank, (rank, -host.nbytes, digest))
        self.make_room(0)
        return Value(
            shape=list(host.shape), dtype=str(host.dtype).removeprefix("torch."), digest=digest, sketch=summary
        )

    def make_room(self, taken: float) -> bool:
        """Give up tensors until the rest fits. False if only essential ones are left, and it still does not."""
        self._room -= taken
        while self._room < 0 and self._by_rank and self._by_rank[0][0] < ESSENTIAL:
            rank, _, digest = heapq.heappop(self._by_rank)
            if self._ranks.get(digest) == rank:
                del self._ranks[digest]
                self._room += self._tensors.pop(digest).nbytes
        return self._room >= 0

    def tensor(self, value: Value | str | None) -> torch.Tensor | None:
        return self._tensors.get(value.digest if isinstance(value, Value) else value or "")

    def array(self, value: Value | str | None) -> np.ndarray | None:
        tensor = self.tensor(value)
        return None if tensor is None else (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def new_trace(budget: float) -> Trace:
    trace = Trace()
    trace._room = budget
    return trace


def digest_of(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


def thinning_rank(ordinal: int) -> int:
    """Odd passes go first, then every other one of the rest, and so on. The first goes last."""
    return (ordinal & -ordinal).bit_length() or 64


def distance(first: Trace, ours: Value | None, second: Trace, theirs: Value | None) -> float:
    """Exact where both tensors were kept, and else from their sketches."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return UNLIKE
    if ours.digest == theirs.digest:
        return 0.0
    a, b = first.tensor(ours), second.tensor(theirs)
    if a is None or b is None:
        return float(sketch_distance(ours.sketch, theirs.sketch))
    return relative_error(without_mask(a).double().numpy(), without_mask(b).double().numpy())
