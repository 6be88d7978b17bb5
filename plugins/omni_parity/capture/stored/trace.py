"""A trace is what one run of one request did. The names of its fields are part of the recording format."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, PrivateAttr

from omni_parity.capture.stored.tensor_store import TensorStore
from omni_parity.ops.backend import on_host, plain_torch
from omni_parity.ops.op_call import dtype_name
from omni_parity.ops.sketch import sketch


class Stored(BaseModel):
    """The base of everything in a recording's index."""

    model_config = ConfigDict(ser_json_inf_nan="constants", extra="forbid")


class TensorInfo(Stored):
    """Describes a tensor. Its elements are in the trace's store under `digest`, unless the budget had no room."""

    shape: list[int]
    dtype: str
    digest: str
    sketch: list[float]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class PassKey(NamedTuple):
    """Names the same pass in two runs."""

    module: str
    ordinal: int


class Pass(Stored):
    """One outermost call of a module, such as a forward pass of the denoiser."""

    module: str
    ordinal: int  # how many passes of that module came before
    step: int
    inputs: dict[str, TensorInfo] = {}  # by the argument's position or name
    outputs: list[TensorInfo] = []  # those that are floats
    other_outputs: list[TensorInfo] = []  # integers and bools
    inner: list[str] = []  # the modules that it called, and itself, in the order in which they returned
    sketches: str = ""  # the digest of a table that has the sketch of each of their outputs as a row
    # The same for the arguments of those modules, each named "MODULE:ARGUMENT". Only some passes have them.
    arguments: list[str] = []
    argument_sketches: str = ""

    @property
    def key(self) -> PassKey:
        return PassKey(self.module, self.ordinal)


class PassSketches(NamedTuple):
    """The sketches of one pass, each keyed by `number_calls`."""

    outputs: dict[tuple[str, int], np.ndarray]
    arguments: dict[tuple[str, int], np.ndarray]


class Draw(NamedTuple):
    """One draw of random numbers."""

    after_step: int
    noise: TensorInfo


class LikelyTokens(NamedTuple):
    """The fields of `likely_tokens.TokenRow`, each with a row for every step of a reply."""

    ids: TensorInfo
    logprobs: TensorInfo
    rest: TensorInfo
    best: TensorInfo


class GivenRequest(Stored):
    """A request as the user gave it, with its seed."""

    text: str | None = None  # a bare text, which the model's preparer turns into fields
    fields: dict[str, Any] = {}


class Trace(Stored):
    """The request, what the runner showed to probes while it ran, and the output."""

    id: str | None = None  # the user's own name for the case
    request: dict[str, Any] = {}
    pictures: dict[str, list[TensorInfo]] = {}  # the request's, by field
    given: GivenRequest | None = None  # for a plugin's kind, this is replayed, and `request` is only shown

    prompt_ids: list[int] = []
    prompt_text: str | None = None  # what those spell, in a chat
    num_beams: int = 0  # of an encoder-decoder; any other model has 0
    cached_tokens: int = 0  # of those, how many were found in the KV cache
    draws: list[Draw] = []
    steps: list[TensorInfo] = []  # the model's output at each, such as predicted noise or logits
    likely: LikelyTokens | None = None
    passes: list[Pass] = []

    output: TensorInfo | None = None  # of a built-in kind: frames of pixels, token ids, or an embedding
    arrays: dict[str, TensorInfo] = {}  # of a plugin's kind, from `RequestKind.arrays`
    other_streams: dict[str, TensorInfo] = {}  # the pixels that other noise streams give, by the stream's name
    other_data: list[str] = []  # the names of the output's other values, which are not compared
    text: str | None = None
    stream: str | None = None  # the noise stream
    warnings: list[str] = []
    untracked_noise: list[str] = []  # where noise came from, other than that stream
    failure: str | None = None  # the error, if the run ended with one

    _store: TensorStore = PrivateAttr(default_factory=TensorStore)

    @property
    def store(self) -> TensorStore:
        return self._store

    @property
    def has_output(self) -> bool:
        """Whether the run made anything that can be compared."""
        return self.output is not None or bool(self.arrays) or self.text is not None

    def with_store(self, store: TensorStore) -> Self:
        """A copy of the trace that has its tensors in this store."""
        trace = self.model_copy()
        trace._store = store
        return trace

    def keep(self, tensor: torch.Tensor, priority: int) -> TensorInfo:
        """Copy a tensor to the store, and describe it."""
        values = on_host(tensor)
        with plain_torch():
            copy = values.detach().clone(memory_format=torch.contiguous_format)
            if copy.is_complex():
                copy = torch.view_as_real(copy)
            return TensorInfo(
                shape=list(copy.shape),
                dtype=dtype_name(copy.dtype),
                digest=self.store.add(copy, priority),
                sketch=sketch([copy], drops_masks=True).tolist(),
            )

    def tensor(self, info: TensorInfo | None) -> torch.Tensor | None:
        """The tensor that `info` describes, or None if it was not kept."""
        if info is None:
            return None
        return self.store.tensors.get(info.digest)

    def array(self, info: TensorInfo | None) -> np.ndarray | None:
        """The same as `tensor`, as a NumPy array. Floats become float64, since NumPy has no bfloat16."""
        tensor = self.tensor(info)
        if tensor is None:
            return None
        # NumPy casts it, since a torch op here would start a second pool of threads, which slows the worker's.
        if tensor.dtype == torch.bfloat16:
            return (tensor.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32).astype(np.float64)
        if tensor.is_floating_point():
            return (tensor if tensor.itemsize > 1 else tensor.float()).numpy().astype(np.float64)
        return tensor.numpy()

    def module_sketches(self, model_pass: Pass) -> PassSketches | None:
        """The sketches of a pass, or None if those of its modules' outputs were not kept."""
        if model_pass.sketches not in self.store.tensors:
            return None
        outputs = self._rows(model_pass.inner, model_pass.sketches)
        return PassSketches(outputs, self._rows(model_pass.arguments, model_pass.argument_sketches))

    def _rows(self, names: list[str], digest: str) -> dict[tuple[str, int], np.ndarray]:
        table = self.store.tensors.get(digest)
        if table is None:
            return {}
        return dict(zip(number_calls(names), table.numpy().astype(np.float64), strict=True))

    def logits(self, index: int) -> np.ndarray | None:
        """The output of a reply's step, if it was made and kept."""
        return self.array(self.steps[index]) if index < len(self.steps) else None

    def token_ids(self) -> list[int]:
        """The reply of a chat run. It is empty if the run failed."""
        tokens = self.array(self.output)
        if tokens is None:
            return []
        return tokens.tolist()


def number_calls(modules: Iterable[str]) -> list[tuple[str, int]]:
    """Pair each module's name with how often it came before, since a pass may call a module several times."""
    counts: Counter[str] = Counter()
    calls = []
    for module in modules:
        calls.append((module, counts[module]))
        counts[module] += 1
    return calls
