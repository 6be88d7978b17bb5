"""Attention over a paged KV cache, and the write to that cache.

One kernel serves decoding and chunks of prompts. It reads every length from the device's memory, so a CUDA graph can
hold it. It is FlashAttention's method: a running softmax over tiles of keys, with no matrix of scores in memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_cuda.kernels import OPTIONS

_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in units of log 2, for `exp2`
_FEWEST_PROGRAMS = 256  # that fill a large GPU
_MAX_SPLITS = 16
_SMALLEST_DOT = 16  # `tl.dot` takes no shorter side


# Triton compiles a kernel again for each new alignment. These tables are slices, so theirs changes from step to step.
@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _write_kernel(
    cache_ptr,
    slots_ptr,
    rows_ptr,
    token_stride,
    head_stride,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program stores one token."""
    token = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    is_real = index < HEADS * SIZE
    values = tl.load(rows_ptr + token * token_stride + index // SIZE * head_stride + index % SIZE, mask=is_real)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    tl.store(cache_ptr + slot * HEADS * SIZE + index, values, mask=is_real)


@triton.jit(do_not_specialize_on_alignment=["query_starts_ptr", "key_lengths_ptr", "page_starts_ptr", "pages_ptr"])
def _attend_kernel(
    query_ptr,
    keys_ptr,
    values_ptr,
    output_ptr,
    parts_ptr,
    part_weights_ptr,
    query_starts_ptr,
    key_lengths_ptr,
    page_starts_ptr,
    pages_ptr,
    sinks_ptr,
    scale,
    token_stride,
    head_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    AFTER: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program takes ROWS pairs of a query and a head, which share a KV head, over its share of their keys."""
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // SPLITS  # the longest work starts first
    split = tl.program_id(0) % SPLITS
    kv_head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_query = tl.load(query_starts_ptr + sequence)
    num_queries = tl.load(query_starts_ptr + sequence + 1) - first_query
    if block * ROWS >= num_queries * GROUP:
        return
    length = tl.load(key_lengths_ptr + sequence)
    past = length - num_queries
    own_pages_ptr = pages_ptr + tl.load(page_starts_ptr + sequence)

    rows = block * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_queries * GROUP
    token = (first_query + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    position = past + rows // GROUP
    columns = tl.arange(0, PADDED_SIZE)
    is_column = columns < SIZE
    value_columns = tl.arange(0, PADDED_VALUE_SIZE)
    is_value_column = value_columns < VALUE_SIZE
    query_cells = (token * token_stride + head * head_stride)[:, None] + columns[None, :]
    query = tl.load(query_ptr + query_cells, mask=is_row[:, None] & is_column[None, :], other=0.0)

    # The keys that any of these rows can see, divided among the splits in whole tiles.
    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(past + block * ROWS // GROUP - WINDOW + 1, 0)
    end = tl.minimum(length, past + (block * ROWS + ROWS - 1) // GROUP + 1 + AFTER)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), TILE), SPLITS) * TILE
    begin += split * share
    end = tl.minimum(end, begin + share)

    top = tl.full([ROWS], -1e30, tl.float32)  # it is finite, so a row that sees no key here gives no NaN
    weight = tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:  # noqa: SIM102  # this is decided when the kernel is compiled, and the next when it runs
        if split == 0:
            top = tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E
            weight += 1.0
    total = tl.zeros([ROWS, PADDED_VALUE_SIZE], tl.float32)
    for start in range(begin, end, TILE):
        places = start + tl.arange(0, TILE)
        is_key = places < end  # other slots may hold NaN
        pages = tl.load(own_pages_ptr + places // PAGE, mask=is_key, other=0)
        cache_rows = (pages.to(tl.int64) * PAGE + places % PAGE) * KV_HEADS + kv_head
        key_cells = (cache_rows * SIZE)[:, None] + columns[None, :]
        value_cells = (cache_rows * VALUE_SIZE)[:, None] + value_columns[None, :]
        keys = tl.load(keys_ptr + key_cells, mask=is_key[:, None] & is_column[None, :], other=0.0)
        values = tl.load(values_ptr + value_cells, mask=is_key[:, None] & is_value_column[None, :], other=0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")  # by default, float32 would run as TF32
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)  # this is tanh
        else:
            scores *= scale * _LOG2_E
        is_visible = is_key[None, :] & (places[None, :] <= position[:, None] + AFTER)
        if WINDOW > 0:
            is_visible &= places[None, :] > position[:, None] - WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        weight = weight * shrink + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")
        top = new_top

    mean = total / tl.where(weight > 0, weight, 1.0)[:, None]
    index = token * KV_HEADS * GROUP + head
    is_cell = is_row[:, None] & is_value_column[None, :]
    if SPLITS == 1:
        tl.store(output_ptr + index[:, None] * VALUE_SIZE + value_columns[None, :], mean, mask=is_cell)
    else:
        index = index * SPLITS + split
        tl.store(parts_ptr + index[:, None] * VALUE_SIZE + value_columns[None, :], mean, mask=is_cell)
        tl.store(part_weights_ptr + index, top + tl.log2(tl.maximum(weight, 1e-30)), mask=is_row)


@triton.jit
def _join_kernel(
    parts_ptr, part_weights_ptr, output_ptr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, SPLITS: tl.constexpr
):
    """One program takes the weighted mean of one head's splits. Their weights are stored as logarithms."""
    index = tl.program_id(0).to(tl.int64)
    splits = index * SPLITS + tl.arange(0, SPLITS)
    columns = tl.arange(0, PADDED_SIZE)
    logs = tl.load(part_weights_ptr + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    parts = tl.load(parts_ptr + splits[:, None] * SIZE + columns[None, :], mask=(columns < SIZE)[None, :], other=0.0)
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_ptr + index * SIZE + columns, mean, mask=columns < SIZE)


def write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Store rows of shape [tokens, heads, size] in a cache of shape [pages, page size, heads, size]."""
    num_tokens, num_heads, size = rows.shape
    rows = _with_dense_heads(rows)
    block = triton.next_power_of_2(num_heads * size)
    _write_kernel[(num_tokens,)](cache, slots.contiguous(), rows, *rows.stride()[:2], num_heads, size, block, **OPTIONS)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    page_starts: Tensor,
    pages: Tensor,
    max_queries: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    after: int = 0,
) -> Tensor:
    """Launch the kernels. `ops.paged_attention` describes the arguments."""
    num_tokens, num_heads, size = query.shape
    _, page_size, num_kv_heads, value_size = values.shape
    query = _with_dense_heads(query)
    group = num_heads // num_kv_heads
    head_bytes = _padded(max(size, value_size)) * query.element_size()
    tiling = _tiling(max_queries, group, len(key_lengths) * num_kv_heads, head_bytes)
    num_splits = tiling["SPLITS"]

    output = query.new_empty((num_tokens, num_heads, value_size))
    parts = part_weights = output  # without splits, the kernel reads neither
    if num_splits > 1:
        parts = query.new_empty((num_tokens, num_heads, num_splits, value_size), dtype=torch.float32)
        part_weights = query.new_empty((num_tokens, num_heads, num_splits), dtype=torch.float32)
    grid = (triton.cdiv(max_queries * group, tiling["ROWS"]) * num_splits, num_kv_heads, len(key_lengths))
    _attend_kernel[grid](
        *(query, keys, values, output, parts, part_weights),
        *(query_starts, key_lengths, page_starts, pages),
        output if sinks is None else sinks,
        scale,
        *query.stride()[:2],
        KV_HEADS=num_kv_heads,
        GROUP=group,
        SIZE=size,
        PADDED_SIZE=_padded(size),
        VALUE_SIZE=value_size,
        PADDED_VALUE_SIZE=_padded(value_size),
        PAGE=page_size,
        WINDOW=window,
        AFTER=after,
        SOFTCAP=softcap,
        HAS_SINKS=sinks is not None,
        **tiling,
        **OPTIONS,
    )
    if num_splits > 1:
        _join_kernel[(num_tokens * num_heads,)](
            parts, part_weights, output, value_size, _padded(value_size), num_splits, **OPTIONS
        )
    return output


def _tiling(max_queries: int, group: int, num_programs: int, head_bytes: int) -> dict[str, int]:
    """Choose the kernel's tiles. Each choice is compiled apart, so there are few, and start-up meets them all."""
    if max_queries == 1:
        # Few sequences cannot fill the GPU, so their keys are split among programs.
        num_splits = min(triton.next_power_of_2(max(_FEWEST_PROGRAMS // num_programs, 1)), _MAX_SPLITS)
        tiling = {"ROWS": min(_padded(group), 32), "TILE": 64, "SPLITS": num_splits, "num_warps": 4, "num_stages": 3}
    else:
        tiling = {"ROWS": 128, "TILE": 64, "SPLITS": 1, "num_warps": 8, "num_stages": 3}
    # The tiles of wider heads would not fit in shared memory.
    if head_bytes > 256:
        tiling |= {"ROWS": min(tiling["ROWS"], 64), "TILE": 32, "num_stages": 2}
    if head_bytes > 512:
        tiling |= {"ROWS": min(tiling["ROWS"], 32), "TILE": 16}
    return tiling


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_DOT)


def _with_dense_heads(tensor: Tensor) -> Tensor:
    """The kernels follow the strides of tokens and heads, and need each head's values to be adjacent."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
