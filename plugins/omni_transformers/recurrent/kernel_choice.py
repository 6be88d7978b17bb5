"""Chooses how a pass computes its recurrent layers: by the platform's kernels if they pass a trial, or by torch."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from omni_core import RecurrentKernels, RunnerSpec, StateSlots
from omni_core.sdk import Transfers, as_one_op, try_fast_path
from omni_transformers.recurrent.layers import MixTokens
from omni_transformers.recurrent.portable import PortableRecurrence
from omni_transformers.trials import require_agreement

# Spans of 1, 1, 3 and 5 tokens, in a store of 8 slots. Two read the same slot, and the last also saves on its way.
_TRIAL_COLUMNS = np.array(
    [
        [2, 0, 2, 2, 2, 1, 1, 1, 1, 1],
        [0, 0, 0, 1, 2, 0, 1, 2, 3, 4],
        [1, 1, 3, 0, 0, 5, 0, 0, 0, 0],
        [4, 7, 7, 7, 3, 7, 6, 7, 7, 5],
    ]
)
_TRIAL_SLOTS = 8


class RecurrentCall(NamedTuple):
    """One call of a recurrent op in a pass through a model."""

    op: str  # the method of `RecurrentKernels`
    state_shape: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...] | None, ...]  # for a convolution's weight, whole; for the others, of one token


def describe_call(op: str, state_shape: tuple[int, ...], inputs: list[Any]) -> RecurrentCall:
    shapes = [None if each is None else tuple(each.shape[1:]) for each in inputs]
    if op == "convolve":
        shapes[1] = tuple(inputs[1].shape)
    return RecurrentCall(op, state_shape, tuple(shapes))


class Recurrence:
    """The recurrent layers of one model."""

    def __init__(self, calls: Sequence[RecurrentCall], spec: RunnerSpec) -> None:
        self.calls = calls
        self._spec = spec
        self._transfers = Transfers(spec)
        self._kernels = None
        kernels = spec.platform.kernels().recurrent_kernels() if spec.settings.tuned and not spec.is_bit_exact else None
        if kernels and calls and try_fast_path(kernels.name, partial(self._try_kernels, kernels), together=True):
            self._kernels = kernels

    @property
    def has_graphs_for_any_row(self) -> bool:
        """Whether a graph can hold it even if a span has several tokens."""
        return self._kernels is not None

    def for_pass(self, stores: list[Tensor], columns: list[Tensor], host_columns: np.ndarray | None) -> MixTokens:
        """`columns` are those of `StateSlots`. A pass that is not a graph's gives them on the host too."""
        kernels = self._kernels or PortableRecurrence(host_columns, self._spec.is_bit_exact)
        first_tokens = None
        if self._kernels and host_columns is not None:
            first_tokens = self._transfers.upload(np.flatnonzero(host_columns[2]))
        slots = StateSlots(columns[0], columns[1], columns[2], columns[3], first_tokens)
        next_stores = cycle(stores)  # a probe may run the model more than once on the same row

        def mix(op: str, state_shape: tuple[int, ...], inputs: list[Any]) -> Tensor:
            if self._kernels and host_columns is not None and has_torch_function(inputs[:1]):
                return _call_as_one_op(kernels, op, inputs, next(next_stores), host_columns)
            return getattr(kernels, op)(*inputs, next(next_stores), slots)

        return mix

    def _try_kernels(self, kernels: RecurrentKernels) -> None:
        upload = self._transfers.upload
        generator = np.random.default_rng(0)
        num_tokens = _TRIAL_COLUMNS.shape[1]

        def random(shape: tuple[int, ...]) -> Tensor:
            return upload(generator.uniform(-1, 0.2, shape).astype(np.float32) / shape[-1] ** 0.5)

        slots = StateSlots(*(upload(column) for column in _TRIAL_COLUMNS))
        for op, state_shape, shapes in set(self.calls):
            inputs = [None if shape is None else random((num_tokens, *shape)) for shape in shapes]
            if op == "convolve":
                inputs[1] = random(shapes[1] or ())
            before = random((_TRIAL_SLOTS, *state_shape))
            expected_states = before.clone()
            expected = getattr(PortableRecurrence(_TRIAL_COLUMNS), op)(*inputs, expected_states, slots)
            for first_tokens in (None, upload(np.flatnonzero(_TRIAL_COLUMNS[2]))):
                states = before.clone()
                output = getattr(kernels, op)(*inputs, states, slots._replace(first_tokens=first_tokens))
                require_agreement(output, expected, torch.float32, self._spec.settings)
                require_agreement(states[:-1], expected_states[:-1], torch.float32, self._spec.settings)


def _call_as_one_op(
    kernels: RecurrentKernels, op: str, inputs: list[Any], states: Tensor, columns: np.ndarray
) -> Tensor:
    """Show a platform's kernel to a torch mode as one op, with a reference in plain torch for parity to use.

    The op changes nothing: it takes the states that are read, and returns its output and those that are written.
    """
    sources, own_sources = np.unique(columns[0], return_inverse=True)
    is_kept = columns[3] != len(states) - 1
    own_targets = len(sources) + np.where(is_kept, is_kept.cumsum() - 1, is_kept.sum())
    own_columns = np.stack([own_sources, columns[1], columns[2], own_targets])

    def run(chosen: RecurrentKernels, *arguments: Any) -> tuple[Tensor, Tensor]:
        *own_inputs, before = arguments
        store = torch.cat([before, before.new_zeros((is_kept.sum() + 1, *before.shape[1:]))])
        slots = StateSlots(*torch.from_numpy(own_columns).to(before.device))
        return getattr(chosen, op)(*own_inputs, store, slots), store[len(sources) : -1]

    one_op = as_one_op(op, partial(run, kernels), partial(run, PortableRecurrence(own_columns)))
    output, after = one_op(*inputs, states.index_select(0, torch.from_numpy(sources).to(states.device)))
    states.index_copy_(0, torch.from_numpy(columns[3, is_kept]).to(states.device), after)
    return output
