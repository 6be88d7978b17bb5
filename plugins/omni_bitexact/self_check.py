"""Holds a device to known answers at start-up, and chooses the fastest choice that give them."""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_bitexact.arithmetic import basic, functions, products, sums
from omni_bitexact.arithmetic.kernel_choice import IntegerProduct, KernelChoice, current
from omni_bitexact.mode import exact_arithmetic, using_kernels
from omni_bitexact.ops import layers
from omni_core import Platform, SetupError
from omni_core.sdk import ExactKernels, TrialError, record_fast_path, trial_failure, try_fast_path

_EDGES = [0.0, 1e-40, -2e-38, 3e-38, 1e-20, 1.0, -3.0, 1e20, -3e38, math.inf]
Primitive = Callable[[torch.device], Tensor]


def _values(device: torch.device, *shape: int, salt: int = 0) -> Tensor:
    return basic.sample_values(math.prod(shape), salt).view(shape).to(device)


def _on_edges(function: Callable[..., Tensor]) -> Primitive:
    def compute(device: torch.device) -> Tensor:
        values = torch.cat([_values(device, 54), torch.tensor(_EDGES).to(device)])
        return function(values[:, None], values[None])

    return compute


def _matmul(device: torch.device) -> Tensor:
    """Its sums are as long and as large as the choice allow, which an inexact accumulator cannot hold."""
    a, b = ((_values(device, 1, count, 8200, salt=count).abs() * 2.0**-10 + 0.75) for count in (6, 8))
    mixed = products.matmul(_values(device, 2, 3, 70), _values(device, 2, 13, 70, salt=1))
    return torch.cat([products.matmul(a, b).flatten(), mixed.flatten()])


def _convolutions(device: torch.device) -> Tensor:
    """The second has the usual 3x3 filters, for which a platform may have a kernel apart."""
    odd = products.convolution(_values(device, 2, 3, 7, 20), _values(device, 5, 3, 3, 2), [2, 1], [1, 2])
    usual = products.convolution(_values(device, 1, 32, 10, 12), _values(device, 7, 32, 3, 3), [1, 1], [1, 1])
    return torch.cat([odd.flatten(), usual.flatten()])


def _products_of_few_rows(device: torch.device) -> Tensor:
    """A platform may have kernels apart for one row, for a few, and for weights in half precision."""
    rows, weight = _values(device, 1, 40, 256), _values(device, 1, 6, 256, salt=1)
    weights = (weight, weight.half(), weight.bfloat16())
    return torch.cat([products.matmul(rows[:, :count], each)[0] for count in (1, 3, 40) for each in weights])


def _statistics(device: torch.device) -> Tensor:
    x = _values(device, 3, 4200)
    return torch.cat([*sums.row_statistics(x, 1e-5), *sums.row_statistics(x[:, :50], 1e-6, is_centered=False)])


def _attention(device: torch.device) -> Tensor:
    query, key, value = (_values(device, 1, heads, 70, 24, salt=heads) for heads in (4, 2, 2))
    mask = _values(device, 70, 70) > -1
    options: dict = {"scale": 2.0**-13, "enable_gqa": True}
    causal = layers.attention(query, key, value.flip(2), is_causal=True, **options)
    return torch.cat([causal, layers.attention(query, key, value, mask, **options)])


def _torchs_functions(device: torch.device) -> Tensor:
    """A backend that is a torch mode may compute a whole function before its ops can reach their definitions."""
    x = _values(device, 1, 2, 6, 6)
    with exact_arithmetic(current.choice):
        results = [
            torch.einsum("abij,abkj->abik", x, x),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.layer_norm(x, [6]).softmax(-1),
            torch.arange(0, 9, 0.37, device=device).sin(),
            torch.randn(64, generator=torch.Generator().manual_seed(0)).to(device),
        ]
    return torch.cat([result.flatten() for result in results])


# Each primitive, with the start of the SHA-256 of its answer.
_KNOWN_ANSWERS: dict[str, tuple[Primitive, str]] = {
    "addition": (_on_edges(basic.add), "27a3aa295646aea0"),
    "multiplication": (_on_edges(basic.multiply), "4991e9c49996a456"),
    "division": (_on_edges(basic.divide), "c9eb75265a90ec2b"),
    "square root": (_on_edges(lambda x, _: basic.sqrt(x)), "0727a0dcb7e9f05d"),
    "exp": (_on_edges(lambda x, _: functions.exp(x)), "2657e9a034e7a290"),
    "log": (_on_edges(lambda x, _: functions.log(x)), "5bad893701a39a55"),
    "sine": (_on_edges(lambda x, _: functions.sin(x)), "eb5d927ce492e572"),
    "round_rows": (lambda device: torch.cat(products.round_rows(_values(device, 5, 99)), dim=1), "49d3ea7d2232d408"),
    "sum_rows": (lambda device: sums.row_sum(_values(device, 5, 999)), "86499505cfe439c5"),
    "matmul": (_matmul, "1942986326ff7421"),
    "convolution": (_convolutions, "1d3de2ea4d175af2"),
    "way of calling torch's functions": (_torchs_functions, "2c4f30f0a7fc3917"),
}
# The same for what the portable code builds from those, and a platform may compute in another way.
_FUSED_ANSWERS: dict[str, tuple[Primitive, str]] = {
    "few rows": (_products_of_few_rows, "d974bf2503c1faba"),
    "row_statistics": (_statistics, "186d26ba9167c354"),
    "attention": (_attention, "3774968a11ae72a6"),
}
# The answers that each method of `ExactKernels` must give.
_TRIALS = {
    "matmul": ["matmul", "few rows"],
    **{method: [method] for method in ("convolution", "round_rows", "sum_rows", "row_statistics", "attention")},
}


def choose_kernels(platform: Platform, index: int, uses_kernels: bool) -> KernelChoice:
    """Raise `SetupError` if the device has no way to the defined bits."""
    device = platform.device(index)
    kernels = platform.kernels().exact_kernels() if uses_kernels else None
    choice = KernelChoice(device.type, kernels=kernels or ExactKernels())
    choice.integer_product = _choose_integer_product(choice, device, platform)
    for name in _KNOWN_ANSWERS:
        failure = name != "matmul" and _failure(name, choice, device)
        if failure:
            raise SetupError(f"{platform.name} cannot keep bit_exact's promise, because of its {name}: {failure}")

    for method, names in _TRIALS.items():
        trial = partial(_check_answers, names, replace(choice, trusted={method}), device)
        if _has(choice.kernels, method) and try_fast_path(f"exact {method}", trial):
            choice.trusted.add(method)
    if _has(choice.kernels, "elementwise"):  # each fused function has a trial of its own when it is built
        choice.trusted.add("elementwise")
    return choice


def _choose_integer_product(choice: KernelChoice, device: torch.device, platform: Platform) -> IntegerProduct:
    candidates: list[IntegerProduct] = ["float64", "float32"]
    if _has(choice.kernels, "int8_matmul"):
        candidates.insert(1, "int8")
    for product in candidates:
        failure = _failure("matmul", replace(choice, integer_product=product), device)
        level = logging.WARNING if product == "int8" else logging.INFO  # many devices have no float64
        record_fast_path(f"exact products in {product}", failure, level)
        if failure is None:
            return product
    raise SetupError(f"{platform.name} cannot keep bit_exact's promise, because of its matmul of integers: {failure}")


def _has(kernels: ExactKernels, method: str) -> bool:
    return getattr(type(kernels), method) is not getattr(ExactKernels, method)


def _failure(name: str, choice: KernelChoice, device: torch.device) -> str | None:
    return trial_failure(partial(_check_answers, [name], choice, device))


def _check_answers(names: list[str], choice: KernelChoice, device: torch.device) -> None:
    for name in names:
        primitive, expected = (_KNOWN_ANSWERS | _FUSED_ANSWERS)[name]
        with using_kernels(choice):
            if answer_hash(primitive(device)) != expected:
                raise TrialError("it does not give the known answer")


def answer_hash(answer: Tensor) -> str:
    values = answer.cpu().numpy().copy()
    values[values != values] = 0.5  # the bits of a NaN are not defined
    return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:16]
