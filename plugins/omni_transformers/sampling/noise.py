"""The exponential noise from which tokens are sampled: each sequence's own, and the host's on its way to a device."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import numpy as np
import torch
from torch import Tensor

from omni_core import NoiseSource, Platform
from omni_core.sdk import PortableNoise, usable_cores

_MAX_DRAWING_THREADS = 8
_NUM_BUFFERS = 3  # two steps may be on the device, while the noise for a third is drawn


class Draw:
    """A value for each token of the vocabulary, as `torch.multinomial` draws them. Any thread may ask first."""

    def __init__(self, source: NoiseSource, previous: "Draw | None") -> None:
        self.source = source
        self._previous = previous  # it must be drawn first, as both come from one stream
        self._values: Tensor | None = None
        self._lock = threading.Lock()

    def values(self, num_logits: int) -> Tensor:
        with self._lock:
            if self._values is None:
                if self._previous:
                    self._previous.values(num_logits)
                    self._previous = None
                self._values = self.source.exponential(num_logits)
            return self._values


class SamplingNoise:
    """The noise for one sequence's next tokens. It is kept until its token is added, so a retried step draws no more.

    An `offset` counts tokens from the next one that the sequence will get.
    """

    def __init__(self, source: NoiseSource, run_probes: Callable[[Tensor], Tensor], has_blocks: bool = True) -> None:
        """Without `has_blocks`, even the portable stream draws a value for each token."""
        self.source = source
        self.is_by_block = has_blocks and isinstance(source, PortableNoise)
        self._run_probes = run_probes
        self._probed: Tensor | None = None
        self._upcoming: list = []  # of draws, or of their keys if it samples by block

    def keys(self, offset: int) -> tuple[int, int]:
        """The keys that stand for the portable stream's values."""
        if offset == len(self._upcoming):
            self._upcoming.append(self.source.next_keys())  # type: ignore[attr-defined]
        return self._upcoming[offset]

    def draw(self, offset: int) -> Draw:
        """The draw for a token, whose values are made when they are first asked for."""
        if offset == len(self._upcoming):
            self._upcoming.append(Draw(self.source, self._upcoming[-1] if offset else None))
        return self._upcoming[offset]

    def after_probes(self, values: Tensor) -> Tensor:
        """Show the next token's noise to the probes, once, and return the values to use."""
        if self._probed is None:
            self._probed = self._run_probes(values)
        return self._probed

    def consume(self) -> None:
        """Drop the noise of the token that has been added."""
        del self._upcoming[:1]
        self._probed = None


class HostNoiseBuffers:
    """Pinned memory into which other threads draw the host's noise, while the device works on the step before."""

    def __init__(self, platform: Platform, num_logits: int) -> None:
        self._platform = platform
        self._num_logits = num_logits
        self._buffers = deque(torch.empty(0) for _ in range(_NUM_BUFFERS))  # the first is being filled
        self._draws: list[Draw] = []
        self._tasks: list[Future[None]] = []

    def start(self, draws: list[Draw]) -> None:
        """Begin to fill a row for each draw, unless that has been begun already."""
        if draws == self._draws:
            return
        wait(self._tasks)
        if len(self._buffers[0]) < len(draws):
            num_rows = 1 << (len(draws) - 1).bit_length()
            self._buffers[0] = self._platform.pin(torch.empty((num_rows, self._num_logits), dtype=torch.float32))
        rows = zip(draws, self._buffers[0].numpy(), strict=False)
        self._tasks = [_drawing_threads().submit(_fill, draw, row) for draw, row in rows]
        self._draws = draws

    def take(self, draws: list[Draw]) -> Tensor:
        """Return a row for each draw. The rows stay as they are until this has been called twice more."""
        self.start(draws)
        tasks = self._tasks
        self._draws = []
        for task in tasks:
            task.result()
        self._buffers.rotate(-1)
        return self._buffers[-1][: len(draws)]


def _fill(draw: Draw, row: np.ndarray) -> None:
    row[:] = draw.values(len(row)).numpy()


@cache
def _drawing_threads() -> ThreadPoolExecutor:
    """The threads that all runners of the process share. One core is left for the thread that drives the device."""
    num_threads = min(max(usable_cores() - 1, 1), _MAX_DRAWING_THREADS)
    return ThreadPoolExecutor(num_threads, thread_name_prefix="omni-noise")
