"""The steps that every other function is made of, and the decorator that makes such a function an op.

They take tensors, or the proxies with which a function is traced for a platform to fuse.
"""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from omni_bitexact.arithmetic.kernel_choice import KernelChoice, choice_for
from omni_core.sdk import TrialError, try_fast_path

# Anything smaller is zero. It is twice the smallest normal value, as devices differ on results that round up to that.
TINY = 2.0**-125
Value = Any  # a tensor or a proxy, and where the docstring says so, a number
where = torch.where


def flush(x: Value) -> Value:
    """Turn a tiny value, or a negative zero, into zero."""
    return where(x.abs() < TINY, 0.0, x)


def power_of_two(exponent: Value) -> Value:
    """For an exponent in int32 from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def scaled(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, for an exponent in int32 from -252 to 254."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def clamp(x: Value, lowest: float, highest: float) -> Value:
    return where(x < lowest, lowest, where(x > highest, highest, x))


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def quotient(a: Value, b: Value) -> Value:
    """The correctly rounded `a / b`. Not every device's own division is, so it is a division of integers."""
    a, b = flush(a), flush(b)
    if isinstance(a, fx.Proxy):
        return flush(a / b)
    a_digits, a_exponent = _digits_and_exponent(a)
    b_digits, b_exponent = _digits_and_exponent(b)
    shifted = a_digits << 26
    whole = shifted // b_digits
    with_sticky_bit = (
        whole * 2 + (whole * b_digits != shifted).long()
    )  # so that the cast rounds as the true value would
    size = scaled(with_sticky_bit.float() * 2.0**-27, (a_exponent - b_exponent).clamp(-252, 254))

    a_size, b_size = a.abs(), b.abs()
    size = where((a_size == 0) | (b_size == math.inf), 0.0, size)
    size = where((a_size == math.inf) | (b_size == 0), math.inf, size)
    has_no_answer = (a != a) | (b != b) | ((a_size == b_size) & ((a_size == 0) | (a_size == math.inf)))
    return flush(where(has_no_answer, math.nan, where((a < 0) != (b < 0), -size, size)))


def reciprocal(x: Value) -> Value:
    return quotient(where(x == x, 1.0, x), x)


def square_root(x: Value) -> Value:
    """The correctly rounded root, from Newton's steps on integers."""
    x = flush(x)
    if isinstance(x, fx.Proxy):
        return x.sqrt()
    digits, exponent = _digits_and_exponent(x)
    square = digits << (27 + (exponent & 1)).long()
    root = (square >> 26) + 2**24
    for _ in range(4):
        root = (root + square // root) >> 1
    root = root - (root * root > square).long()
    with_sticky_bit = root * 2 + (root * root != square).long()
    result = with_sticky_bit.float() * power_of_two((exponent >> 1) - 26)
    return where(x < 0, math.nan, where((x == 0) | (x == math.inf) | (x != x), x, result))


def _digits_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """A normal value's magnitude is `digits * 2**(exponent - 23)`."""
    bits = x.view(torch.int32)
    return ((bits & 0x7FFFFF) | 0x800000).long(), ((bits >> 23) & 255) - 127


def elementwise(function: Callable[..., Value]) -> Callable[..., Tensor]:
    """Make an op of a function. It takes tensors of float32 and numbers, and flushes them and its result."""

    def defined(*values: Value) -> Value:
        return flush(function(*map(flush, values)))

    @wraps(function)
    def op(*values: Tensor | float) -> Tensor:
        like = values[0]
        if not isinstance(like, Tensor):
            like = next(value for value in values if isinstance(value, Tensor))
        choice = choice_for(like)
        if "elementwise" in choice.trusted:
            if function not in choice.fused:
                choice.fused[function] = _fuse(defined, function, choice, like.device)
            kernel = choice.fused[function]
            result = kernel(*values) if kernel else None
            if result is not None:
                return result
        return defined(*(value if isinstance(value, Tensor) else _as_tensor(value, like) for value in values))

    return op


def _as_tensor(number: float, like: Tensor) -> Tensor:
    with np.errstate(over="ignore"):
        return torch.full((), float(np.float32(number)), dtype=torch.float32, device=like.device)


def _fuse(
    defined: Callable[..., Value], function: Callable[..., Value], choice: KernelChoice, device: torch.device
) -> Callable[..., Tensor | None] | None:
    """The platform's kernel for a function, if it has one that gives the portable code's bits on a sample."""
    names = list(inspect.signature(function).parameters)
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    graph.output(defined(*[fx.Proxy(graph.placeholder(name), tracer) for name in names]).node)
    samples = [sample_values(257, salt).to(device) for salt in range(len(names))]
    kernel = None

    def build_and_compare() -> None:
        nonlocal kernel
        kernel = choice.kernels.elementwise(graph)
        result = kernel(*samples) if kernel else None
        if result is not None and not are_same_bits(result, defined(*samples)):
            raise TrialError("it gives other bits")

    if not try_fast_path("fused exact functions", build_and_compare):
        return None
    return kernel


def sample_values(count: int, salt: int) -> Tensor:
    """Values from 2**-8 to 2**8 of either sign, with all their bits in use. They are the same on every machine."""
    words = (np.arange(count, dtype=np.uint64) + np.uint64(1 + 7919 * salt)) ** np.uint64(3) * np.uint64(
        0x9E3779B97F4A7C15
    )
    words = (words >> np.uint64(32)).astype(np.uint32)
    return torch.from_numpy(((words & np.uint32(0x87FFFFFF)) + np.uint32(119 << 23)).view(np.float32))


def are_same_bits(first: Tensor, second: Tensor) -> bool:
    """The bits of a NaN, and the sign of a zero, are not defined."""
    return np.array_equal(first.cpu().numpy(), second.cpu().numpy(), equal_nan=True)


@elementwise
def add(a: Value, b: Value) -> Value:
    return a + b


@elementwise
def subtract(a: Value, b: Value) -> Value:
    return a - b


@elementwise
def multiply(a: Value, b: Value) -> Value:
    return a * b


@elementwise
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return flush(a * b) + c


@elementwise
def divide(a: Value, b: Value) -> Value:
    return quotient(a, b)


@elementwise
def sqrt(x: Value) -> Value:
    return square_root(x)


@elementwise
def rsqrt(x: Value) -> Value:
    return reciprocal(square_root(x))
