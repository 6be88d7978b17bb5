"""Finds where `top_k` and `top_p` cut each row of a vocabulary, without sorting it.

This is a radix selection. A float's bits are read as a whole number that keeps their order, and the answer's digits are
found from the highest down. For each digit, one kernel adds up the weights that fall to each of its 16 values, and
another picks one. No sum is atomic, so the result does not vary from run to run or with the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels import OPTIONS

_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)
_SIGN = tl.constexpr(-(2**31))
_BLOCK = 4096
_TILE = 512


@triton.jit(do_not_specialize=["shift"])
def _sum_kernel(
    values_ptr,
    found_ptr,
    missing_ptr,
    sums_ptr,
    shift,
    LENGTH: tl.constexpr,
    BY_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program takes a block of a row. Only values that begin with the digits found so far are added."""
    row = tl.program_id(1).to(tl.int64)
    digits = tl.arange(0, _DIGITS)
    sums = tl.zeros([_DIGITS, TILE], tl.float32)
    if tl.load(missing_ptr + row) < float("inf"):
        found = tl.load(found_ptr + row).to(tl.uint32, bitcast=True)
        for start in range(0, BLOCK, TILE):
            places = tl.program_id(0) * BLOCK + start + tl.arange(0, TILE)
            values = tl.load(values_ptr + row * LENGTH + places, mask=places < LENGTH, other=0.0)
            bits = values.to(tl.int32, bitcast=True)
            keys = (bits ^ (bits >> 31 | _SIGN)).to(tl.uint32, bitcast=True)
            digit = ((keys ^ found) >> shift.to(tl.uint32)).to(tl.int32)  # out of range if it begins otherwise
            weights = (places < LENGTH).to(tl.float32) if BY_COUNT else values
            sums += tl.where(digit[None, :] == digits[:, None], weights[None, :], 0.0)
    tl.store(sums_ptr + (row * tl.num_programs(0) + tl.program_id(0)) * _DIGITS + digits, tl.sum(sums, 1))


@triton.jit(do_not_specialize=["shift"])
def _pick_kernel(sums_ptr, found_ptr, missing_ptr, cutoffs_ptr, shift, BLOCKS: tl.constexpr, PADDED: tl.constexpr):
    """One program picks a row's highest digit at which the missing weight is reached, or else its lowest."""
    row = tl.program_id(0).to(tl.int64)
    digits = tl.arange(0, _DIGITS)
    blocks = tl.arange(0, PADDED)[:, None]
    cells = sums_ptr + (row * BLOCKS + blocks) * _DIGITS + digits[None, :]
    sums = tl.sum(tl.load(cells, mask=blocks < BLOCKS, other=0.0), 0)
    above = tl.sum(tl.where(digits[None, :] > digits[:, None], sums[None, :], 0.0), 1)
    missing = tl.load(missing_ptr + row)
    digit = tl.min(tl.where((sums > 0) & (above < missing), digits, _DIGITS - 1), 0)
    found = tl.load(found_ptr + row) | digit << shift
    tl.debug_barrier()  # every thread has read what is now replaced
    tl.store(found_ptr + row, found)
    tl.store(missing_ptr + row, missing - tl.sum(tl.where(digits == digit, above, 0.0), 0))
    value = (found ^ (~found >> 31 | _SIGN)).to(tl.float32, bitcast=True)
    tl.store(cutoffs_ptr + row, tl.where(missing < float("inf"), value, float("-inf")))


def cutoff(values: Tensor, totals: Tensor, by_count: bool) -> Tensor:
    """Launch the kernels. `Platform.cutoff_kernel` describes the arguments."""
    num_rows, length = values.shape
    values = values.contiguous()
    num_blocks = triton.cdiv(length, _BLOCK)
    sums = values.new_empty((num_rows, num_blocks, _DIGITS.value))
    found = values.new_zeros(num_rows, dtype=torch.int32)
    missing = totals.clone(memory_format=torch.contiguous_format)
    cutoffs = torch.empty_like(missing)
    sizes = (length, by_count, _BLOCK, _TILE)
    padded = triton.next_power_of_2(num_blocks)
    for shift in reversed(range(0, 32, _DIGIT_BITS.value)):
        _sum_kernel[num_blocks, num_rows](values, found, missing, sums, shift, *sizes, num_warps=4, **OPTIONS)
        _pick_kernel[(num_rows,)](sums, found, missing, cutoffs, shift, num_blocks, padded, num_warps=1, **OPTIONS)
    return cutoffs
