"""Sums, norms and the softmax. The terms of a row are rounded to one unit and added as integers, in any order."""

import math

import torch
from torch import Tensor

from omni_bitexact.arithmetic.basic import (
    Value,
    divide,
    elementwise,
    flush,
    power_of_two,
    quotient,
    reciprocal,
    square_root,
    where,
)
from omni_bitexact.arithmetic.functions import exponential, logarithm
from omni_bitexact.arithmetic.kernel_choice import choice_for

_SUM_BITS = 30
_LOWEST_EXPONENT = -90  # so that every scale and unit is a normal number


def fixed_point(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round each row to whole numbers of up to `bits` bits. Return them, and the unit that 1 stands for in each row.

    A row that has an infinity or a NaN gets zeros, and the unit NaN.
    """
    largest = (x.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    is_finite = largest < 0x7F800000
    exponent = ((largest >> 23) - 126).clamp(_LOWEST_EXPONENT, 128)
    integers = where(is_finite, (x * power_of_two(bits - exponent)).round(), 0.0)
    return integers, where(is_finite, power_of_two(exponent - bits), math.nan)


def row_sum(x: Tensor) -> Tensor:
    """The sum along the last axis, which is kept."""
    shape = (*x.shape[:-1], 1)
    if not x.numel():
        return x.new_zeros(shape)
    choice = choice_for(x)
    if "sum_rows" in choice.trusted:
        result = choice.kernels.sum_rows(x.reshape(-1, x.shape[-1]))
        if result is not None:
            return result.view(shape)
    integers, unit = fixed_point(x, _SUM_BITS)
    total = flush(integers.long().sum(-1, keepdim=True).float() * unit)
    has_nan = (x != x).any(-1, keepdim=True)
    extremes = where(x.abs() == math.inf, x, 0.0)
    not_finite = where(has_nan, math.nan, extremes.amax(-1, keepdim=True) + extremes.amin(-1, keepdim=True))
    return where(unit == unit, total, not_finite)


def running_sum(x: Tensor) -> Tensor:
    integers, unit = fixed_point(x, _SUM_BITS)
    return flush(integers.long().cumsum(-1).float() * unit)


def row_mean(x: Tensor) -> Tensor:
    return divide(row_sum(x), x.shape[-1])


@elementwise
def squared_difference(x: Value, mean: Value) -> Value:
    difference = x - mean
    return difference * difference


@elementwise
def _inverse_deviation(sum_of_squares: Value, count: Value, epsilon: Value) -> Value:
    return reciprocal(square_root(quotient(sum_of_squares, count) + epsilon))


@elementwise
def _normalized(x: Value, mean: Value, factor: Value, weight: Value, bias: Value) -> Value:
    return flush(flush(flush(x - mean) * factor) * weight) + bias


def row_statistics(x: Tensor, epsilon: float, is_centered: bool = True) -> tuple[Tensor, Tensor]:
    """Each row's mean, and the reciprocal of its standard deviation. Without `is_centered`, the mean is zero."""
    choice = choice_for(x)
    if "row_statistics" in choice.trusted and x.numel():
        result = choice.kernels.row_statistics(x.reshape(-1, x.shape[-1]), epsilon, is_centered)
        if result is not None:
            return result[0].view(*x.shape[:-1], 1), result[1].view(*x.shape[:-1], 1)
    mean = row_mean(x) if is_centered else x.new_zeros((*x.shape[:-1], 1))
    return mean, _inverse_deviation(row_sum(squared_difference(x, mean)), x.shape[-1], epsilon)


def normalized(x: Tensor, mean: Tensor, factor: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _normalized(x, mean, factor, 1.0 if weight is None else weight, 0.0 if bias is None else bias)


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return normalized(x, *row_statistics(x, epsilon, is_centered=False), weight, None)


@elementwise
def exp_below(x: Value, top: Value) -> Value:
    return exponential(x - top)


@elementwise
def _log_probability(x: Value, top: Value, total: Value) -> Value:
    return flush(x - top) - logarithm(total)


def softmax(x: Tensor) -> Tensor:
    weights = exp_below(x, x.amax(-1, keepdim=True))
    return divide(weights, row_sum(weights))


def log_softmax(x: Tensor) -> Tensor:
    top = x.amax(-1, keepdim=True)
    return _log_probability(x, top, row_sum(exp_below(x, top)))
