"""The defined matrix product and convolution, on the int8 tensor cores.

A whole number of 20 bits is three digits of 7. With many rows, Karatsuba's identity needs six products of the digits
and of their sums, in place of nine. With few rows, the weight stays in its own dtype, and is cut up in the registers.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.exact import steps
from omni_cuda.exact.rows import round_rows
from omni_cuda.exact.steps import UNFUSED
from omni_cuda.kernels.tiles import tile_of_program

_MAX_NARROW_ROWS = 32
_NARROW_TILE = 128
_MAX_PLANE_BYTES = 2**26  # of a weight's digits at once; it has six planes


@triton.jit
def _karatsuba_factor(plane):
    """What the product of two planes is worth. The sums' planes hold those of the single digits too."""
    of_digit = tl.where(plane == 0, 128**4 - 128**3 - 128**2, 128**2 - 128**3 - 128)
    of_digit = tl.where(plane == 2, 1 - 128**2 - 128, of_digit)
    return tl.where(plane < 3, of_digit, 1 << (7 * (6 - tl.maximum(plane, 3)))).to(tl.int64)


@triton.jit(do_not_specialize=["num_rows", "num_columns", "num_a_rows"])
def _wide_kernel(
    a_ptr,
    a_units_ptr,
    b_ptr,
    b_units_ptr,
    starts_ptr,
    taps_ptr,
    output_ptr,
    num_rows,
    num_columns,
    num_a_rows,
    output_stride,
    width,
    TAPS: tl.constexpr,
    IS_CONVOLUTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes a tile of one matrix of the batch. The rows of the planes are `width` wide.

    In a convolution, a row of `a` is a pixel. The window of output `i` has the pixels `starts[i] + taps`.
    """
    row, column = tile_of_program(num_rows, num_columns, ROWS, COLUMNS)
    is_cell = (row < num_rows)[:, None] & (column < num_columns)[None, :]
    matrix = tl.program_id(1).to(tl.int64)
    row = matrix * num_rows + row % num_rows  # indexes past the end wrap round, so that the loop needs no mask
    column %= num_columns
    a_row = tl.load(starts_ptr + row) if IS_CONVOLUTION else row
    b_row = (matrix * num_columns + column) * TAPS
    a_offsets = a_row[:, None] * width + tl.arange(0, TILE)[None, :]
    b_offsets = b_row[None, :] * width + tl.arange(0, TILE)[:, None]

    total = tl.zeros([ROWS, COLUMNS], tl.int64)
    for plane in range(6):
        part = tl.zeros([ROWS, COLUMNS], tl.int32)
        for start in range(0, TAPS * width, TILE):
            a_start = start
            if IS_CONVOLUTION:
                a_start = tl.multiple_of(tl.load(taps_ptr + start // width) * width + start % width, TILE)
            a, b = tl.load(a_ptr + a_start + a_offsets), tl.load(b_ptr + start + b_offsets)
            part = tl.dot(a, b, part, out_dtype=tl.int32)
        total += part.to(tl.int64) * _karatsuba_factor(plane)
        a_ptr += num_a_rows.to(tl.int64) * width
        b_ptr += tl.num_programs(1).to(tl.int64) * num_columns * TAPS * width
    result = steps.scaled(total, tl.load(a_units_ptr + a_row)[:, None], tl.load(b_units_ptr + b_row)[None, :])
    tl.store(output_ptr + row[:, None] * output_stride + column[None, :], result, mask=is_cell)


@triton.jit
def _scale_and_unit(weight_cells, TERMS: tl.constexpr, TILE: tl.constexpr):
    """Read some rows of a weight for their largest values. The product then finds them in the cache."""
    sizes = tl.zeros(weight_cells.shape, tl.int32)
    for start in range(0, TERMS, TILE):
        sizes = tl.maximum(sizes, steps.magnitude(tl.load(weight_cells + start)))
    return steps.scale_and_unit(tl.max(sizes, 1), steps.PRODUCT_BITS)


@triton.jit(do_not_specialize=["num_rows"])
def _narrow_kernel(
    a_ptr,
    a_units_ptr,
    weight_ptr,
    output_ptr,
    num_rows,
    num_columns,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes COLUMNS columns of every row. A lane is one digit of a row, and each fourth is unused."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)) % num_columns
    lane = tl.arange(0, ROWS * 4)
    a_cells = a_ptr + ((lane % 4 % 3 * num_rows + lane // 4 % num_rows) * TERMS)[None, :] + tl.arange(0, TILE)[:, None]
    weight_cells = weight_ptr + column.to(tl.int64)[:, None] * TERMS + tl.arange(0, TILE)[None, :]
    scale, unit = _scale_and_unit(weight_cells, TERMS, TILE)
    highs = tl.zeros([COLUMNS, ROWS * 4], tl.int32)
    middles = tl.zeros([COLUMNS, ROWS * 4], tl.int32)
    lows = tl.zeros([COLUMNS, ROWS * 4], tl.int32)
    for start in range(0, TERMS, TILE):
        a = tl.load(a_cells + start)
        whole = steps.whole(tl.load(weight_cells + start), scale[:, None])
        # The weight's digits are signed bytes, which cost less to cut.
        lows = tl.dot(whole.to(tl.int8), a, lows, out_dtype=tl.int32)
        middles = tl.dot(((whole + 0x80) >> 8).to(tl.int8), a, middles, out_dtype=tl.int32)
        highs = tl.dot(((whole + 0x8080) >> 16).to(tl.int8), a, highs, out_dtype=tl.int32)
    by_lane = (highs.to(tl.int64) << 16) + (middles.to(tl.int64) << 8) + lows.to(tl.int64)
    factor = tl.where(lane % 4 == 3, 0, 16384 >> (lane % 4 * 7)).to(tl.int64)
    total = tl.sum(tl.reshape(by_lane * factor[None, :], [COLUMNS, ROWS, 4]), 2)
    row = tl.arange(0, ROWS)
    result = steps.scaled(total, tl.load(a_units_ptr + row % num_rows)[None, :], unit[:, None])
    tl.store(output_ptr + row[None, :] * num_columns + column[:, None], result, mask=(row < num_rows)[None, :])


@triton.jit
def _one_row_kernel(
    a_ptr,
    a_unit_ptr,
    weight_ptr,
    output_ptr,
    num_columns,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):
    """For one row, plain multiplications into 64 bits keep up with the memory."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)) % num_columns
    weight_cells = weight_ptr + column.to(tl.int64)[:, None] * TERMS + tl.arange(0, TILE)[None, :]
    scale, unit = _scale_and_unit(weight_cells, TERMS, TILE)
    total = tl.zeros([COLUMNS, TILE], tl.int64)
    for start in range(0, TERMS, TILE):
        a = steps.whole(tl.load(a_ptr + start + tl.arange(0, TILE)), 1.0)
        total += steps.whole(tl.load(weight_cells + start), scale[:, None]).to(tl.int64) * a.to(tl.int64)[None, :]
    tl.store(output_ptr + column, steps.scaled(tl.sum(total, 1), tl.load(a_unit_ptr), unit))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`ExactKernels.matmul`."""
    batch, num_rows, num_terms = a.shape
    output = a.new_empty((batch, num_rows, b.shape[1]))
    if batch == 1 and num_rows <= _MAX_NARROW_ROWS and num_terms % _NARROW_TILE == 0:
        _multiply_few_rows(a[0], b[0].contiguous(), output)
        return output
    width = _padded(num_terms)
    rounded_a = round_rows(a.flatten(0, 1), 6, width)
    step = max(_MAX_PLANE_BYTES // (batch * width) // 128, 1) * 128
    for start in range(0, b.shape[1], step):
        columns = slice(start, start + step)
        _multiply_planes(rounded_a, round_rows(b[:, columns].flatten(0, 1), 6, width), output[:, :, columns])
    return output


def convolution(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """`ExactKernels.convolution`. It is a product whose rows are gathered from the pixels as they are read."""
    width = _padded(x.shape[1])
    pixels, filters = (
        round_rows(each.movedim(1, -1).flatten(0, -2), 6, width, each.abs().flatten(1).amax(1)) for each in (x, weight)
    )
    reaches = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    places = torch.arange(x[:, 0].numel(), device=x.device).view(x[:, 0].shape)
    axes = zip(x.shape[2:], reaches, stride, strict=True)
    starts = places[:, *(slice(0, size - reach, step) for size, reach, step in axes)]
    taps = places[0][tuple(slice(0, reach + 1, step) for reach, step in zip(reaches, dilation, strict=True))]
    output = x.new_empty((1, starts.numel(), len(weight)))
    _multiply_planes(pixels, filters, output, (starts.contiguous(), taps.contiguous()))
    return output.view(*starts.shape, -1).movedim(-1, 1).contiguous()


def _multiply_planes(
    a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], output: Tensor, windows: tuple[Tensor, Tensor] | None = None
) -> None:
    """`a` and `b` are what `round_rows` returns. `windows` has the starts and the taps of a convolution."""
    batch, num_rows, num_columns = output.shape
    _, num_a_rows, width = a[0].shape
    tiling = {"ROWS": 128, "COLUMNS": 128, "TILE": min(width & -width, 128), "num_warps": 8, "num_stages": 4}
    grid = (triton.cdiv(num_rows, tiling["ROWS"]) * triton.cdiv(num_columns, tiling["COLUMNS"]), batch)
    sizes = (num_rows, num_columns, num_a_rows, output.stride(1), width, windows[1].numel() if windows else 1)
    _wide_kernel[grid](*a, *b, *(windows or (output, output)), output, *sizes, bool(windows), **tiling, **UNFUSED)


def _multiply_few_rows(a: Tensor, weight: Tensor, output: Tensor) -> None:
    num_rows, num_terms = a.shape
    num_columns = len(weight)
    if num_rows == 1:
        tiling = {"COLUMNS": 2, "TILE": min(num_terms & -num_terms, 2048), "num_warps": 4}
        tensors = (*round_rows(a, 1, num_terms), weight, output)
        _one_row_kernel[(triton.cdiv(num_columns, 2),)](*tensors, num_columns, num_terms, **tiling, **UNFUSED)
        return
    rows = max(triton.next_power_of_2(num_rows), 4)
    tiling = {"ROWS": rows, "COLUMNS": 32, "TILE": _NARROW_TILE, "num_warps": 4, "num_stages": 4}
    tensors = (*round_rows(a, 3, num_terms), weight, output)
    _narrow_kernel[(triton.cdiv(num_columns, 32),)](*tensors, num_rows, num_columns, num_terms, **tiling, **UNFUSED)


def _padded(num_terms: int) -> int:
    """The width of a plane. The tensor cores take at least 32 terms."""
    return 32 if num_terms <= 32 else triton.cdiv(num_terms, 64) * 64
