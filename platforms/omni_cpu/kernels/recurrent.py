"""Recurrent and short convolution layers, by `csrc/recurrent.c`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core import RecurrentKernels, StateSlots
from omni_core.sdk import NativeOp
from omni_cpu.kernels import compiler

_MAX_WIDTH = 16  # as in recurrent.c
_MAX_KEY_SIZE = 256


class NativeRecurrence(RecurrentKernels):
    """The C code checks nothing, so a size that it cannot take is refused here, which fails the start-up trial."""

    name = "recurrent layers in C"

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, slots: StateSlots) -> Tensor:
        if weight.shape[1] > _MAX_WIDTH:
            raise NotImplementedError(f"a convolution is wider than {_MAX_WIDTH}")
        return _Convolve()(x.float().contiguous(), weight.float().contiguous(), states, *_columns(slots))

    def recur(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        if key.shape[2] > _MAX_KEY_SIZE:
            raise NotImplementedError(f"a key is longer than {_MAX_KEY_SIZE}")
        inputs = [None if each is None else each.contiguous() for each in (query, key, value, decay.exp(), beta)]
        return _Recur()(*inputs, states, *_columns(slots))


class _Convolve(NativeOp):
    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        x, weight, states, *columns = args
        out = torch.empty_like(x) if out is None else out
        function = compiler.library("recurrent.c").convolve
        return partial(compiler.call, function, _row(columns, states), x, weight, states, out, *weight.shape), out


class _Recur(NativeOp):
    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        query, key, value, factors, beta, states, *columns = args
        out = torch.empty_like(value) if out is None else out
        addresses = [0 if each is None else each.data_ptr() for each in (query, key, value, factors, beta, states, out)]
        inputs = torch.tensor([*addresses, value.shape[1], *key.shape[1:], value.shape[2], factors.shape[2]])
        return partial(compiler.call, compiler.library("recurrent.c").recur, _row(columns, states), inputs), out


def _columns(slots: StateSlots) -> list[Tensor]:
    return [column.contiguous() for column in (slots.sources, slots.lengths, slots.targets)]


def _row(columns: list[Tensor], states: Tensor) -> Tensor:
    """A `struct row`."""
    return torch.tensor([*(column.data_ptr() for column in columns), len(columns[0]), len(states) - 1])
