"""Counts what is slow on a real accelerator and free on a simulated one: launches, copies and the host's waits."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Copies:
    """A number of copies, and the bytes that they wrote."""

    count: int = 0
    bytes: int = 0

    def add(self, tensor: Tensor) -> None:
        self.count += 1
        self.bytes += tensor.nbytes


@dataclass
class Counters:
    """What all the simulated devices of this process have done since `reset_counters`."""

    to_device: Copies = field(default_factory=Copies)
    to_host: Copies = field(default_factory=Copies)
    between_devices: Copies = field(default_factory=Copies)
    # Each of these three is a part of `to_device`.
    from_pinned: Copies = field(default_factory=Copies)
    on_side_stream: Copies = field(default_factory=Copies)
    blocking: Copies = field(default_factory=Copies)
    # The times that the host waited for a device, by the name of the op that made it wait.
    syncs: Counter[str] = field(default_factory=Counter)
    kernel_launches: int = 0  # outside graphs
    graph_launches: int = 0
    graph_captures: int = 0
    # Calls of attention. They are counted only under the Ascend profile, which has a rule for fusing.
    fused_attention: int = 0
    unfused_attention: int = 0


class _State(threading.local):
    refuses_waits = False


_counters = Counters()
_lock = threading.Lock()
_this_thread = _State()
_sync_debug_mode = "default"


def counters() -> Counters:
    """The counts so far. Later work does not change the object that this returns."""
    with _lock:
        return deepcopy(_counters)


def reset_counters() -> None:
    global _counters
    with _lock:
        _counters = Counters()


def get_sync_debug_mode() -> str:
    return _sync_debug_mode


def set_sync_debug_mode(mode: str) -> None:
    """With "warn" or "error", report every op that makes the host wait. It holds for the whole process."""
    global _sync_debug_mode
    _sync_debug_mode = mode


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Make this thread's waits fail, as they do while a graph is being captured."""
    _this_thread.refuses_waits = True
    try:
        yield
    finally:
        _this_thread.refuses_waits = False


def count_sync(cause: str) -> None:
    _check_permitted(cause)
    if _sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing operation: {cause}")
    if _sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing operation: {cause}", stacklevel=1)
    with _lock:
        _counters.syncs[cause] += 1


def _check_permitted(action: str) -> None:
    if _this_thread.refuses_waits:
        raise RuntimeError(f"SIM-E400 {action} is not permitted while a graph is being captured")


def count_copy_to_device(copy: Tensor, *, pinned: bool, blocking: bool, on_side_stream: bool = False) -> None:
    if blocking:
        count_sync("copy to device")
    if not pinned or on_side_stream:
        _check_permitted("this copy from the host")
    with _lock:
        _counters.to_device.add(copy)
        if pinned:
            _counters.from_pinned.add(copy)
        if on_side_stream:
            _counters.on_side_stream.add(copy)
        if blocking:
            _counters.blocking.add(copy)


def count_copy_to_host(copy: Tensor, *, blocking: bool) -> None:
    if blocking:
        count_sync("copy to host")
    with _lock:
        _counters.to_host.add(copy)


def count_kernel_launch() -> None:
    with _lock:
        _counters.kernel_launches += 1


def count_graph_launch() -> None:
    with _lock:
        _counters.graph_launches += 1


def count_graph_capture() -> None:
    with _lock:
        _counters.graph_captures += 1


def count_copy_between_devices(copy: Tensor) -> None:
    with _lock:
        _counters.between_devices.add(copy)


def count_attention(is_fused: bool) -> None:
    with _lock:
        if is_fused:
            _counters.fused_attention += 1
        else:
            _counters.unfused_attention += 1
