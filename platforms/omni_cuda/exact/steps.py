"""The steps of the defined arithmetic that several kernels take."""

import numpy as np
import triton
import triton.language as tl

# Of every launch. Triton would fuse a product with a sum, which rounds once where the definition rounds twice.
UNFUSED = {"enable_fp_fusion": False}
PRODUCT_BITS = tl.constexpr(20)
SUM_BITS = tl.constexpr(30)
INFINITY_BITS = tl.constexpr(0x7F800000)


def bits_of(number: float) -> int:
    """A number as the int32 of its float32, which is how a kernel takes one whatever its size."""
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def flush(x):
    """Turn a value below 2**-125 into zero."""
    return tl.where(tl.abs(x) < 2.350988701644575e-38, 0.0, x)


@triton.jit
def nearest_whole(x):
    """Round to a whole number, with ties to even. From 2**23 on, every float32 is one."""
    rounder = tl.where(x < 0, -8388608.0, 8388608.0)
    return tl.where(tl.abs(x) < 8388608.0, x + rounder - rounder, x)


@triton.jit
def power_of_two(exponent):
    return as_float((exponent + 127) << 23)


@triton.jit
def magnitude(x):
    """Bits that compare as the sizes of the values do, with NaN above infinity."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_and_unit(largest, BITS: tl.constexpr):
    """For a row with this largest `magnitude`: the factor that makes it whole numbers, and what 1 then stands for."""
    exponent = tl.minimum(tl.maximum((largest >> 23) - 126, -90), 128)
    return power_of_two(-exponent + BITS), tl.where(
        largest < INFINITY_BITS, power_of_two(exponent - BITS), float("nan")
    )


@triton.jit
def whole(x, scale):
    """The int32 that a product takes. Adding 1.5 * 2**23 rounds a value, and leaves it in the low bits."""
    rounded = (x.to(tl.float32) * scale + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    if x.dtype == tl.float32:  # a value of half precision has too few bits to round up to 2**20
        rounded = tl.minimum(tl.maximum(rounded, 1 - 2**20), 2**20 - 1)
    return rounded


@triton.jit
def digits(number):
    """A `whole` in base 128. The high digit is from -64 to 64, and the others to 63, so any two add up within int8."""
    shifted = number + (64 + 64 * 128)
    return (shifted >> 14).to(tl.int8), (((shifted >> 7) & 127) - 64).to(tl.int8), ((shifted & 127) - 64).to(tl.int8)


@triton.jit
def scaled(total, a_unit, b_unit):
    """An exact dot product in float32. In this order, neither product rounds unless the result is tiny or infinite."""
    is_a_smaller = a_unit < b_unit
    return flush(total.to(tl.float32) * tl.where(is_a_smaller, a_unit, b_unit) * tl.where(is_a_smaller, b_unit, a_unit))
