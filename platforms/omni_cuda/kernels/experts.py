"""The products of a mixture of experts, in one launch. Each program finds its expert on the device."""

import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels import OPTIONS
from omni_cuda.kernels.narrow_matmul import choose_tiling, describe_codes, load_weights, tile_size


@triton.jit
def _experts_kernel(
    x_ptr,
    weight_ptr,
    scales_ptr,
    ends_ptr,
    output_ptr,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODES: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program computes OUTPUTS outputs of up to ROWS rows, which all belong to one expert."""
    number = tl.arange(0, EXPERTS)
    ends = tl.load(ends_ptr + number, mask=number < NUM_EXPERTS, other=0)
    starts = tl.load(ends_ptr + number - 1, mask=(number > 0) & (number < NUM_EXPERTS), other=0)
    counts = (ends - starts + ROWS - 1) // ROWS  # of each expert's tiles
    place = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    is_own = (place >= 0) & (place < counts)
    end = tl.sum(tl.where(is_own, ends, 0), 0)
    if end > 0:  # the grid has room for the most tiles that the rows could need
        expert = tl.sum(tl.where(is_own, number, 0), 0)
        row = tl.sum(tl.where(is_own, starts + place * ROWS, 0), 0) + tl.arange(0, ROWS)
        output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        # Indexes past the end are moved back, so that the loop needs no mask.
        x_cells = x_ptr + tl.minimum(row, end - 1).to(tl.int64)[None, :] * INPUTS + tl.arange(0, TILE)[:, None]
        weight_row = expert * NUM_OUTPUTS + output % NUM_OUTPUTS
        total = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for start in range(0, INPUTS, TILE):
            x = tl.load(x_cells + start)
            weights = load_weights(weight_ptr, scales_ptr, weight_row, start, INPUTS, TILE, CODES)
            total = tl.dot(weights.to(x.dtype), x, total, input_precision="ieee")
        is_cell = (output < NUM_OUTPUTS)[:, None] & (row < end)[None, :]
        tl.store(output_ptr + row.to(tl.int64)[None, :] * NUM_OUTPUTS + output[:, None], total, mask=is_cell)


def experts_linear(x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_float: bool) -> Tensor:
    """Multiply the rows up to `ends[0]` by a contiguous weight's first matrix, the next by its second, and so on."""
    num_rows, num_inputs = x.shape
    num_experts, num_outputs, _ = weight.shape
    codes = describe_codes(weight, scales, num_inputs, is_float)
    # One tiling for decoding and one for long prompts, since each is compiled apart.
    tiling = choose_tiling(16 if num_rows <= 16 * num_experts else 64, 0, codes[0], x.element_size())
    tiling["TILE"] = tile_size(num_inputs, min(tiling["TILE"], 256))
    output = x.new_empty((num_rows, num_outputs))
    most_tiles = min(num_rows, num_rows // tiling["ROWS"] + num_experts)
    _experts_kernel[(most_tiles, triton.cdiv(num_outputs, tiling["OUTPUTS"]))](
        *(x.contiguous(), weight, weight if scales is None else scales, ends, output),
        *(num_experts, num_outputs, num_inputs, codes, triton.next_power_of_2(num_experts)),
        **tiling,
        **OPTIONS,
    )
    return output
