"""`F.linear` for a few rows. Reading the weight is then the whole cost, and these kernels read faster than cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels import OPTIONS

MAX_ROWS = 16  # from 32 on, cuBLAS is as fast
INPUTS_STEP = 64  # the number of inputs must be a multiple of this, as the loops have no masks
_MANY_OUTPUTS = 8192


@triton.jit(do_not_specialize=["num_rows"])
def _few_rows_kernel(
    x_ptr,
    weight_ptr,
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
    """One program computes OUTPUTS outputs of every row, on the tensor cores."""
    row = tl.arange(0, ROWS)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    inner = tl.arange(0, TILE)
    # Indexes past the end wrap round, so that the loop needs no mask.
    x_cells = x_ptr + (row % num_rows)[None, :] * INPUTS + inner[:, None]
    weight_cells = weight_ptr + (output % num_outputs).to(tl.int64)[:, None] * INPUTS + inner[None, :]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, INPUTS, TILE):
        total = tl.dot(tl.load(weight_cells + start), tl.load(x_cells + start), total)
    if HAS_BIAS:
        total += tl.load(bias_ptr + output % num_outputs).to(tl.float32)[:, None]
    is_cell = (output < num_outputs)[:, None] & (row < num_rows)[None, :]
    tl.store(output_ptr + row[None, :] * num_outputs + output[:, None], total, mask=is_cell)


@triton.jit
def _one_row_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    output_ptr,
    num_outputs,
    INPUTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes OUTPUTS outputs of the only row, with plain products."""
    output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)) % num_outputs
    inner = tl.arange(0, TILE)
    weight_cells = weight_ptr + output.to(tl.int64)[:, None] * INPUTS + inner[None, :]
    products = tl.zeros([OUTPUTS, TILE], tl.float32)
    for start in range(0, INPUTS, TILE):
        weight = tl.load(weight_cells + start).to(tl.float32)
        products += weight * tl.load(x_ptr + start + inner).to(tl.float32)[None, :]
    total = tl.sum(products, 1)
    if HAS_BIAS:
        total += tl.load(bias_ptr + output).to(tl.float32)
    tl.store(output_ptr + output, total)


def narrow_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` for a contiguous weight, and a matrix of at most `MAX_ROWS` rows, in half precision."""
    num_rows, num_inputs = x.shape
    num_outputs = len(weight)
    output = x.new_empty((num_rows, num_outputs))
    tensors = (x.contiguous(), weight, weight if bias is None else bias, output)
    widest_tile = num_inputs & -num_inputs  # the largest power of two that divides it
    if num_rows == 1:
        tiling = {"OUTPUTS": 2, "TILE": min(widest_tile, 2048), "num_warps": 4}
        grid = (triton.cdiv(num_outputs, tiling["OUTPUTS"]),)
        _one_row_kernel[grid](*tensors, num_outputs, num_inputs, bias is not None, **tiling, **OPTIONS)
        return output

    tiling = {"ROWS": MAX_ROWS, "OUTPUTS": 32, "TILE": min(widest_tile, 512), "num_warps": 4, "num_stages": 3}
    if num_outputs > _MANY_OUTPUTS:
        tiling |= {"OUTPUTS": 64, "TILE": min(widest_tile, 256)}
    grid = (triton.cdiv(num_outputs, tiling["OUTPUTS"]),)
    _few_rows_kernel[grid](*tensors, num_rows, num_outputs, num_inputs, bias is not None, **tiling, **OPTIONS)
    return output
