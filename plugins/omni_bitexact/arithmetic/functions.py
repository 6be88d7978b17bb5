"""exp, log, sine and their kin. Each reduces its argument to a small range, and takes a Taylor polynomial there."""

import math

import torch

from omni_bitexact.arithmetic.basic import Value, clamp, elementwise, polynomial, quotient, reciprocal, scaled, where

# ln 2 and pi / 2, in pieces so short that their products with a whole number are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469057e-4
_HALF_PI_PIECES = (50 / 2**5, 34 / 2**12, -37 / 2**23, -47 / 2**30, 6.077100506506192e-11)
_LN2 = 0.6931471805599453
_EXP_TERMS = [1 / math.factorial(n) for n in range(8)]
_LOG_TERMS = [2 / (2 * n + 1) for n in range(6)]
_SINE_TERMS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE_TERMS = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
_ERF_TERMS = [(-1) ** n * 1.1283791670955126 / (math.factorial(n) * (2 * n + 1)) for n in range(8)]
# Formula 7.1.26 of Abramowitz and Stegun, Handbook of Mathematical Functions.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def exponential(x: Value) -> Value:
    return _scaled_exponential(x, 0.0)


def _scaled_exponential(x: Value, twos: Value) -> Value:
    """`exp(x) * 2**twos`, for a whole number in `twos`."""
    x = clamp(x, -150.0, 150.0)
    count = (x * (1 / _LN2)).round()
    rest = x - count * _LN2_HIGH - count * _LN2_LOW
    exponent = count + twos
    exponent = where(exponent > -150.0, where(exponent < 150.0, exponent, 150.0), -150.0)  # a NaN too must be in range
    result = scaled(polynomial(rest, _EXP_TERMS), exponent.int())
    return where(x != x, x, where(exponent < -124.0, 0.0, result))


def _logarithm_in_parts(x: Value) -> tuple[Value, Value]:
    """A whole number e and a small r, for which `log(x) = e * ln 2 + r`."""
    bits = x.view(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # those are the bits of the root of 1/2
    near_one = (bits - (exponent << 23)).view(torch.float32)
    z = quotient(near_one - 1.0, near_one + 1.0)
    return exponent.float(), z * polynomial(z * z, _LOG_TERMS)


def logarithm(x: Value) -> Value:
    exponent, rest = _logarithm_in_parts(x.abs())
    result = rest + exponent * _LN2_LOW + exponent * _LN2_HIGH
    return where(x > 0.0, where(x == math.inf, x, result), where(x == 0.0, -math.inf, x * math.nan))


def _log_of_one_plus(x: Value) -> Value:
    total = x + 1.0
    return where((total == 1.0) | (x == math.inf), x, logarithm(total) * quotient(x, total - 1.0))


def _exponential_less_one(x: Value) -> Value:
    return where(x.abs() < 0.35, x * polynomial(x, _EXP_TERMS[1:]), exponential(x) - 1.0)


def _sine(x: Value, quarter_turns: float) -> Value:
    count = (x * (2 / math.pi)).round()
    rest = x
    for piece in _HALF_PI_PIECES:
        rest = rest - count * piece
    rest = clamp(rest, -1.0, 1.0)
    square = rest * rest
    quadrant = count - (count * 0.25).round() * 4.0 + quarter_turns  # from -2 to 3
    is_odd = (quadrant.abs() == 1.0) | (quadrant == 3.0)
    size = where(is_odd, polynomial(square, _COSINE_TERMS), rest * polynomial(square, _SINE_TERMS))
    return where((quadrant < 0.0) | (quadrant > 1.0), -size, size)


def _tanh(x: Value) -> Value:
    growth = _exponential_less_one(clamp(x.abs(), 0.0, 20.0) * 2.0)
    size = quotient(growth, growth + 2.0)
    return where(x < 0.0, -size, size)


def _erfc_of_size(x: Value) -> Value:
    return polynomial(reciprocal(x.abs() * _ERFC_SLOPE + 1.0), _ERFC_TERMS) * exponential(-(x * x))


def _sigmoid(x: Value) -> Value:
    return reciprocal(exponential(-x) + 1.0)


@elementwise
def exp(x: Value) -> Value:
    return exponential(x)


@elementwise
def expm1(x: Value) -> Value:
    return _exponential_less_one(x)


@elementwise
def log(x: Value) -> Value:
    return logarithm(x)


@elementwise
def log1p(x: Value) -> Value:
    return _log_of_one_plus(x)


@elementwise
def sin(x: Value) -> Value:
    return _sine(x, 0.0)


@elementwise
def cos(x: Value) -> Value:
    return _sine(x, 1.0)


@elementwise
def tanh(x: Value) -> Value:
    return _tanh(x)


@elementwise
def erf(x: Value) -> Value:
    size = 1.0 - _erfc_of_size(x)
    return where(x.abs() < 0.6, x * polynomial(x * x, _ERF_TERMS), where(x < 0.0, -size, size))


@elementwise
def sigmoid(x: Value) -> Value:
    return _sigmoid(x)


@elementwise
def silu(x: Value) -> Value:
    return quotient(x, exponential(-x) + 1.0)


@elementwise
def gelu(x: Value) -> Value:
    tail = _erfc_of_size(x * 0.7071067811865476) * 0.5
    return x * where(x < 0.0, where(x < -12.0, 0.0, tail), 1.0 - tail)


@elementwise
def gelu_by_tanh(x: Value) -> Value:
    return x * _sigmoid((x + x * x * x * 0.044715) * 1.5957691216057308)


@elementwise
def power(x: Value, y: Value) -> Value:
    """The product of `y` and the binary exponent of `x` is kept exact, which rotary tables need."""
    exponent, rest = _logarithm_in_parts(x.abs())
    y_high = (y.view(torch.int32) & -4096).view(torch.float32)
    twos = (y_high * exponent).round()
    size = _scaled_exponential((y_high * exponent - twos + (y - y_high) * exponent) * _LN2 + y * rest, twos)
    is_extreme = (x == 0.0) | (x.abs() == math.inf) | (y.abs() > 1e30) | (x != x)
    size = where(is_extreme, exponential(y * logarithm(x.abs())), size)
    signed = where(y.round() != y, math.nan, where((y * 0.5).round() * 2.0 != y, -size, size))
    return where((y == 0.0) | (x == 1.0), 1.0, where(x < 0.0, signed, size))
