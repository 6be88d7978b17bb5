"""The defined attention, for whole tensors and for a paged KV cache, with no matrix of scores in memory.

The definition rounds each weight by the largest of its row, so no running softmax gives its bits. The scores are
computed in three passes instead: for the top score, for the weights' sum and their unit, and for the weighted values.
What a pass finds is a maximum or a sum of integers, so the keys may be split among programs in any way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.exact import steps
from omni_cuda.exact.steps import UNFUSED, bits_of

_FEWEST_PROGRAMS = 256  # that fill a large GPU
_MAX_SPLITS = 32
_WEIGHT_SCALE = tl.constexpr(2.0**29)  # a row's largest weight is 1, so this rounds it to the 30 bits of a sum


@triton.jit
def _rounded(x):
    """The digits of each row of a tile, and its unit."""
    scale, unit = steps.scale_and_unit(tl.max(steps.magnitude(x), 1), steps.PRODUCT_BITS)
    high, middle, low = steps.digits(steps.whole(x, scale[:, None]))
    return high, middle, low, unit


@triton.jit
def _dot(a_high, a_middle, a_low, b_high, b_middle, b_low):
    """The exact product in int64, of two tiles of digits that have at most 512 terms."""
    upper = tl.dot(a_high, b_high, out_dtype=tl.int32) * 128
    upper = tl.dot(a_high, b_middle, tl.dot(a_middle, b_high, upper, out_dtype=tl.int32), out_dtype=tl.int32)
    centre = tl.dot(a_middle, b_middle, out_dtype=tl.int32)
    centre = tl.dot(a_high, b_low, tl.dot(a_low, b_high, centre, out_dtype=tl.int32), out_dtype=tl.int32)
    lower = tl.dot(a_middle, b_low, tl.dot(a_low, b_middle, out_dtype=tl.int32), out_dtype=tl.int32) * 128
    lower = tl.dot(a_low, b_low, lower, out_dtype=tl.int32)
    return (upper.to(tl.int64) << 21) + (centre.to(tl.int64) << 14) + lower.to(tl.int64)


@triton.jit
def _exponential(x):
    """`exponential` of omni_bitexact/arithmetic/functions.py, for an argument that is at most 0, or NaN."""
    bounded = tl.where(x > -150.0, x, -150.0)
    count = bounded * 1.4426950408889634 - 8388608.0 + 8388608.0
    rest = bounded - count * 0.693359375 - count * -2.1219444005469057e-4
    series = ((rest * (1 / 5040) + 1 / 720) * rest + 1 / 120) * rest + 1 / 24
    series = (((series * rest + 1 / 6) * rest + 0.5) * rest + 1.0) * rest + 1.0
    result = series * steps.power_of_two(tl.maximum(count, -124.0).to(tl.int32))
    return tl.where(x != x, x, tl.where(count < -124.0, 0.0, steps.flush(result)))


@triton.jit
def _load_rows(ptr, offsets, is_row, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    return tl.load(ptr + offsets[:, None] + columns, mask=is_row[:, None] & (columns < SIZE), other=0.0)


@triton.jit(
    do_not_specialize=["num_queries", "length", "before", "after", "scale_bits"],
    do_not_specialize_on_alignment=["query_starts_ptr", "key_lengths_ptr", "page_starts_ptr", "pages_ptr"],
)
def _pass_kernel(
    query_ptr,
    keys_ptr,
    values_ptr,
    bias_ptr,
    tops_ptr,
    largest_ptr,
    sums_ptr,
    totals_ptr,
    query_starts_ptr,
    key_lengths_ptr,
    page_starts_ptr,
    pages_ptr,
    num_queries,
    length,
    before,
    after,
    scale_bits,
    query_strides,
    key_strides,
    value_strides,
    bias_strides,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PASS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program takes ROWS pairs of a query and a head, which share a KV head, over its share of their keys.

    The strides are those of a sequence or a page, of a token, and of a head. With a PAGE of 0, there are no tables.
    """
    block = tl.program_id(0) // SPLITS
    split = tl.program_id(0) % SPLITS
    kv_head = tl.program_id(1).to(tl.int64)
    sequence = tl.program_id(2).to(tl.int64)
    first_query = sequence * num_queries
    past = 0
    if PAGE:
        first_query = tl.load(query_starts_ptr + sequence).to(tl.int64)
        num_queries = (tl.load(query_starts_ptr + sequence + 1) - first_query).to(tl.int32)
        length = tl.load(key_lengths_ptr + sequence)
        past = length - num_queries
        pages_ptr += tl.load(page_starts_ptr + sequence)
        query_ptr += first_query * query_strides[1]
    else:
        query_ptr += sequence * query_strides[0]
    if block * ROWS >= num_queries * GROUP:
        return

    rows = block * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_queries * GROUP
    token = (rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    position = (past + rows // GROUP)[:, None]
    query = _load_rows(query_ptr, token * query_strides[1] + head * query_strides[2], is_row, SIZE, PADDED_SIZE)
    q_high, q_middle, q_low, query_unit = _rounded(query)
    scale = steps.flush(steps.as_float(scale_bits))

    # The keys that any of these rows can see, divided among the splits in whole tiles.
    begin = tl.maximum(past + block * ROWS // GROUP - before, 0)
    end = tl.minimum(length, past + (block * ROWS + ROWS - 1) // GROUP + 1 + after)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), TILE), SPLITS) * TILE
    begin += split * share
    end = tl.minimum(end, begin + share)

    # What the earlier passes have found, and what this one adds up.
    index = ((first_query + token) * KV_HEADS * GROUP + head) * SPLITS
    of_splits = index[:, None] + tl.arange(0, SPLITS)[None, :]
    top = tl.full([ROWS], float("-inf"), tl.float32)
    largest = tl.zeros([ROWS], tl.int32)
    weight_sum = tl.zeros([ROWS], tl.int64)
    if PASS > 0:
        top = tl.max(tl.load(tops_ptr + of_splits, mask=is_row[:, None], other=0.0), 1)
    if PASS == 2:
        largest = tl.max(tl.load(largest_ptr + of_splits, mask=is_row[:, None], other=0), 1)
        weight_scale, _ = steps.scale_and_unit(largest[:, None], steps.PRODUCT_BITS)
        total = tl.zeros([ROWS, PADDED_VALUE_SIZE], tl.int64)

    for start in range(begin, end, TILE):
        places = start + tl.arange(0, TILE)
        is_key = places < end  # other slots may hold NaN
        if PAGE:
            page = tl.load(pages_ptr + places // PAGE, mask=is_key, other=0).to(tl.int64)
            slot = (places % PAGE).to(tl.int64)
        else:
            page = sequence
            slot = places.to(tl.int64)
        key_rows = page * key_strides[0] + slot * key_strides[1] + kv_head * key_strides[2]
        k_high, k_middle, k_low, key_unit = _rounded(_load_rows(keys_ptr, key_rows, is_key, SIZE, PADDED_SIZE))
        products = _dot(q_high, q_middle, q_low, tl.trans(k_high), tl.trans(k_middle), tl.trans(k_low))
        scores = steps.flush(steps.scaled(products, query_unit[:, None], key_unit[None, :]) * scale)
        distance = places[None, :] - position
        is_visible = is_row[:, None] & is_key[None, :] & (distance <= after) & (distance >= -before)
        if HAS_BIAS:
            bias_rows = sequence * bias_strides[0] + token * bias_strides[1] + head * bias_strides[2]
            bias = tl.load(bias_ptr + bias_rows[:, None] + slot[None, :] * bias_strides[3], mask=is_visible, other=0.0)
            scores = steps.flush(scores + steps.flush(bias))
        scores = tl.where(is_visible, scores, float("-inf"))

        if PASS == 0:
            top = tl.maximum(top, tl.max(scores, 1))  # a NaN reaches the result by its own weight
        else:
            weights = tl.where(scores == float("-inf"), 0.0, _exponential(scores - top[:, None]))
            value_rows = page * value_strides[0] + slot * value_strides[1] + kv_head * value_strides[2]
            values = _load_rows(values_ptr, value_rows, is_key, VALUE_SIZE, PADDED_VALUE_SIZE)
            v_high, v_middle, v_low, value_unit = _rounded(values)
            factors = tl.where(is_visible, steps.flush(weights * value_unit[None, :]), 0.0)
            if PASS == 1:
                largest = tl.maximum(largest, tl.max(steps.magnitude(factors), 1))
                whole = tl.where(weights == weights, steps.nearest_whole(weights * _WEIGHT_SCALE), 1.0)
                weight_sum += tl.sum(whole.to(tl.int32).to(tl.int64), 1)
            else:
                w_high, w_middle, w_low = steps.digits(steps.whole(factors, weight_scale))
                total += _dot(w_high, w_middle, w_low, v_high, v_middle, v_low)

    index += split
    if PASS == 0:
        tl.store(tops_ptr + index, top, mask=is_row)
    elif PASS == 1:
        tl.store(largest_ptr + index, largest, mask=is_row)
        tl.store(sums_ptr + index, weight_sum, mask=is_row)
    else:
        columns = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
        is_cell = is_row[:, None] & (columns < VALUE_SIZE)
        tl.store(totals_ptr + index[:, None] * VALUE_SIZE + columns, total, mask=is_cell)


@triton.jit(do_not_specialize=["num_rows"])
def _divide_kernel(
    largest_ptr,
    sums_ptr,
    totals_ptr,
    output_ptr,
    num_rows,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program adds up the splits of ROWS heads, and divides each by the sum of its weights."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), num_rows - 1)[:, None]
    of_splits = row * SPLITS + tl.arange(0, SPLITS)[None, :]
    columns = tl.minimum(tl.arange(0, PADDED_SIZE), SIZE - 1)
    _, unit = steps.scale_and_unit(tl.max(tl.load(largest_ptr + of_splits), 1)[:, None], steps.PRODUCT_BITS)
    weight = tl.sum(tl.load(sums_ptr + of_splits), 1)[:, None].to(tl.float32) * (1 / _WEIGHT_SCALE)
    total = tl.sum(tl.load(totals_ptr + of_splits[:, :, None] * SIZE + columns[None, None, :]), 1)
    mean = tl.div_rn(steps.flush(total.to(tl.float32) * unit), tl.broadcast_to(weight, total.shape))
    tl.store(output_ptr + row * SIZE + columns[None, :], tl.where(weight == 0, 0.0, steps.flush(mean)))


class Pages(NamedTuple):
    """The four tables of `omni_cuda::paged_attention`, and the most queries that a sequence has."""

    query_starts: Tensor
    key_lengths: Tensor
    page_starts: Tensor
    pages: Tensor
    max_queries: int


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    reach: tuple[int, int],
    bias: Tensor | None = None,
    pages: Pages | None = None,
) -> Tensor:
    """Attention over tensors of shape [sequences, tokens, heads, size]. `reach` is the keys before and after a query.

    `bias` has the shape [sequences, queries, heads, keys]. With `pages`, the first axis of `query` is 1, and that of
    the others is the page.
    """
    query, keys, values = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, keys, values))
    num_sequences, num_queries, num_heads, size = query.shape
    _, length, num_kv_heads, value_size = values.shape
    output = query.new_empty((num_sequences, num_queries, num_heads, value_size))
    num_rows = output[..., 0].numel()
    if pages:
        num_sequences, num_queries = len(pages.key_lengths), pages.max_queries
    group = num_heads // num_kv_heads
    tiling = _tiling(num_queries, num_sequences * num_kv_heads, max(size, value_size))
    num_splits = tiling["SPLITS"]

    dtypes = (torch.float32, torch.int32, torch.int64)
    tops, largest, sums = (query.new_empty((num_rows, num_splits), dtype=dtype) for dtype in dtypes)
    totals = query.new_empty((num_rows, num_splits, value_size), dtype=torch.int64)
    grid = (triton.cdiv(num_queries * group, tiling["ROWS"]) * num_splits, num_kv_heads, num_sequences)
    # A stride that is not used is given as 0, since Triton compiles a kernel again for each new alignment of one.
    query_strides = (0 if pages else query.stride(0), *query.stride()[1:3])
    for number in range(3):
        _pass_kernel[grid](
            *(query, keys, values, output if bias is None else bias, tops, largest, sums, totals),
            *(pages[:4] if pages else [largest] * 4),
            *(num_queries, length, *reach, bits_of(scale)),
            *(query_strides, keys.stride()[:3], values.stride()[:3], (0,) * 4 if bias is None else bias.stride()),
            *(num_kv_heads, group, size, _padded(size), value_size, _padded(value_size)),
            PAGE=length if pages else 0,
            HAS_BIAS=bias is not None,
            PASS=number,
            **tiling,
            **UNFUSED,
        )
    height = max(4096 // (num_splits * _padded(value_size)), 1)
    sizes = (num_rows, value_size, _padded(value_size), height, num_splits)
    _divide_kernel[(triton.cdiv(num_rows, height),)](largest, sums, totals, output, *sizes, num_warps=8, **UNFUSED)
    return output


def _tiling(max_queries: int, num_programs: int, head_size: int) -> dict[str, int]:
    """Choose the tiles. Each choice is compiled apart, so there are few."""
    if max_queries == 1:  # few sequences cannot fill the GPU, so their keys are split among programs
        num_splits = _MAX_SPLITS if num_programs * 8 < _FEWEST_PROGRAMS else min(_MAX_SPLITS, 4)
        return {"ROWS": 16, "TILE": 32, "SPLITS": num_splits, "num_warps": 4, "num_stages": 2}
    rows = 64 if head_size <= 128 else 16
    return {"ROWS": rows, "TILE": 32, "SPLITS": 1, "num_warps": 8, "num_stages": 2 if head_size <= 256 else 1}


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 32)
