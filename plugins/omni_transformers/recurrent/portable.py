"""The two ops of recurrent layers in plain torch, for any device. Under `bit_exact`, this is their definition."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_core import RecurrentKernels, StateSlots

_CHUNK = 64  # tokens that are computed together
# Takes a batch of states, and inputs of shape [batch, tokens, ...]. Returns the outputs and the new states.
_Advance = Callable[..., tuple[Tensor, Tensor]]


class PortableRecurrence(RecurrentKernels):
    """Computes one row. The spans of a single token come first, and share their ops."""

    name = "plain torch"

    def __init__(self, columns: np.ndarray | None, is_bit_exact: bool = False) -> None:
        """`columns` has the row's `StateSlots` on the host. Without them, every span must be a single token."""
        self._columns = columns
        self._is_bit_exact = is_bit_exact

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, slots: StateSlots) -> Tensor:
        return self._run(partial(_convolve, weight.float()), [x.float()], states, slots)

    def recur(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        repeats = value.shape[1] // key.shape[1]
        query, key = (each[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for each in (query, key))
        inputs = [query, key, value, decay] if beta is None else [query, key, value, decay, beta[..., None]]
        # Chunks round otherwise than single tokens do. With a decay for each key, they would take too much memory.
        by_tokens = self._is_bit_exact or decay.shape[-1] > 1
        return self._run(_recur_by_tokens if by_tokens else _recur_by_chunks, inputs, states, slots)

    def _run(self, advance: _Advance, inputs: list[Tensor], states: Tensor, slots: StateSlots) -> Tensor:
        count = len(inputs[0]) if self._columns is None else int(np.cumprod(self._columns[2] == 1).sum())
        outputs = []
        if count:
            before = states.index_select(0, slots.sources[:count])
            output, after = advance(before, *(each[:count, None] for each in inputs))
            states.index_copy_(0, slots.targets[:count], after)
            outputs.append(output[:, 0])
        if self._columns is not None:
            sources, places, _, targets = self._columns
            start = count
            for stop in (np.flatnonzero(targets[count:] != len(states) - 1) + count + 1).tolist():
                slot = int(targets[start - 1] if places[start] else sources[start])
                output, after = advance(states[slot : slot + 1], *(each[None, start:stop] for each in inputs))
                states.index_copy_(0, slots.targets[stop - 1 : stop], after)
                outputs.append(output[0])
                start = stop
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _convolve(weight: Tensor, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    num_tokens = x.shape[1]
    inputs = torch.cat([state, x], dim=1)
    output = inputs[:, :num_tokens] * weight[:, 0]
    for tap in range(1, weight.shape[1]):
        output = output + inputs[:, tap : tap + num_tokens] * weight[:, tap]
    return output, inputs[:, num_tokens:]


def _recur_by_tokens(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    query, key, factors = query[..., None], key[..., None], decay.exp()[..., None]
    outputs = []
    for token in range(value.shape[1]):
        state = state * factors[:, token]
        change = value[:, token]
        if beta is not None:
            change = (change - (state * key[:, token]).sum(-2)) * beta[:, token]
        state = state + key[:, token] * change[..., None, :]
        outputs.append((state * query[:, token]).sum(-2))
    return torch.stack(outputs, dim=1), state


def _recur_by_chunks(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    if inputs[0].shape[1] == 1:
        return _recur_by_tokens(state, *inputs)
    outputs = []
    for chunk in zip(*(each.transpose(1, 2).split(_CHUNK, dim=2) for each in inputs), strict=True):
        output, state = _recur_chunk(state, *chunk)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), state


def _recur_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same recurrence as matrix products. The inputs are [batch, heads, tokens, size]."""
    total = decay.cumsum(2)
    since_start = total.exp()
    since_token = (total - total.mT).tril().exp().tril()  # how much of token j's change is left at token i
    changes = value
    if beta is not None:  # each token's change depends on those before it, which makes a triangular system
        unexplained = beta * (value - since_start * (key @ state))
        overlaps = beta * since_token * (key @ key.mT)
        changes = torch.linalg.solve_triangular(overlaps, unexplained, upper=False, unitriangular=True)
    output = since_start * (query @ state) + (since_token * (query @ key.mT)) @ changes
    return output, since_start[:, :, -1:] * state + (key * since_token[:, :, -1:].mT).mT @ changes
