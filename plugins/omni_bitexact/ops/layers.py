"""Matrix products, convolutions, norms, attention and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_bitexact.arithmetic import basic, products, sums
from omni_bitexact.arithmetic.kernel_choice import choice_for
from omni_bitexact.narrow_weight import NarrowWeight
from omni_bitexact.ops.pointwise import add, lerp, mul
from omni_bitexact.ops.table import defines, host_values, is_inexact, like, single, undefined

_MOST_SCORES = 2**22  # of attention, at once


def _as_stored(weight: Tensor) -> Tensor:
    """The products read a half-precision weight as it is."""
    return weight.stored if type(weight) is NarrowWeight else single(weight)


@defines("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    *outputs, terms = weight.shape
    if input.shape[-1] != terms:
        raise RuntimeError(f"shapes cannot be multiplied ({tuple(input.shape)} and {tuple(weight.shape)})")
    x = single(input)
    if x.dim() == 3 and len(x) == 1 and len(outputs) == 1:  # as in a language model, where each call of torch counts
        result = products.matmul(x, _as_stored(weight)[None])
    else:
        leading = input.shape[:-1]
        result = products.matmul(x.reshape(1, leading.numel(), terms), _as_stored(weight).reshape(1, -1, terms))
        result = result.view(*leading, *outputs) if leading or outputs else result.view(())
    return like(result if bias is None else basic.add(result, single(bias)), input.dtype)


@defines("mm", "mv", "dot")
def mm(a: Tensor, b: Tensor) -> Any:
    if not is_inexact(a):
        return NotImplemented
    if type(b) is NarrowWeight:
        return linear(a, NarrowWeight(b.stored.t()))
    return linear(a, b.t())


@defines("bmm")
def bmm(a: Tensor, b: Tensor) -> Any:
    if not is_inexact(a):
        return NotImplemented
    if (len(a), a.shape[2]) != b.shape[:2]:
        raise RuntimeError(f"shapes cannot be multiplied ({tuple(a.shape)} and {tuple(b.shape)})")
    return like(products.matmul(single(a), _as_stored(b).transpose(1, 2)), a.dtype)


@defines("addmm", "baddbmm", "addmv")
def added_product(added: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = bmm(a, b) if a.dim() == 3 else mm(a, b)
    if alpha != 1:
        product = mul(product, alpha)
    return add(product, added, beta) if beta else product


@defines("_grouped_mm")
def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Each run of rows is multiplied by the matrix of its own expert."""
    if a.dim() != 2 or b.dim() != 3 or offs is None or bias is not None:
        raise undefined("this form of _grouped_mm")
    ends = host_values(offs).tolist()
    parts = [mm(a[start:end], b[index]) for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
    return torch.cat([*parts, parts[0].new_zeros((len(a) - ends[-1], b.shape[2]))])


@defines("_linalg_solve_ex")
def solve(matrix: Tensor, target: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    """Gauss-Jordan elimination in float64 on the host, for the tiny systems of multistep samplers."""
    if matrix.dim() != 2 or not left:
        raise undefined("a batch of linear systems")
    size = len(matrix)
    rows = host_values(torch.cat([single(matrix), single(target).reshape(size, -1)], dim=1)).astype(np.float64)
    for column in range(size):
        pivot = column + int(np.abs(rows[column:, column]).argmax())
        rows[[column, pivot]] = rows[[pivot, column]]
        rows[column] = rows[column] / rows[column, column]
        for other in set(range(size)) - {column}:
            rows[other] = rows[other] - rows[other, column] * rows[column]
    solution = torch.from_numpy(rows[:, size:].astype(np.float32)).reshape(target.shape).to(target.device)
    status = matrix.new_zeros((), dtype=torch.int32)
    return like(solution, target.dtype), matrix.clone(), status.expand(size), status


@defines("linalg_solve_triangular")
def solve_triangular(
    matrix: Tensor, target: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Forward substitution, a row at a time. Gated linear attention uses it."""
    if upper or not left:
        raise undefined("this form of solve_triangular")
    matrix, solution = single(matrix), single(target).clone(memory_format=torch.contiguous_format)
    for row in range(matrix.shape[-1]):
        terms = basic.multiply(matrix[..., row, :row, None], solution[..., :row, :])
        values = basic.subtract(solution[..., row, :], sums.row_sum(terms.transpose(-1, -2))[..., 0])
        solution[..., row, :] = values if unitriangular else basic.divide(values, matrix[..., row, row, None])
    return like(solution, target.dtype)


@defines("_linalg_check_errors")
def check_errors(*args: Any, **kwargs: Any) -> None:
    """A singular system shows as a solution that is not finite."""


@defines("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    dtype = x.dtype
    x, weight = single(x), _as_stored(weight)
    num_axes = x.dim() - 2
    stride, padding, dilation, output_padding = (
        list(values) * num_axes if len(values) == 1 else values
        for values in (stride, padding, dilation, output_padding)
    )
    reaches = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    margins = [(size, size) for size in padding]
    if is_transposed:  # it is the ordinary one, with zeros between the inputs and with the filters turned round
        spread = x.new_zeros(
            [*x.shape[:2], *((size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True))]
        )
        spread[:, :, *(slice(None, None, step) for step in stride)] = x
        x, stride = spread, [1] * num_axes
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.dim())))
        margins = [(r - p, r - p + extra) for r, p, extra in zip(reaches, padding, output_padding, strict=True)]
    if any(map(any, margins)):
        x = F.pad(x, [size for pair in reversed(margins) for size in pair])
    if x.shape[1] != weight.shape[1] * groups or any(size <= r for size, r in zip(x.shape[2:], reaches, strict=True)):
        raise RuntimeError(f"a padded input of {tuple(x.shape)} does not fit filters of {tuple(weight.shape)}")

    if groups == 1:
        result = products.convolution(x, weight, stride, dilation)
    else:
        pairs = zip(x.chunk(groups, dim=1), weight.chunk(groups), strict=True)
        result = torch.cat([products.convolution(own, filters, stride, dilation) for own, filters in pairs], dim=1)
    if bias is not None:
        result = basic.add(result, single(bias).reshape(-1, *[1] * num_axes))
    return like(result, dtype)


@defines("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    values = single(x)
    statistics = sums.row_statistics(values.flatten(-len(shape)), eps)
    mean, factor = (each.reshape(*x.shape[: -len(shape)], *[1] * len(shape)) for each in statistics)
    return like(sums.normalized(values, mean, factor, single(weight), single(bias)), x.dtype).contiguous(), mean, factor


@defines("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, size: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    values = single(x).reshape(batch, groups, -1, size)
    mean, factor = sums.row_statistics(values.flatten(2), eps)
    weight, bias = (None if each is None else single(each).reshape(groups, -1, 1) for each in (weight, bias))
    result = sums.normalized(values, mean[..., None], factor[..., None], weight, bias)
    return like(result.reshape(x.shape), x.dtype), mean[..., 0], factor[..., 0]


@defines("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    factor = basic.divide(1.0, basic.sqrt(basic.add(single(variance), eps)))
    result = sums.normalized(single(x).movedim(1, -1), single(mean), factor, single(weight), single(bias))
    return like(result.movedim(-1, 1), x.dtype), mean[:0], factor[:0]


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    rows = single(input).flatten(-len(normalized_shape))
    weight = None if weight is None else single(weight).flatten()
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return like(sums.rms_norm(rows, weight, epsilon).reshape(input.shape), input.dtype)


@defines("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """By the platform's kernel, or else a block of queries at a time. No query's result depends on another's."""
    if dropout_p:
        raise undefined("attention with dropout")
    dtype = query.dtype
    query, key, value = single(query), single(key), single(value)
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    result = _attention_by_kernel(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    if result is not None:
        return like(result, dtype)

    if enable_gqa and key.shape[-3] != query.shape[-3]:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], dim=-3) for each in (key, value))
    leading = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    query, key, value = (each.expand(*leading, -1, -1).reshape(-1, *each.shape[-2:]) for each in (query, key, value))
    batch, num_queries, _ = query.shape
    num_keys = key.shape[1]
    height = max(_MOST_SCORES // max(batch * num_keys, 1), 16)
    blocks = []
    for top in range(0, max(num_queries, 1), height):
        rows = slice(top, min(top + height, num_queries))
        bias = attn_mask
        if bias is not None and bias.dim() > 1 and bias.shape[-2] > 1:
            bias = bias[..., rows, :]
        if bias is not None:
            bias = _as_bias(bias)
        if is_causal:
            positions = torch.arange(max(num_keys, num_queries), device=query.device)
            bias = torch.where(positions[rows, None] >= positions[:num_keys], 0.0 if bias is None else bias, -math.inf)
        if bias is not None:
            bias = bias.expand(*leading, rows.stop - top, num_keys).reshape(batch, -1, num_keys)
        blocks.append(products.attention(query[:, rows], key, value, bias, scale))
    result = blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)
    return like(result.reshape(*leading, num_queries, value.shape[2]), dtype)


def _attention_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, enable_gqa: bool
) -> Tensor | None:
    """The platform's result, if it has a kernel and the shapes are the usual ones. A kernel checks none of them."""
    choice = choice_for(query)
    if "attention" not in choice.trusted or not all(each.dim() == 4 and each.numel() for each in (query, key, value)):
        return None
    batch, num_heads, num_queries, size = query.shape
    num_kv_heads = key.shape[1] if enable_gqa and num_heads % key.shape[1] == 0 else num_heads
    if key.shape != (batch, num_kv_heads, value.shape[2], size) or value.shape[:2] != key.shape[:2]:
        return None
    bias = None if mask is None else _as_bias(mask).expand(batch, num_heads, num_queries, key.shape[2])
    return choice.kernels.attention(query, key, value, bias, is_causal, scale)


def _as_bias(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else single(mask)


@defines("_scaled_dot_product_flash_attention_for_cpu")
def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """`MultiheadAttention` gets here. The second result is needed only for gradients."""
    result = attention(query, key, value, dropout_p=dropout_p, is_causal=is_causal, **options)
    return result, query.new_zeros(query.shape[:-1])


def weigh_values(weights: Tensor, value: Tensor) -> Tensor:
    """The last step of attention that the text runners compute step by step."""
    result = products.weigh_values(single(weights).flatten(0, -3), single(value).flatten(0, -3))
    return like(result.unflatten(0, weights.shape[:-2]), value.dtype)


@defines("avg_pool2d", "avg_pool3d")
def average_pool(
    x: Tensor, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,), *options: Any
) -> Tensor:
    if any(padding) or any(options[:1]) or any(options[2:]) or len(window) == 1:
        raise undefined("average pooling with padding or a divisor of its own")
    windows = single(x)
    for axis, (size, step) in enumerate(zip(window, stride or window, strict=True), start=x.dim() - len(window)):
        windows = windows.unfold(axis, size, step)
    return like(sums.row_mean(windows.flatten(x.dim()))[..., 0], x.dtype)


@defines("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def resample(x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: float | None) -> Tensor:
    """One axis after another. The places are computed in float64 on the host."""
    for index, size in enumerate(sizes):
        axis = index + 2
        old_size = x.shape[axis]
        factor = factors[index] if index < len(factors) else None
        if align_corners:
            places = np.arange(size) * ((old_size - 1) / max(size - 1, 1))
        else:
            places = ((np.arange(size) + 0.5) * (1 / factor if factor else old_size / size) - 0.5).clip(min=0)
        below = places.astype(np.int64).clip(max=old_size - 1)
        arrays = (below, (below + 1).clip(max=old_size - 1), (places - below).astype(np.float32))
        first, second, share = (torch.from_numpy(array).to(x.device) for array in arrays)
        x = lerp(x.index_select(axis, first), x.index_select(axis, second), share.view(-1, *[1] * (x.dim() - axis - 1)))
    return x
