"""`F.linear` where reading the weight is most of the cost: for a few rows, and for a quantised weight.

A quantised weight is turned into floats in the registers. Its `scales` are those of `QuantizedWeight`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels import OPTIONS

MAX_ROWS = 16  # for a float weight; from 32 on, cuBLAS is as fast
INPUTS_STEP = 64  # the number of inputs must be a multiple of this, as the loops have no masks
STEP = tl.constexpr(32)  # the inputs of a quantised weight that share a scale come in multiples of this
_MANY_OUTPUTS = 8192
_MAX_FUSED_ROWS = 512  # for more, cuBLAS's faster product pays for writing the floats out
_PANEL_BYTES = 2**25  # of the floats that are written out at once


@triton.jit
def load_weights(weight_ptr, scales_ptr, output, start, INPUTS: tl.constexpr, TILE: tl.constexpr, CODES: tl.constexpr):
    """TILE weights of each of these outputs, from input `start` on. CODES is what `describe_codes` returns."""
    BITS: tl.constexpr = CODES[0]
    GROUP: tl.constexpr = CODES[2]
    output = output.to(tl.int64)[:, None]
    if BITS == 0:
        weights = tl.load(weight_ptr + output * INPUTS + tl.arange(0, TILE)[None, :] + start)
    else:
        if BITS == 8:
            codes = tl.load(weight_ptr + output * INPUTS + tl.arange(0, TILE)[None, :] + start).to(tl.int32)
        else:
            row_ptr = weight_ptr + output * (INPUTS // 2)
            both = tl.load(row_ptr + tl.arange(0, TILE // 2)[None, :] + tl.multiple_of(start // 2, TILE // 2))
            codes = tl.interleave(both.to(tl.int32) << 28 >> 28, both.to(tl.int32) >> 4)
        if CODES[1] and BITS == 8:  # with its sign at the top, a float code is a float32 that is far too small
            values = ((codes << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
        elif CODES[1]:
            values = ((codes << 22) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
        else:  # a cast from an integer is slow, so the code goes into the low bits of 1.5 * 2**23
            values = (codes + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        group = output * (INPUTS // GROUP) + (start + tl.arange(0, TILE // STEP)[None, :] * STEP) // GROUP
        scales, offsets = tl.split(tl.load(scales_ptr + 2 * group[:, :, None] + tl.arange(0, 2)).to(tl.float32))
        steps = tl.reshape(values, [output.shape[0], TILE // STEP, STEP])
        weights = tl.reshape(steps * scales[:, :, None] + offsets[:, :, None], [output.shape[0], TILE])
    return weights


def describe_codes(weight: Tensor, scales: Tensor | None, num_inputs: int, is_float: bool) -> tuple[int, bool, int]:
    """The bits of a code, or 0 for a float weight; whether a code is a float; and how many inputs share a scale."""
    if scales is None:
        return 0, False, 0
    return 8 * weight.shape[-1] // num_inputs, is_float, num_inputs // scales.shape[-2]


@triton.jit(do_not_specialize=["num_rows"])
def _few_rows_kernel(
    x_ptr,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    output_ptr,
    num_rows,
    num_outputs,
    INPUTS: tl.constexpr,
    CODES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes OUTPUTS outputs of ROWS rows, on the tensor cores. Its neighbours read the same weights."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Indexes past the end wrap round, so that the loop needs no mask.
    x_cells = x_ptr + (row % num_rows)[None, :] * INPUTS + tl.arange(0, TILE)[:, None]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, INPUTS, TILE):
        x = tl.load(x_cells + start)
        weights = load_weights(weight_ptr, scales_ptr, output % num_outputs, start, INPUTS, TILE, CODES)
        total = tl.dot(weights.to(x.dtype), x, total, input_precision="ieee")
    if HAS_BIAS:
        total += tl.load(bias_ptr + output % num_outputs).to(tl.float32)[:, None]
    is_cell = (output < num_outputs)[:, None] & (row < num_rows)[None, :]
    tl.store(output_ptr + row[None, :] * num_outputs + output[:, None], total, mask=is_cell)


@triton.jit
def _one_row_kernel(
    x_ptr,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    output_ptr,
    num_outputs,
    INPUTS: tl.constexpr,
    CODES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes OUTPUTS outputs of the only row, with plain products."""
    output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)) % num_outputs
    products = tl.zeros([OUTPUTS, TILE], tl.float32)
    for start in range(0, INPUTS, TILE):
        weights = load_weights(weight_ptr, scales_ptr, output, start, INPUTS, TILE, CODES).to(tl.float32)
        products += weights * tl.load(x_ptr + start + tl.arange(0, TILE)).to(tl.float32)[None, :]
    total = tl.sum(products, 1)
    if HAS_BIAS:
        total += tl.load(bias_ptr + output).to(tl.float32)
    tl.store(output_ptr + output, total)


@triton.jit(do_not_specialize=["num_outputs"])
def _expand_kernel(
    codes_ptr, scales_ptr, floats_ptr, num_outputs, INPUTS: tl.constexpr, CODES: tl.constexpr, TILE: tl.constexpr
):
    """One program writes TILE weights of 8 outputs as floats."""
    output = (tl.program_id(0) * 8 + tl.arange(0, 8)) % num_outputs
    start = tl.program_id(1) * TILE
    weights = load_weights(codes_ptr, scales_ptr, output, start, INPUTS, TILE, CODES)
    tl.store(floats_ptr + output[:, None] * INPUTS + start + tl.arange(0, TILE)[None, :], weights)


def narrow_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None, is_float: bool = False
) -> Tensor:
    """Compute `F.linear` for a matrix and a contiguous weight. With `scales`, the weight is a quantised one's codes."""
    num_rows, num_inputs = x.shape
    num_outputs = len(weight)
    codes = describe_codes(weight, scales, num_inputs, is_float)
    bits = codes[0]
    output = x.new_empty((num_rows, num_outputs))
    scales = weight if scales is None else scales
    if num_rows > _MAX_FUSED_ROWS:
        _multiply_by_panels(x, weight, scales, bias, codes, output)
        return output

    tensors = (x.contiguous(), weight, scales, weight if bias is None else bias, output)
    form = (num_outputs, num_inputs, codes, bias is not None)
    if num_rows == 1:
        tiling = {"OUTPUTS": 4 if bits else 2, "TILE": tile_size(num_inputs, 2048), "num_warps": 4}
        _one_row_kernel[(triton.cdiv(num_outputs, tiling["OUTPUTS"]),)](*tensors, *form, **tiling, **OPTIONS)
        return output
    tiling = choose_tiling(num_rows, num_outputs, bits, x.element_size())
    tiling["TILE"] = tile_size(num_inputs, tiling["TILE"])
    grid = (triton.cdiv(num_rows, tiling["ROWS"]), triton.cdiv(num_outputs, tiling["OUTPUTS"]))
    _few_rows_kernel[grid](*tensors, num_rows, *form, **tiling, **OPTIONS)
    return output


def choose_tiling(num_rows: int, num_outputs: int, bits: int, element_size: int) -> dict[str, int]:
    """Each choice is compiled apart, so there are few."""
    is_large = num_outputs > _MANY_OUTPUTS
    if element_size > 2:  # float32 has no tensor cores, and needs more registers
        return {"ROWS": 16, "OUTPUTS": 32, "TILE": 64, "num_warps": 4, "num_stages": 2}
    if num_rows <= 32:
        sizes = {"OUTPUTS": 64 if is_large and not bits else 32, "TILE": 256 if is_large or bits else 512}
        return {"ROWS": 16 if num_rows <= 16 else 32, **sizes, "num_warps": 4, "num_stages": 3}
    if num_rows <= 128:
        return {"ROWS": 128 if is_large else 64, "OUTPUTS": 64, "TILE": 128, "num_warps": 4, "num_stages": 3}
    return {"ROWS": 128, "OUTPUTS": 128, "TILE": 64, "num_warps": 8, "num_stages": 4}


def _multiply_by_panels(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, form: tuple, out: Tensor
) -> None:
    num_inputs = x.shape[1]
    height = max(_PANEL_BYTES // (num_inputs * x.element_size()) // 256, 1) * 256
    floats = x.new_empty((min(height, len(codes)), num_inputs))
    tile = tile_size(num_inputs, 512)
    for start in range(0, len(codes), height):
        outputs = slice(start, start + height)
        count = len(codes[outputs])
        grid = (triton.cdiv(count, 8), num_inputs // tile)
        _expand_kernel[grid](codes[outputs], scales[outputs], floats, count, num_inputs, form, tile, **OPTIONS)
        torch.mm(x, floats[:count].T, out=out[:, outputs])
    if bias is not None:
        out += bias


def tile_size(num_inputs: int, limit: int) -> int:
    """The largest power of two that divides the inputs, up to a limit."""
    return min(num_inputs & -num_inputs, limit)
