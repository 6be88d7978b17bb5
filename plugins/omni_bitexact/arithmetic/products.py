"""Matrix products, convolutions and attention. Each rounds its operands to integers, and multiplies those exactly."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_bitexact.arithmetic.basic import Value, elementwise, flush, multiply, multiply_add, quotient, where
from omni_bitexact.arithmetic.functions import exponential
from omni_bitexact.arithmetic.kernel_choice import KernelChoice, choice_for
from omni_bitexact.arithmetic.sums import fixed_point, row_sum

_BITS = 20
_SLICE_BITS = 7
# The most terms whose sum each kind of matmul holds exactly.
_MOST_TERMS = {"float64": 2**13, "int8": 2**18, "float32": 2**12}
_MOST_ELEMENTS = 2**22  # of an operand or a result that is computed at once


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as whole numbers below 2**20, and its unit. If a row is not finite, its unit is NaN."""
    choice = choice_for(x)
    result = choice.kernels.round_rows(x.float()) if "round_rows" in choice.trusted else None
    if result is not None:
        return result
    integers, unit = fixed_point(x.float(), _BITS)
    return integers.clamp(1 - 2**_BITS, 2**_BITS - 1), unit


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of [batch, rows, terms] and [batch, columns, terms]. `b` may be in half precision."""
    batch, rows, _ = a.shape
    if not a.numel() or not b.numel():
        return a.new_zeros((batch, rows, b.shape[1]))
    choice = choice_for(a)
    result = choice.kernels.matmul(a, b) if "matmul" in choice.trusted else None
    if result is not None:
        return result
    return _multiply_rounded(*round_rows(a), b, choice)


def _multiply_rounded(a: Tensor, a_unit: Tensor, b: Tensor, choice: KernelChoice) -> Tensor:
    """`b` is rounded some columns at a time, so a weight is never whole in a wider form."""
    batch, rows, terms = a.shape
    width = max(_MOST_ELEMENTS // (batch * max(rows, terms)), 64)
    parts = []
    for start in range(0, b.shape[1], width):
        integers, b_unit = round_rows(b[:, start : start + width])
        b_unit = b_unit.transpose(1, 2)
        total = _integer_product(a, integers, choice).float()
        # In this order, neither step rounds unless the result is tiny or infinite.
        is_a_smaller = a_unit < b_unit
        parts.append(flush(total * where(is_a_smaller, a_unit, b_unit) * where(is_a_smaller, b_unit, a_unit)))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _integer_product(a: Tensor, b: Tensor, choice: KernelChoice) -> Tensor:
    """The exact product in int64, of whole numbers that are held in float32."""
    step = _MOST_TERMS[choice.integer_product]
    total = None
    for start in range(0, a.shape[2], step):
        a_part, b_part = a[:, :, start : start + step], b[:, :, start : start + step]
        if choice.integer_product == "float64":
            part = torch.bmm(a_part.double(), b_part.double().transpose(1, 2)).long()
        else:
            part = _product_by_slices(a_part, b_part, choice)
        total = part if total is None else total + part
    assert total is not None
    return total


def _product_by_slices(a: Tensor, b: Tensor, choice: KernelChoice) -> Tensor:
    """Multiply each of three short slices of `a` by each of `b`'s. They are exact in int8, bfloat16 and TF32 too."""
    a_slices, b_slices = _slices(a), _slices(b)
    products = None
    if choice.integer_product == "int8" and len(a) == 1:
        products = choice.kernels.int8_matmul(a_slices[0].to(torch.int8), b_slices[0].to(torch.int8))
    if products is None:
        step = _MOST_TERMS["float32"]
        pairs = zip(a_slices.split(step, dim=2), b_slices.split(step, dim=2), strict=True)
        products = sum(torch.bmm(left, right.transpose(1, 2)).long() for left, right in pairs)  # type: ignore[assignment]
    assert products is not None
    products = products.long().reshape(len(a), 3, a.shape[1], 3, b.shape[1])
    by_row_slice = (
        (products[:, :, :, 0] << 2 * _SLICE_BITS) + (products[:, :, :, 1] << _SLICE_BITS) + products[:, :, :, 2]
    )
    return (by_row_slice[:, 0] << 2 * _SLICE_BITS) + (by_row_slice[:, 1] << _SLICE_BITS) + by_row_slice[:, 2]


def _slices(x: Tensor) -> Tensor:
    """The high, middle and low digits of each whole number, from -64 to 64, as further rows."""
    base = 2.0**_SLICE_BITS
    high = (x * (1 / base**2)).round()
    rest = x - high * base**2
    middle = (rest * (1 / base)).round()
    return torch.cat([high, middle, rest - middle * base], dim=1)


def convolution(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """A convolution of one group, over an input that is padded already. Each sample and each filter has one unit."""
    choice = choice_for(x)
    result = choice.kernels.convolution(x, weight, stride, dilation) if "convolution" in choice.trusted else None
    if result is not None:
        return result

    integers, unit = round_rows(x.reshape(len(x), -1))
    integers = integers.reshape(x.shape)
    window = weight.shape[2:]
    sizes = [
        (size - (w - 1) * d - 1) // s + 1 for size, w, s, d in zip(x.shape[2:], window, stride, dilation, strict=True)
    ]
    filters = weight.reshape(1, len(weight), -1)
    height = max(_MOST_ELEMENTS // (len(x) * filters.shape[2] * math.prod(sizes[1:])), 1)
    parts = []
    for top in range(0, sizes[0], height):
        places = [range(top, min(top + height, sizes[0])), *map(range, sizes[1:])]
        terms = []
        for taps in itertools.product(*map(range, window)):
            steps = zip(places, taps, stride, dilation, strict=True)
            slices = [slice(own[0] * s + tap * d, own[-1] * s + tap * d + 1, s) for own, tap, s, d in steps]
            terms.append(integers[:, :, *slices])
        windows = torch.stack(terms, dim=2).reshape(len(x), filters.shape[2], -1).transpose(1, 2)
        units = unit[:, None].expand(-1, windows.shape[1], 1)
        part = _multiply_rounded(windows.reshape(1, -1, windows.shape[2]), units.reshape(1, -1, 1), filters, choice)
        parts.append(part.reshape(len(x), -1, len(weight)).transpose(1, 2).reshape(len(x), len(weight), -1, *sizes[1:]))
    return torch.cat(parts, dim=2).contiguous()


@elementwise
def _attention_weight(score: Value, top: Value) -> Value:
    return where(score == -math.inf, 0.0, exponential(score - top))


@elementwise
def _weighted_mean(total: Value, weight: Value) -> Value:
    return where(weight == 0.0, 0.0, quotient(total, weight))


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention over [batch, tokens, size]. `bias` is added to the scores, and is -inf where a key is hidden."""
    scores = multiply_add(matmul(query, key), scale, 0.0 if bias is None else bias)
    weights = _attention_weight(scores, scores.amax(-1, keepdim=True))
    return _weighted_mean(weigh_values(weights, value), row_sum(weights))


def weigh_values(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`. Each token's unit goes into its weight, so a token of weight zero changes nothing."""
    integers, unit = round_rows(value)
    return matmul(multiply(weights, unit.transpose(1, 2)), integers.transpose(1, 2))
