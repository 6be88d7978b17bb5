"""`F.linear` with 8 bits for the inputs too, as `QuantizedWeight.round_inputs` defines them, on the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels.tiles import tile_of_program

_UNFUSED = {"enable_fp_fusion": False}  # a fused product would round some inputs to other codes than plain torch does


@triton.jit
def _round_kernel(
    x_ptr, codes_ptr, steps_ptr, bases_ptr, INPUTS: tl.constexpr, BLOCK: tl.constexpr, IS_FLOAT: tl.constexpr
):
    """One program rounds one row. Each value becomes `code * step + base`."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * INPUTS + index % INPUTS).to(tl.float32)
    poison = tl.sum(x * 0.0, 0)  # NaN if any value is not finite
    if IS_FLOAT:
        step = tl.maximum(tl.max(tl.abs(x), 0), 1e-12) * (1 / 448)
        x *= tl.div_rn(1.0, step)
        # Adding a large value rounds x to float8's steps. The cast would too, but not in Triton's interpreter.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 0.015625) * 1572864.0
        codes = x + rounder - rounder
    else:
        lowest = tl.min(x, 0)
        step = tl.div_rn(tl.maximum(tl.max(x, 0) - lowest, 1e-30), 255.0)
        codes = ((x - lowest) * tl.div_rn(1.0, step) + 12582912.0).to(tl.int32, bitcast=True) - (0x4B400000 + 128)
        tl.store(bases_ptr + row, lowest + 128 * step)
    tl.store(steps_ptr + row, step + poison)
    tl.store(codes_ptr + row * INPUTS + index, codes, mask=index < INPUTS)


@triton.jit
def _sum_kernel(codes_ptr, sums_ptr, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds up the codes of one output."""
    output = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    codes = tl.load(codes_ptr + output * INPUTS + index, mask=index < INPUTS, other=0)
    tl.store(sums_ptr + output, tl.sum(codes.to(tl.int32), 0))


@triton.jit(do_not_specialize=["num_rows"])
def _product_kernel(
    x_ptr,
    steps_ptr,
    bases_ptr,
    codes_ptr,
    sums_ptr,
    scales_ptr,
    bias_ptr,
    output_ptr,
    num_rows,
    num_outputs,
    INPUTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes a tile of the result in int32, and scales it."""
    row, output = tile_of_program(num_rows, num_outputs, ROWS, OUTPUTS)
    is_cell = (row < num_rows)[:, None] & (output < num_outputs)[None, :]
    row, output = row % num_rows, output % num_outputs  # so that the loop needs no mask
    x_cells = x_ptr + row.to(tl.int64)[:, None] * INPUTS + tl.arange(0, TILE)[None, :]
    code_cells = codes_ptr + output.to(tl.int64)[None, :] * INPUTS + tl.arange(0, TILE)[:, None]
    total = tl.zeros([ROWS, OUTPUTS], tl.int32)
    for start in range(0, INPUTS, TILE):
        total = tl.dot(tl.load(x_cells + start), tl.load(code_cells + start), total, out_dtype=tl.int32)
    y = total.to(tl.float32) * tl.load(steps_ptr + row)[:, None]
    y += tl.load(sums_ptr + output).to(tl.float32)[None, :] * tl.load(bases_ptr + row)[:, None]
    y *= (tl.load(scales_ptr + output) << 16).to(tl.float32, bitcast=True)[None, :]
    if HAS_BIAS:
        y += tl.load(bias_ptr + output).to(tl.float32)[None, :]
    tl.store(output_ptr + row.to(tl.int64)[:, None] * num_outputs + output[None, :], y, mask=is_cell)


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix's codes in int8 or in float8, and each row's step and base. float8 needs no base, and gets none."""
    num_rows, num_inputs = x.shape
    codes = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    steps, bases = (x.new_empty((num_rows, 1), dtype=torch.float32) for _ in range(2))
    form = (num_inputs, triton.next_power_of_2(num_inputs), dtype.is_floating_point)
    _round_kernel[(num_rows,)](x.contiguous(), codes, steps, bases, *form, num_warps=_warps(num_inputs), **_UNFUSED)
    return codes, steps, bases


def int8_matmul(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` for a matrix, and for a contiguous weight that has one scale for each output."""
    num_rows, num_inputs = x.shape
    num_outputs = len(codes)
    sums = codes.new_empty(num_outputs, dtype=torch.int32)
    block = triton.next_power_of_2(num_inputs)
    _sum_kernel[(num_outputs,)](codes, sums, num_inputs, block, num_warps=_warps(num_inputs), **_UNFUSED)

    tiling = {"ROWS": 128, "OUTPUTS": 128, "num_warps": 8, "num_stages": 4}
    if num_rows <= 64:
        tiling = {"ROWS": 16, "OUTPUTS": 64, "num_warps": 4, "num_stages": 4}
    output = x.new_empty((num_rows, num_outputs))
    grid = (triton.cdiv(num_rows, tiling["ROWS"]) * triton.cdiv(num_outputs, tiling["OUTPUTS"]),)
    _product_kernel[grid](
        *round_rows(x, torch.int8),
        *(codes, sums, scales.view(torch.int32), output if bias is None else bias, output),
        *(num_rows, num_outputs, num_inputs, bias is not None),
        TILE=min(num_inputs & -num_inputs, 128),
        **tiling,
        **_UNFUSED,
    )
    return output


def _warps(num_inputs: int) -> int:
    return 4 if num_inputs <= 4096 else 16
