"""Device graphs, with the interface and the rules of CUDA's.

1. A graph holds addresses, and keeps no tensor alive. If one that it uses has been freed, its launch loses the device.
2. Tensors that are made during a capture come from a pool, which other graphs may share. A pool ends with its last
   graph, and a later capture into it fails.
3. During a capture, the host may not wait for the device, or copy from memory that is not pinned.
4. A host tensor of no dimensions is passed by value, so a graph keeps the value that it had.
5. After a capture that failed, the device's generator fails until one succeeds.
6. A capture changes no tensor that was made before it.
"""

import bisect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from omni_sim import counting, driver


class _Pool:
    """Blocks of memory. One that a capture has freed is used again, by that graph or by another."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._blocks: list[Any] = []  # smallest first; each has as `users` the device's storages that point at it

    def take(self, size: int) -> torch.UntypedStorage:
        """Return the smallest free block that is large enough, or a new one."""
        for block in self._blocks:
            if not block.users and block.nbytes() >= size:
                return block
        block = torch.UntypedStorage(size)
        driver.charge(self._index, block)
        block.users = weakref.WeakSet()  # type: ignore[attr-defined]
        bisect.insort(self._blocks, block, key=torch.UntypedStorage.nbytes)
        return block


class SimGraph:
    """Stands for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.index = driver.current_device()
        self.pool = _Pool(self.index)
        self._kernels: list[Callable[[], object]] = []
        self._outside_storages: list[weakref.ref[torch.UntypedStorage]] = []

    def replay(self) -> None:
        """Queue the graph's kernels, and return at once."""
        counting.count_graph_launch()
        driver.check_not_lost(self.index)
        if any(storage() is None for storage in self._outside_storages):
            driver.lose_device(self.index)
            raise RuntimeError("SIM-E900 a graph has used memory that was freed, and the unit has stopped")
        driver.queue_of(self.index).add(self._run, driver.step_seconds)

    def add_kernel(self, kernel: Callable[[], object], tensors: list[Tensor]) -> None:
        """Add a kernel that works on the memory of these tensors."""
        self._kernels.append(kernel)
        for tensor in tensors:
            storage: Any = tensor.untyped_storage()
            if not tensor.is_cpu and tensor.numel() and not hasattr(storage.memory, "users"):
                self._outside_storages.append(weakref.ref(storage))

    def place(self, result: Tensor) -> Tensor:
        """Return a copy of a kernel's new result on the host, in the pool's memory."""
        block: Any = self.pool.take(result.untyped_storage().nbytes())
        block.users.add(result.untyped_storage())  # this holds the block while the op's other results get theirs
        target = result.new_empty(0).set_(block, result.storage_offset(), result.shape, result.stride())
        return target.copy_(result)

    def _run(self) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # no mode of the host sees a device
            for kernel in self._kernels:
                kernel()


class _State(threading.local):
    graph: SimGraph | None = None  # that is being captured


_this_thread = _State()
_handles = itertools.count(1)
_pools: dict[int, weakref.ref[_Pool]] = {}


def graph_pool_handle() -> int:
    return next(_handles)


@contextmanager
def graph(
    target: SimGraph, pool: int | None = None, stream: object = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    """Capture the kernels that this thread launches inside the block."""
    if pool is not None:
        shared = _pools.setdefault(pool, weakref.ref(target.pool))()
        if shared is None:
            raise RuntimeError("SIM-E401 the pool has ended with its last graph")
        target.pool = shared
    driver.synchronize(target.index)
    counting.count_graph_capture()
    _this_thread.graph = target
    try:
        with counting.refusing_waits():
            yield
    except BaseException:
        driver.set_generator_failed(target.index, True)
        raise
    finally:
        _this_thread.graph = None
    driver.set_generator_failed(target.index, False)


def being_captured() -> SimGraph | None:
    """The graph that this thread is capturing, if any."""
    return _this_thread.graph


def is_in_pool(host: Tensor) -> bool:
    """Whether a host tensor views the memory of a tensor that was made during a capture."""
    return hasattr(host.untyped_storage(), "users")
