"""The kernels that work on each row of a matrix: rounding it for a product, its sum, and a norm's statistics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.exact import steps
from omni_cuda.exact.steps import UNFUSED, bits_of

_VALUES_IN_TILE = 4096


@triton.jit
def _terms(row_ptrs, start, num_terms, BLOCK: tl.constexpr):
    """A tile of the rows, with zeros past their end."""
    index = start + tl.arange(0, BLOCK)[None, :]
    return tl.load(row_ptrs + index, mask=index < num_terms, other=0.0)


@triton.jit(do_not_specialize=["num_rows", "rows_in_group"])
def _round_kernel(
    x_ptr,
    largest_ptr,
    planes_ptr,
    units_ptr,
    num_rows,
    rows_in_group,
    num_terms,
    padded_terms,
    HAS_LARGEST: tl.constexpr,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program rounds ROWS rows. `round_rows` describes the planes."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), num_rows - 1)[:, None]
    row_ptrs = x_ptr + row * num_terms
    if HAS_LARGEST:
        largest = steps.magnitude(tl.load(largest_ptr + row // rows_in_group))
    else:
        sizes = tl.zeros([ROWS, BLOCK], tl.int32)
        for start in range(0, num_terms, BLOCK):
            sizes = tl.maximum(sizes, steps.magnitude(_terms(row_ptrs, start, num_terms, BLOCK)))
        largest = tl.max(sizes, 1)[:, None]
    scale, unit = steps.scale_and_unit(largest, steps.PRODUCT_BITS)
    tl.store(units_ptr + row, unit)

    plane = num_rows.to(tl.int64) * padded_terms
    for start in range(0, padded_terms, BLOCK):
        whole = steps.whole(_terms(row_ptrs, start, num_terms, BLOCK), scale)
        index = start + tl.arange(0, BLOCK)[None, :]
        cells = planes_ptr + row * padded_terms + index
        is_cell = index < padded_terms
        if PLANES == 1:
            tl.store(cells, tl.where(largest < steps.INFINITY_BITS, whole, 0).to(tl.float32), mask=is_cell)
        else:
            high, middle, low = steps.digits(whole)
            tl.store(cells, high, mask=is_cell)
            tl.store(cells + plane, middle, mask=is_cell)
            tl.store(cells + 2 * plane, low, mask=is_cell)
            if PLANES == 6:
                tl.store(cells + 3 * plane, high + middle, mask=is_cell)
                tl.store(cells + 4 * plane, high + low, mask=is_cell)
                tl.store(cells + 5 * plane, middle + low, mask=is_cell)


@triton.jit
def _summands(row_ptrs, start, num_terms, mean, SQUARED: tl.constexpr, BLOCK: tl.constexpr):
    x = _terms(row_ptrs, start, num_terms, BLOCK)
    if SQUARED:
        difference = steps.flush(x) - mean
        x = tl.where(start + tl.arange(0, BLOCK)[None, :] < num_terms, steps.flush(difference * difference), 0.0)
    return x


@triton.jit
def _sum(row_ptrs, num_terms, mean, SQUARED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The defined sum of each row's values or, with SQUARED, of the squares of their distances from `mean`."""
    sizes = tl.zeros([ROWS, BLOCK], tl.int32)
    not_finite = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, num_terms, BLOCK):
        x = _summands(row_ptrs, start, num_terms, mean, SQUARED, BLOCK)
        sizes = tl.maximum(sizes, steps.magnitude(x))
        not_finite += tl.where(steps.magnitude(x) < steps.INFINITY_BITS, 0.0, x)
    scale, unit = steps.scale_and_unit(tl.max(sizes, 1)[:, None], steps.SUM_BITS)
    total = tl.zeros([ROWS, BLOCK], tl.int64)
    for start in range(0, num_terms, BLOCK):
        x = _summands(row_ptrs, start, num_terms, mean, SQUARED, BLOCK)
        total += steps.nearest_whole(x * scale).to(tl.int32).to(tl.int64)
    finite_sum = steps.flush(tl.sum(total, 1)[:, None].to(tl.float32) * unit)
    return tl.where(unit == unit, finite_sum, tl.sum(not_finite, 1)[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def _sum_kernel(x_ptr, sums_ptr, num_rows, num_terms, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), num_rows - 1)[:, None]
    tl.store(sums_ptr + row, _sum(x_ptr + row * num_terms, num_terms, 0.0, False, ROWS, BLOCK))


@triton.jit(do_not_specialize=["num_rows", "count_bits", "epsilon_bits"])
def _statistics_kernel(
    x_ptr,
    means_ptr,
    factors_ptr,
    num_rows,
    num_terms,
    count_bits,
    epsilon_bits,
    IS_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), num_rows - 1)[:, None]
    row_ptrs = x_ptr + row * num_terms
    mean = tl.zeros([ROWS, 1], tl.float32)
    count = mean + steps.as_float(count_bits)
    if IS_CENTERED:
        mean = steps.flush(tl.div_rn(_sum(row_ptrs, num_terms, mean, False, ROWS, BLOCK), count))
    variance = steps.flush(tl.div_rn(_sum(row_ptrs, num_terms, mean, True, ROWS, BLOCK), count))
    deviation = tl.sqrt_rn(steps.flush(variance + steps.flush(steps.as_float(epsilon_bits))))
    tl.store(means_ptr + row, mean)
    tl.store(factors_ptr + row, steps.flush(tl.div_rn(tl.full([ROWS, 1], 1.0, tl.float32), deviation)))


def round_rows(x: Tensor, num_planes: int, padded_terms: int, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Round a matrix for a product. Return planes of shape [rows, padded_terms], and the unit of each row.

    One plane is the whole numbers, in float32. Three are their digits, in int8. Six add the sums of each two digits.
    `largest` divides the rows into groups that share a unit, and has the size of each group's largest value.
    """
    num_rows, num_terms = x.shape
    planes = x.new_empty((num_planes, num_rows, padded_terms), dtype=torch.float32 if num_planes == 1 else torch.int8)
    units = x.new_empty(num_rows, dtype=torch.float32)
    grid, options = _launch(num_rows, padded_terms)
    tensors = (x.contiguous(), units if largest is None else largest, planes, units)
    sizes = (num_rows, 1 if largest is None else num_rows // len(largest), num_terms, padded_terms)
    _round_kernel[grid](*tensors, *sizes, largest is not None, num_planes, **options)
    return planes, units


def sum_rows(x: Tensor) -> Tensor:
    sums = x.new_empty(len(x))
    grid, options = _launch(*x.shape)
    _sum_kernel[grid](x.contiguous(), sums, *x.shape, **options)
    return sums


def row_statistics(x: Tensor, epsilon: float, is_centered: bool) -> tuple[Tensor, Tensor]:
    means, factors = x.new_empty(len(x)), x.new_empty(len(x))
    grid, options = _launch(*x.shape)
    numbers = (bits_of(x.shape[1]), bits_of(epsilon))
    _statistics_kernel[grid](x.contiguous(), means, factors, *x.shape, *numbers, is_centered, **options)
    return means, factors


def _launch(num_rows: int, num_terms: int) -> tuple[tuple[int], dict]:
    """The grid and the options. Short rows share a program."""
    block = min(max(triton.next_power_of_2(num_terms), 32), _VALUES_IN_TILE)
    rows = _VALUES_IN_TILE // block
    return (triton.cdiv(num_rows, rows),), {"ROWS": rows, "BLOCK": block, "num_warps": 8, **UNFUSED}
