"""The two ops of `RecurrentKernels`. The recurrence goes token by token, with a part of the state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core import RecurrentKernels, StateSlots
from omni_cuda.kernels import OPTIONS

_CHANNELS = 512  # of one token, in a program of the convolution
_COLUMNS = 16  # of one head's state, in a program of the recurrence
_UNALIGNED = ["sources_ptr", "places_ptr", "lengths_ptr", "targets_ptr", "first_tokens_ptr"]


@triton.jit(do_not_specialize=["no_slot"], do_not_specialize_on_alignment=_UNALIGNED)
def _convolve_kernel(
    x_ptr,
    weight_ptr,
    states_ptr,
    output_ptr,
    sources_ptr,
    places_ptr,
    targets_ptr,
    no_slot,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program computes BLOCK channels of one token."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channel < CHANNELS
    place = tl.load(places_ptr + token)
    target = tl.load(targets_ptr + token)
    before_ptr = states_ptr + tl.load(sources_ptr + token) * (WIDTH - 1) * CHANNELS + channel
    after_ptr = states_ptr + target * (WIDTH - 1) * CHANNELS + channel
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(WIDTH):
        in_row = tl.where(place + tap >= WIDTH - 1, CHANNELS, 0)  # the channels to read there, and not in the state
        x_cells = x_ptr + (token + tap - (WIDTH - 1)) * CHANNELS + channel
        value = tl.load(x_cells, mask=channel < in_row, other=0).to(tl.float32)
        value += tl.load(before_ptr + (place + tap) * CHANNELS, mask=channel < CHANNELS - in_row, other=0)
        total += value * tl.load(weight_ptr + channel * WIDTH + tap, mask=is_channel, other=0).to(tl.float32)
        if tap > 0:
            tl.store(after_ptr + (tap - 1) * CHANNELS, value, mask=channel < tl.where(target != no_slot, CHANNELS, 0))
    tl.store(output_ptr + token * CHANNELS + channel, total, mask=is_channel)


@triton.jit(do_not_specialize=["no_slot"], do_not_specialize_on_alignment=_UNALIGNED)
def _recur_kernel(
    query_ptr,
    key_ptr,
    value_ptr,
    decay_ptr,
    beta_ptr,
    states_ptr,
    output_ptr,
    first_tokens_ptr,
    sources_ptr,
    lengths_ptr,
    targets_ptr,
    no_slot,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DECAYS_BY_KEY: tl.constexpr,
    HAS_BETA: tl.constexpr,
    HAS_FIRST_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program takes one span through COLUMNS columns of one head's state."""
    first = tl.load(first_tokens_ptr + tl.program_id(0)) if HAS_FIRST_TOKENS else tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + first)
    if length == 0:
        return
    head = tl.program_id(1)
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < KEY_SIZE, column < VALUE_SIZE
    is_cell = is_row[:, None] & is_column[None, :]
    cells = states_ptr + (head * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    slot_size: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    state = tl.load(cells + tl.load(sources_ptr + first) * slot_size, mask=is_cell, other=0)
    for token in range(first, first + length):
        own = token * HEADS + head
        key_cells = own // (HEADS // KEY_HEADS) * KEY_SIZE + row
        key = tl.load(key_ptr + key_cells, mask=is_row, other=0)[:, None]
        query = tl.load(query_ptr + key_cells, mask=is_row, other=0)[:, None]
        change = tl.load(value_ptr + own * VALUE_SIZE + column, mask=is_column, other=0)
        target = tl.load(targets_ptr + token)
        if DECAYS_BY_KEY:
            state *= tl.exp(tl.load(decay_ptr + own * KEY_SIZE + row, mask=is_row, other=0))[:, None]
        else:
            state *= tl.exp(tl.load(decay_ptr + own))
        if HAS_BETA:
            change = (change - tl.sum(state * key, 0)) * tl.load(beta_ptr + own)
        state += key * change[None, :]
        tl.store(output_ptr + own * VALUE_SIZE + column, tl.sum(state * query, 0), mask=is_column)
        if target != no_slot:
            tl.store(cells + target * slot_size, state, mask=is_cell)


@torch.library.custom_op("omni_cuda::convolve", mutates_args=("states",))
def convolve(states: Tensor, x: Tensor, weight: Tensor, sources: Tensor, places: Tensor, targets: Tensor) -> Tensor:
    """`RecurrentKernels.convolve`."""
    output = x.new_empty(x.shape, dtype=torch.float32)
    tensors = (x.contiguous(), weight.contiguous(), states, output, sources, places, targets)
    grid = (len(x), triton.cdiv(len(weight), _CHANNELS))
    _convolve_kernel[grid](*tensors, len(states) - 1, *weight.shape, _CHANNELS, num_warps=4, **OPTIONS)
    return output


@torch.library.custom_op("omni_cuda::recur", mutates_args=("states",))
def recur(
    states: Tensor, inputs: list[Tensor], beta: Tensor | None, columns: list[Tensor], first_tokens: Tensor | None
) -> Tensor:
    """`RecurrentKernels.recur`. `inputs` are its first four, and `columns` the sources, lengths and targets."""
    query, key, value, decay = (each.contiguous() for each in inputs)
    output = torch.empty_like(value)
    _, heads, key_size, value_size = states.shape
    width = min(_COLUMNS, triton.next_power_of_2(value_size))
    spans = columns[0] if first_tokens is None else first_tokens
    _recur_kernel[(len(spans), heads, triton.cdiv(value_size, width))](
        *(query, key, value, decay, decay if beta is None else beta.contiguous(), states, output, spans, *columns),
        *(len(states) - 1, heads, key.shape[1], key_size, value_size),
        *(decay.shape[2] > 1, beta is not None, first_tokens is not None, triton.next_power_of_2(key_size), width),
        num_warps=1 if key_size <= 128 else 2,
        **OPTIONS,
    )
    return output


class TritonRecurrence(RecurrentKernels):
    name = "recurrent layers in Triton"

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, slots: StateSlots) -> Tensor:
        return convolve(states, x, weight, slots.sources, slots.places, slots.targets)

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
        columns = [slots.sources, slots.lengths, slots.targets]
        return recur(states, [query, key, value, decay], beta, columns, slots.first_tokens)
