"""The module `torch.sim`, which keeps the state of the simulated devices, as a vendor's driver does.

Most of its functions are those of `torch.cuda`, under the same names. For an index, None means the current device.
"""

import hashlib
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from omni_sim.counting import (
    count_sync,
    counters as counters,  # so that a test can call `torch.sim.counters()`
    get_sync_debug_mode as get_sync_debug_mode,
    reset_counters as reset_counters,
    set_sync_debug_mode as set_sync_debug_mode,
)
from omni_sim.work_queue import WorkQueue


@dataclass
class _Device:
    capacity: int = 4 * 2**30
    allocated: int = 0
    peak_allocated: int = 0
    is_lost: bool = False
    generator: torch.Generator = field(default_factory=torch.Generator)
    has_generator_failed: bool = False
    queue: WorkQueue = field(default_factory=WorkQueue)


_devices = (_Device(), _Device())
_this_thread = threading.local()
# It is re-entrant because the garbage collector can free a storage in the middle of an allocation.
_memory_lock = threading.RLock()
_kill_switch: Path | None = None
step_seconds = 0.0  # that each launch of a graph takes


def _device(index: int | torch.device | None) -> _Device:
    if isinstance(index, torch.device):
        index = index.index
    if index is None:
        index = current_device()
    if not 0 <= index < len(_devices):
        raise RuntimeError(f"SIM-E001 no such unit: {index}")
    return _devices[index]


# Controls that only a simulation has


def configure(capacity: int, kill_switch: Path | None, seconds_per_step: float = 0) -> None:
    """Set each device's bytes, the file whose appearance makes a wait lose a device, and the time of a graph."""
    global _kill_switch, step_seconds
    _kill_switch = kill_switch
    step_seconds = seconds_per_step
    for device in _devices:
        device.capacity = capacity


def lose_device(index: int = 0, lost: bool = True) -> None:
    """Make every op on a device fail from now on. `lost=False` stands for a restart of the process."""
    _device(index).is_lost = lost


# Devices


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    """`torch.manual_seed` asks every backend this."""
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return len(_devices)


def current_device() -> int:
    return getattr(_this_thread, "index", 0)


def set_device(index: int) -> None:
    check_not_lost(index)
    _this_thread.index = index


def check_not_lost(index: int | None) -> None:
    if _device(index).is_lost:
        raise RuntimeError("SIM-E900 the unit has fallen off the bus, and its memory pool is gone")


# Queued work


def queue_of(index: int | None) -> WorkQueue:
    return _device(index).queue


def synchronize(index: int | None = None) -> None:
    """Wait for all the work that has been queued."""
    Event().record(index).synchronize("synchronize")


class Event:
    """A point in a device's queue."""

    def record(self, index: int | None = None) -> "Event":
        self._index = current_device() if index is None else index
        self._device = _device(index)
        self._position = self._device.queue.end
        return self

    def synchronize(self, cause: str = "event") -> None:
        """Wait until the device has got there. As on real hardware, this is where the loss of a device shows."""
        count_sync(cause)
        self._device.queue.wait(self._position)
        if _take_kill_switch():
            self._device.is_lost = True
        check_not_lost(self._index)


class Stream:
    """A device computes on one stream only, so choosing another has no effect."""


def current_stream() -> Stream:
    return Stream()


def stream(chosen: Stream) -> AbstractContextManager[None]:
    return nullcontext()


def _take_kill_switch() -> bool:
    """Whether the file was there. It is removed, so that only one device is lost and a new process finds none."""
    if _kill_switch is None:
        return False
    try:
        _kill_switch.unlink()
    except FileNotFoundError:
        return False
    return True


# Memory


def mem_get_info(index: int | None = None) -> tuple[int, int]:
    """The free and the total bytes of a device."""
    device = _device(index)
    return max(device.capacity - device.allocated, 0), device.capacity


def memory_allocated(index: int | None = None) -> int:
    return _device(index).allocated


def max_memory_allocated(index: int | None = None) -> int:
    return _device(index).peak_allocated


def reset_peak_memory_stats(index: int | None = None) -> None:
    device = _device(index)
    device.peak_allocated = device.allocated


def empty_cache() -> None:
    """Do nothing, because the allocator has no cache."""


def check_room(index: int, size: int) -> None:
    """Raise the device's out-of-memory error unless it has this many bytes free."""
    free, total = mem_get_info(index)
    if size > free:
        raise RuntimeError(f"SIM-E100 pool exhausted on unit {index}: want={size} left={free} pool={total}")


def charge(index: int, storage: torch.UntypedStorage) -> None:
    """Count a storage's bytes against a device for as long as the storage lives."""
    device = _device(index)
    size = storage.nbytes()
    with _memory_lock:
        check_room(index, size)
        _add_allocated(device, size)
    refund = weakref.finalize(storage, _add_allocated, device, -size)
    refund.atexit = False


@contextmanager
def workspace(index: int, size: int) -> Iterator[None]:
    """Count bytes against a device for the length of a block, as a kernel's scratch memory is."""
    device = _device(index)
    with _memory_lock:
        check_room(index, size)
        _add_allocated(device, size)
    try:
        yield
    finally:
        _add_allocated(device, -size)


def _add_allocated(device: _Device, size: int) -> None:
    with _memory_lock:
        device.allocated += size
        device.peak_allocated = max(device.peak_allocated, device.allocated)


# Random numbers


def native_seed(seed: int) -> int:
    """The seed for the host generator that stands in for a device's. It is scrambled, so the noise is not the CPU's."""
    return int.from_bytes(hashlib.sha256(f"sim {seed}".encode()).digest()[:4])


def generator(index: int) -> torch.Generator:
    """A device's global generator."""
    if _device(index).has_generator_failed:
        raise RuntimeError("SIM-E402 the generator is still set up for a capture that has failed")
    return _device(index).generator


def set_generator_failed(index: int, has_failed: bool) -> None:
    _device(index).has_generator_failed = has_failed


def manual_seed(seed: int) -> None:
    _device(None).generator.manual_seed(native_seed(seed))


def manual_seed_all(seed: int) -> None:
    for device in _devices:
        device.generator.manual_seed(native_seed(seed))


def get_rng_state(index: int | None = None) -> torch.Tensor:
    return _device(index).generator.get_state()


def set_rng_state(state: torch.Tensor, index: int | None = None) -> None:
    _device(index).generator.set_state(state)
