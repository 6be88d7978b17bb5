"""The module `torch.sim`: what a vendor's driver knows of its devices."""

import hashlib
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch


@dataclass
class _Device:
    capacity: int = 4 * 2**30
    live: int = 0
    peak: int = 0
    lost: bool = False
    generator: torch.Generator = field(default_factory=torch.Generator)


_devices = (_Device(), _Device())
_this_thread = threading.local()
_counting = threading.RLock()  # a storage can be freed by the collector, in the middle of an allocation
_kill_switch: Path | None = None


def configure(capacity: int, kill_switch: Path | None) -> None:
    global _kill_switch
    _kill_switch = kill_switch
    for device in _devices:
        device.capacity = capacity


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return len(_devices)


def current_device() -> int:
    return getattr(_this_thread, "index", 0)


def set_device(index: int) -> None:
    check(index)
    _this_thread.index = index


def _device(index: int | torch.device | None) -> _Device:
    index = index.index if isinstance(index, torch.device) else index
    index = current_device() if index is None else index
    if not 0 <= index < len(_devices):
        raise RuntimeError(f"SIM-E001 no such unit: {index}")
    return _devices[index]


def check(index: int | None) -> None:
    if _device(index).lost:
        raise RuntimeError("SIM-E900 the unit has fallen off the bus, and its memory pool is gone")


def lose_device(index: int = 0, lost: bool = True) -> None:
    """Every op on the device fails from now on. `lost=False` stands for a restart of the process."""
    _device(index).lost = lost


def synchronize(index: int | None = None) -> None:
    if _kill_switch:
        with suppress(FileNotFoundError):
            _kill_switch.unlink()  # so that it takes one device only, and a new process finds a working one
            _device(index).lost = True
    check(index)


def mem_get_info(index: int | None = None) -> tuple[int, int]:
    device = _device(index)
    return max(device.capacity - device.live, 0), device.capacity


def memory_allocated(index: int | None = None) -> int:
    return _device(index).live


def max_memory_allocated(index: int | None = None) -> int:
    return _device(index).peak


def reset_peak_memory_stats(index: int | None = None) -> None:
    _device(index).peak = _device(index).live


def empty_cache() -> None:
    """The allocator has no cache."""


def check_room(index: int, size: int) -> None:
    left, pool = mem_get_info(index)
    if size > left:
        raise RuntimeError(f"SIM-E100 pool exhausted on unit {index}: want={size} left={left} pool={pool}")


def charge(index: int, storage: torch.UntypedStorage) -> None:
    """Count a storage's bytes for as long as it lives."""
    device, size = _device(index), storage.nbytes()
    with _counting:
        check_room(index, size)
        _count(device, size)
    weakref.finalize(storage, _count, device, -size).atexit = False


def _count(device: _Device, size: int) -> None:
    with _counting:
        device.live += size
        device.peak = max(device.peak, device.live)


def native_seed(seed: int) -> int:
    """The seed of the host generator that plays the device's: one seed gives other numbers here than on the CPU."""
    return int.from_bytes(hashlib.sha256(f"sim {seed}".encode()).digest()[:4])


def generator(index: int) -> torch.Generator:
    return _device(index).generator


def manual_seed(seed: int) -> None:
    _device(None).generator.manual_seed(native_seed(seed))


def manual_seed_all(seed: int) -> None:
    for device in _devices:
        device.generator.manual_seed(native_seed(seed))


def get_rng_state(index: int | None = None) -> torch.Tensor:
    return _device(index).generator.get_state()


def set_rng_state(state: torch.Tensor, index: int | None = None) -> None:
    _device(index).generator.set_state(state)
