"""Limits the time that the host spends on whole ops. At the size of a video model, one run of them would take days."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from omni_parity.ops.backend import plain_torch
from omni_parity.ops.checks.sample_rules import host_work
from omni_parity.ops.op_call import OpCall

LEAST_SECONDS = 300.0  # of an allowance


class HostAllowance:
    """The time that the host may spend on faulty ops in one run. Once an op does not fit, no later one is admitted."""

    def __init__(self, seconds: float = LEAST_SECONDS) -> None:
        self._seconds_left = seconds
        self.is_spent = False

    def admits(self, call: OpCall) -> bool:
        """Whether the host has the time to compute the whole call."""
        if host_work(call) / _multiplications_per_second() > self._seconds_left:
            self.is_spent = True
        return not self.is_spent

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds_left -= time.perf_counter() - started


@cache
def _multiplications_per_second() -> float:
    side = 512
    seconds = []
    with plain_torch():
        matrix = torch.ones(side, side)
        for _ in range(3):
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            seconds.append(time.perf_counter() - started)
    return side**3 / min(seconds)
