"""Checks that views share their tensor's memory, that copies do not, and that ops in place write where they should.

Caches, samplers and offloading all depend on that. A backend that keeps tensors as immutable values has to imitate it.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.errors import describe
from omni_core.testing.subject import CheckFailure, Subject

# Each program is one statement about two matrices, x and y. Afterwards both, and what it returns, must be the host's.
Program = Callable[[Tensor, Tensor], object]


def _rows(x: Tensor) -> Tensor:
    return torch.tensor([4, 1], device=x.device)


def _read_after_write(view: Tensor, x: Tensor) -> Tensor:
    x.add_(1)
    return view


PROGRAMS: dict[str, dict[str, Program]] = {
    "aliasing: writes through views": {
        "x[1:3].add_(1)": lambda x, y: x[1:3].add_(1),
        "x[2].zero_()": lambda x, y: x[2].zero_(),
        "x.view(-1).mul_(2)": lambda x, y: x.view(-1).mul_(2),
        "x.t()[0].fill_(3)": lambda x, y: x.t()[0].fill_(3),
        "x[:2].view(4, 4).copy_(y[:4, :4])": lambda x, y: x[:2].view(4, 4).copy_(y[:4, :4]),
        "x.chunk(2, 1)[1].neg_()": lambda x, y: x.chunk(2, 1)[1].neg_(),
        "x.detach().copy_(y)": lambda x, y: x.detach().copy_(y),
    },
    "aliasing: views see later writes": {
        "v = x[1:3]; x.add_(1)": lambda x, y: _read_after_write(x[1:3], x),
        "v = x.view(-1); x.add_(1)": lambda x, y: _read_after_write(x.view(-1), x),
        "v = x.t(); x.add_(1)": lambda x, y: _read_after_write(x.t(), x),
    },
    "aliasing: copies are independent": {
        "v = x.clone(); x.add_(1)": lambda x, y: _read_after_write(x.clone(), x),
        "v = x.t().contiguous(); x.add_(1)": lambda x, y: _read_after_write(x.t().contiguous(), x),
        "v = x[rows]; x.add_(1)": lambda x, y: _read_after_write(x[_rows(x)], x),
        "v = x.to(x.device, copy=True); x.add_(1)": lambda x, y: _read_after_write(x.to(x.device, copy=True), x),
        "y.copy_(x); x.add_(1)": lambda x, y: _read_after_write(y.copy_(x), x),
        "x.type_as(rows)": lambda x, y: x.type_as(_rows(x)),
    },
    "in place: arithmetic": {
        "x += y": lambda x, y: x.__iadd__(y),
        "x.mul_(x)": lambda x, y: x.mul_(x),
        "x.sub_(y, alpha=2).div_(4)": lambda x, y: x.sub_(y, alpha=2).div_(4),
        "x.clamp_(-1, 1)": lambda x, y: x.clamp_(-1, 1),
        "F.relu(x, inplace=True)": lambda x, y: F.relu(x, inplace=True),
        "x.masked_fill_(y > 0, 0)": lambda x, y: x.masked_fill_(y > 0, 0),
    },
    "in place: indexing": {
        "x[1:3] = y[:2]": lambda x, y: x.__setitem__(slice(1, 3), y[:2]),
        "x[:, ::2] = 0": lambda x, y: x.__setitem__((slice(None), slice(None, None, 2)), 0),
        "x[rows] = y[:2]": lambda x, y: x.__setitem__(_rows(x), y[:2]),
        "x[y > 0] = 0": lambda x, y: x.__setitem__(y > 0, 0),
        "x.index_copy_(0, rows, y[:2])": lambda x, y: x.index_copy_(0, _rows(x), y[:2]),
        "x.index_add_(0, rows, y[:2])": lambda x, y: x.index_add_(0, _rows(x), y[:2]),
    },
}


def check_program(name: str, subject: Subject) -> None:
    """Each program of a group leaves its tensors as it does on the host. The failure lists all that do not."""
    problems = []
    first_error = None
    for source, program in PROGRAMS[name].items():
        with subject.on_host():
            originals = [(subject.sample(6, 8, seed=seed) * 8).round() for seed in (0, 1)]  # whole, so all is exact
            expected = _run(program, [tensor.clone() for tensor in originals])
        try:
            actual = _run(program, [tensor.clone().to(subject.device) for tensor in originals])
        except Exception as error:
            first_error = first_error or error
            problems.append(f"`{source}` raises {describe(error)}")
            continue
        wrong = [label for label, tensor in expected.items() if actual.get(label) != tensor]
        if wrong:
            problems.append(f"after `{source}`, {wrong[0]} is not as on the host")
    if problems:
        raise CheckFailure("; ".join(problems), fix="the backend's views and its ops in place") from first_error


def _run(program: Program, tensors: list[Tensor]) -> dict[str, object]:
    """The dtype and values of each matrix, and of the result, after a program."""
    x, y = tensors
    outcome = {"x": x, "y": y, "the result": program(x, y)}
    return {label: (value.dtype, value.cpu().tolist()) for label, value in outcome.items() if isinstance(value, Tensor)}
