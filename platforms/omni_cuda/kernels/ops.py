"""The Triton kernels as torch ops, so that parity can check each call and `torch.compile` can keep it in its graph.

Importing this module raises `ImportError` where Triton is not installed.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_cuda.kernels import byte_matmul, experts, narrow_matmul, paged_attention as attention


@torch.library.custom_op("omni_cuda::paged_attention", mutates_args=())
def paged_attention(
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
    """Attention for queries of shape [tokens, heads, size], over caches of [pages, page size, heads, size].

    Sequence `i` has the queries from `query_starts[i]` to `query_starts[i + 1]`, which belong to the last of its
    `key_lengths[i]` keys. `pages` lists its pages from index `page_starts[i]` on. These four tensors are int32.
    `window` counts the query's own key. A `window` or a `softcap` of 0 is none. A query sees `after` later keys.
    """
    sequences = (query_starts, key_lengths, page_starts, pages, max_queries)
    return attention.attend(query, keys, values, *sequences, scale, window, softcap, sinks, after)


@paged_attention.register_fake
def _attention_output(query: Tensor, keys: Tensor, values: Tensor, *others: object) -> Tensor:
    return query.new_empty((*query.shape[:2], values.shape[-1]))


@torch.library.custom_op("omni_cuda::write_cache_", mutates_args=("cache",))
def write_cache_(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`AttentionBackend.write`."""
    attention.write(cache, slots, rows)


@torch.library.custom_op("omni_cuda::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. The kernel is chosen in here, so that one compiled block serves every size of batch."""
    num_inputs = x.shape[-1]
    has_few_rows = 0 < x.numel() <= narrow_matmul.MAX_ROWS * num_inputs
    is_half = x.dtype == weight.dtype and x.element_size() == 2
    if has_few_rows and is_half and weight.is_contiguous() and num_inputs % narrow_matmul.INPUTS_STEP == 0:
        return narrow_matmul.narrow_matmul(x.reshape(-1, num_inputs), weight, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias).contiguous()


@linear.register_fake
def _linear_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@torch.library.custom_op("omni_cuda::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, rounds_inputs: bool, is_float: bool
) -> Tensor:
    """`QuantizedWeight.linear` for a matrix that has rows, unless it is rounded to float8."""
    if rounds_inputs:
        return byte_matmul.int8_matmul(x, codes, scales, bias)
    return narrow_matmul.narrow_matmul(x, codes, bias, scales, is_float)


@quantized_linear.register_fake
def _quantized_output(x: Tensor, codes: Tensor, *others: object) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[0]))


@torch.library.custom_op("omni_cuda::experts_linear", mutates_args=())
def experts_linear(x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_float: bool) -> Tensor:
    """The product of `Kernels.experts_kernel`. With `scales`, the weight is a quantised one's codes."""
    return experts.experts_linear(x, weight, scales, ends, is_float)


@experts_linear.register_fake
def _experts_output(x: Tensor, weight: Tensor, *others: object) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


@torch.library.custom_op("omni_cuda::round_to_float8", mutates_args=())
def round_to_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix in float8, and each row's scale."""
    return byte_matmul.round_rows(x, torch.float8_e4m3fn)[:2]


@round_to_float8.register_fake
def _float8_output(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((x.shape[0], 1), dtype=torch.float32)
