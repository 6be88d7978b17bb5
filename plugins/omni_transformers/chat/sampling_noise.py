"""The exponential noise from which tokens are sampled: each reply's own, and that of a batch on the device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from math import ceil

import numpy as np
import torch
from torch import Tensor

from omni_core import NoiseSource, RunnerSpec
from omni_core.sdk import PortableNoise, usable_cores
from omni_transformers.transfers import Transfers

_MAX_DRAWING_THREADS = 8


class ReplyNoise:
    """The noise for one reply's next token. It is kept until that token is added, so a retried step draws no more."""

    def __init__(self, source: NoiseSource, show_to_probes: Callable[[Tensor], Tensor]) -> None:
        self.source = source
        self.show_to_probes = show_to_probes
        self.use_up()

    def use_up(self) -> None:
        self.drawing: Future[Tensor] | None = None
        self.values: Tensor | None = None
        self.keys: tuple[int, int] | None = None  # they stand for the values of the portable stream
        self.shown: Tensor | None = None  # what the probes returned


class BatchNoise:
    """Brings the noise of many replies together on the device."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int) -> None:
        self._transfers = transfers
        self._num_logits = num_logits
        self._has_probes = bool(spec.probes)
        self._has_idle_cores = not spec.platform.is_host

    def draw_ahead(self, noises: list[ReplyNoise]) -> None:
        """Let other threads draw the host's noise, which takes milliseconds for each reply, while the device works."""
        if not self._has_idle_cores:
            return
        for noise in noises:
            if noise.source.name == "host" and noise.drawing is None:
                noise.drawing = _drawing_threads().submit(noise.source.exponential, self._num_logits)

    def take(self, noises: list[ReplyNoise]) -> Tensor:
        """Return a row for each reply. Either all of them use the portable stream, or none does."""
        is_portable = isinstance(noises[0].source, PortableNoise)
        rows = self._portable_rows(noises) if is_portable else self._whole_rows(noises)
        if not self._has_probes:
            return rows
        shown = []
        for noise, row in zip(noises, rows, strict=True):
            if noise.shown is None:
                noise.shown = noise.show_to_probes(row)
            shown.append(noise.shown)
        return torch.stack(shown)

    def _whole_rows(self, noises: list[ReplyNoise]) -> Tensor:
        """A value for each token of the vocabulary, as `torch.multinomial` draws them."""
        rows = []
        for noise in noises:
            if noise.values is None:
                noise.values = noise.drawing.result() if noise.drawing else noise.source.exponential(self._num_logits)
            rows.append(noise.values)
        if all(row.is_cpu for row in rows):
            return self._transfers.upload(torch.stack(rows))
        return torch.stack([self._transfers.upload(row) for row in rows])

    def _portable_rows(self, noises: list[ReplyNoise]) -> Tensor:
        """A value for each block of the vocabulary, and then one for each token of a block."""
        for noise in noises:
            assert isinstance(noise.source, PortableNoise)
            noise.keys = noise.keys or noise.source.next_keys()
        keys = self._transfers.upload(np.array([noise.keys for noise in noises], dtype=np.int64))
        block_size = PortableNoise.tokens_per_block
        return -PortableNoise.uniform_rows(keys, ceil(self._num_logits / block_size) + block_size).log()


@cache
def _drawing_threads() -> ThreadPoolExecutor:
    """The threads that all runners of the process share. One core is left for the thread that drives the device."""
    num_threads = min(max(usable_cores() - 1, 1), _MAX_DRAWING_THREADS)
    return ThreadPoolExecutor(num_threads, thread_name_prefix="omni-noise")
