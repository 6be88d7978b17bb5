"""Holds a run's tensors within a size budget, and drops the least useful when they do not fit."""

import hashlib
import heapq
import math

import torch

# Tensors of the lowest priority are dropped first. Those of steps and passes have a `thinning_priority`, below these.
ESSENTIAL = 300  # the request's pictures and the output, which are never dropped
NOISE = 200
SKETCHES = 100
ARGUMENT_SKETCHES = 99


def thinning_priority(index: int) -> int:
    """A priority for item `index` of a series, such that a small budget keeps items that are evenly spaced.

    Odd items are dropped first, then every other one of the rest, and so on. Item 0 is dropped last.
    """
    if index == 0:
        return 64
    lowest_set_bit = index & -index
    return lowest_set_bit.bit_length()


def digest_of(tensor: torch.Tensor) -> str:
    """A checksum of the dtype, shape and bytes of a contiguous tensor on the host."""
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


class TensorStore:
    """Tensors by their digests, so that equal tensors take room only once."""

    def __init__(self, budget: float = math.inf, tensors: dict[str, torch.Tensor] | None = None) -> None:
        """`budget` is in bytes. `tensors` are those of a file, which the budget does not cover."""
        self.tensors = tensors or {}
        self.bytes_offered = 0  # the size that it would have with no budget
        self._free_bytes = budget
        self._priorities: dict[str, int] = {}
        self._drop_order: list[tuple[int, int, str]] = []  # a heap; within a priority, the largest goes first

    def add(self, tensor: torch.Tensor, priority: int) -> str:
        """Keep a contiguous tensor on the host for as long as it fits, and return its digest."""
        digest = digest_of(tensor)
        if digest not in self.tensors:
            self.tensors[digest] = tensor
            self._free_bytes -= tensor.nbytes
            self.bytes_offered += tensor.nbytes
        if priority > self._priorities.get(digest, -1):
            self._priorities[digest] = priority
            heapq.heappush(self._drop_order, (priority, -tensor.nbytes, digest))
        while self._free_bytes < 0 and self.drop_one() is not None:
            pass
        return digest

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def drop_one(self) -> int | None:
        """Drop the least useful tensor, and return its size. Return None if all that are left are essential."""
        while self._drop_order and self._drop_order[0][0] < ESSENTIAL:
            priority, _, digest = heapq.heappop(self._drop_order)
            if self._priorities.get(digest) == priority:  # if not, it was added again with a higher one
                del self._priorities[digest]
                size = self.tensors.pop(digest).nbytes
                self._free_bytes += size
                return size
        return None
