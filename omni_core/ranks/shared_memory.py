"""Collectives through shared memory, for ranks on one machine's CPU.

gloo hands each call to threads of its own, which must wait for a core that a rank is using. That takes about a
millisecond, and a language model makes two calls in each layer.
"""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle
from typing import Self

import torch
from torch import Tensor

from omni_core.ranks.group import Ranks

_SLOT_BYTES = 2**22  # a larger tensor goes in pieces


class SharedMemory:
    """Each rank writes into its own slot, waits for the others, and reads them all.

    Two sets of slots take turns, so that a rank may write its next piece while another is still reading.
    """

    def __init__(self, ranks: Ranks, memory: mmap.mmap) -> None:
        self._ranks = ranks
        self._slots = cycle(torch.frombuffer(memory, dtype=torch.uint8).view(2, ranks.count, _SLOT_BYTES).unbind())

    @classmethod
    def open(cls, ranks: Ranks) -> Self | None:
        """Every rank must call this. It returns None unless all can map the leader's memory, which needs Linux."""
        size = 2 * ranks.count * _SLOT_BYTES
        name = f"omni-{secrets.token_hex(16)}"
        path = memory = None
        with ExitStack() as cleanup:
            if ranks.index == 0 and hasattr(os, "memfd_create"):
                descriptor = os.memfd_create(name)  # it has no name on disk, so nothing outlives a killed rank
                cleanup.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            path, name = ranks.exchange("the shared memory's name", (path, name))[0]
            with suppress(OSError):
                if path and name in os.readlink(path):  # on another machine, the path is some other file
                    with open(path, "r+b") as file:
                        memory = mmap.mmap(file.fileno(), size)
            is_shared = all(ranks.exchange("mapping the shared memory", memory is not None))
        return cls(ranks, memory) if memory is not None and is_shared else None

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.new_empty(x.shape)
        for place, of_ranks in self._pieces(x):
            torch.sum(of_ranks, 0, out=total.view(-1)[place])
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self._ranks.count, *x.shape))
        for place, of_ranks in self._pieces(x):
            gathered.view(self._ranks.count, -1)[:, place] = of_ranks
        return gathered

    def _pieces(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each piece's place in the flattened tensor, and every rank's values of it."""
        values = x.reshape(-1)
        length = _SLOT_BYTES // x.element_size()
        for start in range(0, len(values), length):
            piece = values[start : start + length]
            of_ranks = next(self._slots).view(x.dtype)[:, : len(piece)]
            of_ranks[self._ranks.index] = piece
            self._ranks.exchange(f"a collective of {len(values)} values", None)
            yield slice(start, start + length), of_ranks
