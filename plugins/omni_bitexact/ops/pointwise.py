"""The ops that treat each element alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_bitexact.arithmetic import basic, functions
from omni_bitexact.ops.table import DEFINITIONS, defines, is_inexact, like, single

Operand = Tensor | float
_MOST_FACTORS = 16  # up to this whole exponent, a power is a product


def apply(function: Callable[..., Tensor], *values: Any) -> Tensor:
    """Call a function of float32 on operands of any real dtype. A lone number may be on the host, as torch allows."""
    for value in values:
        is_plain = type(value) is Tensor and value.dtype is torch.float32 and value.dim()
        if not is_plain and isinstance(value, Tensor):
            break
    else:
        return function(*values)
    tensors = [value for value in values if isinstance(value, Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is not None:
        values = tuple(value.item() if _is_host_number(value) else value for value in values)
    dtype = torch.result_type(*values[:2]) if len(values) > 1 else tensors[0].dtype
    return like(function(*map(single, values)), dtype)


def _is_host_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


_UNARY = {
    **{
        name: getattr(functions, name)
        for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "silu"]
    },
    "sqrt": basic.sqrt,
    "rsqrt": basic.rsqrt,
    "reciprocal": lambda x: basic.divide(1.0, x),
    "log2": lambda x: basic.divide(functions.log(x), 0.6931471805599453),
    "log10": lambda x: basic.divide(functions.log(x), 2.302585092994046),
    "exp2": lambda x: functions.power(2.0, x),
    "tan": lambda x: basic.divide(functions.sin(x), functions.cos(x)),
}
DEFINITIONS.update({name: partial(apply, function) for name, function in _UNARY.items()})


@defines("add")
def add(a: Operand, b: Operand, alpha: float = 1) -> Any:
    if not (is_inexact(a) or is_inexact(b)):
        return NotImplemented
    return apply(basic.add, a, b if alpha == 1 else mul(b, alpha, is_float=True))


@defines("sub")
def sub(a: Operand, b: Operand, alpha: float = 1) -> Any:
    if not (is_inexact(a) or is_inexact(b)):
        return NotImplemented
    return apply(basic.subtract, a, b if alpha == 1 else mul(b, alpha, is_float=True))


@defines("rsub")
def rsub(a: Operand, b: Operand, alpha: float = 1) -> Any:
    return sub(b, a, alpha)


@defines("mul")
def mul(a: Any, b: Any, is_float: bool = False) -> Any:
    if not (is_float or is_inexact(a) or is_inexact(b)):
        return NotImplemented
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return a * b
    if _is_complex(a):
        return _complex_product(a, b)
    if _is_complex(b):
        return _complex_product(b, a)
    return apply(basic.multiply, a, b)


def _is_complex(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _complex_product(a: Tensor, b: Any) -> Tensor:
    """`a` is complex, and `b` may be."""
    a_real, a_imag = torch.view_as_real(a.resolve_conj()).float().unbind(-1)
    if not _is_complex(b):
        return as_complex(mul(a_real, b), mul(a_imag, b))
    b_real, b_imag = torch.view_as_real(b.resolve_conj()).float().unbind(-1)
    real = basic.subtract(basic.multiply(a_real, b_real), basic.multiply(a_imag, b_imag))
    return as_complex(real, basic.add(basic.multiply(a_real, b_imag), basic.multiply(a_imag, b_real)))


@defines("complex")
def as_complex(real: Tensor, imag: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(single(real), single(imag)), dim=-1))


@defines("polar")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return as_complex(mul(size, functions.cos(single(angle))), mul(size, functions.sin(single(angle))))


@defines("div", "true_divide")
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Any:
    if rounding_mode and not (is_inexact(a) or is_inexact(b)):
        return NotImplemented
    result = apply(basic.divide, a, b)
    return getattr(result, rounding_mode)() if rounding_mode else result


@defines("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Any:
    return div(a, b, "floor")


@defines("remainder")
def remainder(a: Operand, b: Operand) -> Any:
    whole = div(a, b, "floor")
    return whole if whole is NotImplemented else sub(a, mul(whole, b))


@defines("pow")
def power(x: Operand, y: Operand) -> Any:
    if not (is_inexact(x) or is_inexact(y)):
        return NotImplemented
    if isinstance(y, Tensor) or not isinstance(x, Tensor):
        return apply(functions.power, x, y)
    if abs(y) == 0.5:
        return apply(basic.sqrt if y > 0 else basic.rsqrt, x)
    if not (float(y).is_integer() and 1 <= abs(y) <= _MOST_FACTORS):
        return apply(functions.power, x, y)
    result = mul(x, x if abs(y) > 1 else 1.0, is_float=True)
    for _ in range(int(abs(y)) - 2):
        result = mul(result, x)
    return result if y > 0 else div(1.0, result)


@defines("copysign")
def copysign(size: Tensor, sign: Tensor) -> Tensor:
    """A zero counts as positive, since its sign is not defined."""
    return torch.where(basic.flush(single(sign)) < 0, -size.abs(), size.abs())


@defines("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return apply(functions.gelu_by_tanh if approximate == "tanh" else functions.gelu, x)


@defines("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    stretched = mul(x, beta)
    return torch.where(stretched > threshold, x, div(apply(functions.log1p, apply(functions.exp, stretched)), beta))


@defines("mish")
def mish(x: Tensor) -> Tensor:
    return apply(lambda values: basic.multiply(values, functions.tanh(softplus(values))), x)


@defines("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return -softplus(-x), x.new_empty(0)


@defines("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, mul(x, negative_slope))


@defines("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return mul(torch.where(x > 0, x, mul(apply(functions.expm1, mul(x, input_scale)), alpha)), scale)


@defines("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return mul(values, apply(functions.sigmoid, gates))


@defines("addcmul")
def addcmul(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return add(x, mul(a, b, is_float=True), value)


@defines("addcdiv")
def addcdiv(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return add(x, div(a, b), value)


@defines("lerp")
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return add(start, mul(sub(end, start), weight))


@defines("round")
def round_to_digits(x: Tensor, decimals: int = 0) -> Any:
    if not decimals:
        return NotImplemented
    factor = math.prod([10.0 if decimals > 0 else 0.1] * abs(decimals))
    return div(mul(x, factor).round(), factor)
