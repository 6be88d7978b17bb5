"""The definition in plain Python. A finite value is an exact fraction of unbounded integers until it is rounded."""

import math
import operator
import struct
from fractions import Fraction

import torch
from torch import fx

TINY = 2.0**-125


def rounded(value):
    """The nearest float32, with ties to even."""
    if not math.isfinite(value) or value == 0:
        return float(value)
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    unit = Fraction(2) ** (max(exponent, -126) - 23)
    size = round(size / unit) * unit
    return math.copysign(math.inf if size >= 2**128 else float(size), 1 if value > 0 else -1)


def flush(value):
    return 0.0 if abs(value) < TINY else value


def _exactly(operation):
    def compute(a, b):
        if isinstance(a, int):
            return (operation(a, b) + 2**31) % 2**32 - 2**31
        if operation is operator.truediv and b == 0:
            return math.nan if a == 0 or a != a else math.copysign(math.inf, a)
        if not (math.isfinite(a) and math.isfinite(b)):
            return operation(a, b)
        return rounded(operation(Fraction(a), Fraction(b)))

    return compute


def _root(value):
    if not 0 < value < math.inf:
        return math.nan if value < 0 else value
    scaled = Fraction(value) * 4**200
    whole = math.isqrt(int(scaled))
    return rounded(Fraction(2 * whole + (whole**2 != scaled), 2**201))


def _view(value, dtype):
    return struct.unpack(
        "<i" if dtype is torch.int32 else "<f", struct.pack("<f" if dtype is torch.int32 else "<i", value)
    )[0]


_STEPS = {
    **{name: _exactly(getattr(operator, name)) for name in ("add", "sub", "mul", "truediv", "lshift")},
    **{name: getattr(operator, name) for name in ("and_", "or_", "rshift", "lt", "gt", "eq", "ne", "neg", "abs")},
    "where": lambda condition, a, b: a if condition else b,
    "round": lambda value: float(round(value)) if math.isfinite(value) else value,
    "int": int,
    "float": rounded,
    "sqrt": _root,
    "view": _view,
}


def elementwise(op, *values):
    """Follow the steps of an elementwise op, with none of torch's arithmetic."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs = [graph.placeholder(f"x{index}") for index in range(len(values))]
    result = op.__wrapped__(*(fx.Proxy(node, tracer) for node in inputs)).node
    known = dict(zip(inputs, map(flush, values), strict=True))
    for node in list(graph.nodes)[len(inputs) :]:
        arguments = [known[each] if isinstance(each, fx.Node) else each for each in node.args]
        arguments = [rounded(each) if isinstance(each, float) else each for each in arguments]
        known[node] = _STEPS[getattr(node.target, "__name__", node.target)](*arguments)
    return flush(known[result])


def _fixed_point(values, bits):
    largest = max(map(abs, values))
    exponent = max(math.frexp(largest)[1], -90) if largest else -90
    unit = Fraction(2) ** (exponent - bits)
    return [round(Fraction(value) / unit) for value in values], unit


def total(values):
    if not all(map(math.isfinite, values)):
        return sum(value for value in values if not math.isfinite(value))
    integers, unit = _fixed_point(values, 30)
    return flush(rounded(Fraction(rounded(sum(integers))) * unit))


def dot(a, b, whole_a=None):
    """`whole_a` has all the values that share a unit with `a`, if there are more, as in a convolution."""
    if not all(map(math.isfinite, [*(whole_a or a), *b])):
        return math.nan
    a_integers, a_unit = _fixed_point([*a, *(whole_a or ())], 20)
    b_integers, b_unit = _fixed_point(b, 20)
    limit = 2**20 - 1
    pairs = zip(a_integers, b_integers, strict=False)
    exact = sum(max(min(x, limit), -limit) * max(min(y, limit), -limit) for x, y in pairs)
    return flush(rounded(Fraction(rounded(exact)) * a_unit * b_unit))
