"""Checks the device's ops, and the platform's tuned kernels, against float64 on the host."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from omni_core.errors import describe
from omni_core.testing.op_table import ODD_SIZES, OPS, ROUND_SIZES, Op
from omni_core.testing.subject import CheckFailure, Subject

# Errors are measured as a share of the largest expected value.
_FLOAT32_TOLERANCE = 2e-5  # enough for any order of summation, and too little for TF32
_HALF_PRECISION_EPSILONS = 4
_LARGEST_TF32_ERROR = 2e-3  # a float32 error below this suggests reduced precision, rather than a wrong kernel
_TF32_HINT = "turn reduced precision (TF32, HF32) off in `precision`"


@dataclass(frozen=True)
class _Case:
    """The inputs of one trial of an op.

    A copy to the device would lose an unusual layout. So the tensors are sent whole, and `view` is applied there.
    """

    layout: str
    tensors: list[Tensor]
    view: Callable[[Tensor], Tensor]


def check_op(name: str, subject: Subject) -> str:
    """An op of the table is right in each dtype and layout, and leaves its inputs as they were."""
    op = OPS[name]
    fix = f"the device's kernel for {name}"
    worst = 0.0
    for dtype in subject.dtypes:
        with subject.on_host():
            cases = list(_cases(subject, op, dtype))
            expected_results = [op.run(*[case.view(tensor.double()) for tensor in case.tensors]) for case in cases]
        for case, expected in zip(cases, expected_results, strict=True):
            where = f"in {dtype}, on {case.layout} inputs"
            on_device = [tensor.clone().to(subject.device) for tensor in case.tensors]
            try:
                result = op.run(*[case.view(tensor) for tensor in on_device]).cpu()
            except Exception as error:
                raise CheckFailure(f"{where}, it raises {describe(error)}", fix) from error
            inputs_after = [tensor.cpu() for tensor in on_device]
            with subject.on_host():
                worst = max(worst, _check_close(result, expected, dtype, where, fix, op.hint))
                if not all(map(torch.equal, inputs_after, case.tensors)):
                    raise CheckFailure(f"{where}, it overwrites an input", fix)
    return f"at most {worst:.0%} of the tolerance"


def _cases(subject: Subject, op: Op, dtype: torch.dtype) -> Iterator[_Case]:
    round_inputs = _random_inputs(subject, op, ROUND_SIZES, dtype)
    odd_inputs = _random_inputs(subject, op, ODD_SIZES, dtype)
    yield _Case("contiguous", round_inputs, view=lambda tensor: tensor)
    yield _Case("odd-sized", odd_inputs, view=lambda tensor: tensor)

    stored_backwards = [_reverse_axes(tensor).contiguous() for tensor in round_inputs]
    yield _Case("transposed", stored_backwards, view=_reverse_axes)

    interleaved = [torch.stack([-tensor, tensor], -1) for tensor in odd_inputs]
    yield _Case("sliced", interleaved, view=lambda tensor: tensor[..., 1])


def _random_inputs(subject: Subject, op: Op, sizes: dict[str, int], dtype: torch.dtype) -> list[Tensor]:
    return [subject.sample(*shape, seed=seed).to(dtype) for seed, shape in enumerate(op.input_shapes(sizes))]


def _reverse_axes(tensor: Tensor) -> Tensor:
    return tensor.permute(*reversed(range(tensor.dim())))


def _check_close(
    result: Tensor, expected: Tensor, dtype: torch.dtype, where: str, fix: str, hint: str | None = None
) -> float:
    """Fail unless a result is within rounding of the float64 one. Return the share of the tolerance that it uses."""
    if result.shape != expected.shape or result.dtype != dtype:
        raise CheckFailure(f"{where}, it gives {tuple(result.shape)} of {result.dtype}", fix)
    tolerance = _tolerance(dtype)
    largest_gap = (result.double() - expected).abs().max()
    error = (largest_gap / expected.abs().max()).item()
    if error <= tolerance:
        return error / tolerance
    if dtype == torch.float32 and error < _LARGEST_TF32_ERROR:
        fix = f"{hint or _TF32_HINT}, or else {fix}"
    raise CheckFailure(f"{where}, it is off by {error:.1e}, where rounding allows {tolerance:.0e}", fix)


def _tolerance(dtype: torch.dtype) -> float:
    if dtype == torch.float32:
        return _FLOAT32_TOLERANCE
    return _HALF_PRECISION_EPSILONS * torch.finfo(dtype).eps


def check_tuned_kernels(subject: Subject) -> None:
    """A small model gives the same results, and has the same state dict, after `tune` and after `untune`."""
    kernels = subject.platform.kernels()
    methods = {"`tune`": kernels.tune, "`untune`": kernels.untune}
    for dtype in subject.dtypes:
        with subject.on_host():
            model = _small_model(subject, dtype)
            x = subject.sample(3, 32, 5, 7).to(dtype)
            weights = deepcopy(model.state_dict())
            expected = deepcopy(model).double()(x.double())
        model.to(subject.device)
        for name, method in methods.items():
            method(model)
            result = model(x.to(subject.device)).cpu()
            _check_close(result, expected, dtype, where=f"in {dtype}, after {name}", fix=name)
            if not _has_weights(model, weights):
                fix = "keep the names, and the dense weights obtainable"
                raise CheckFailure(f"{name} changes the state dict", fix)


def _small_model(subject: Subject, dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 64, 1), nn.Flatten(2), nn.Linear(35, 64))
    model.requires_grad_(False).to(dtype)
    for seed, weight in enumerate(model.parameters()):
        weight.copy_(subject.sample(*weight.shape, seed=seed) / 8)
    return model


def _has_weights(model: nn.Module, expected: dict[str, Tensor]) -> bool:
    weights = model.state_dict()
    if list(weights) != list(expected):
        return False
    return all(torch.equal(weight.cpu(), expected[name]) for name, weight in weights.items())
