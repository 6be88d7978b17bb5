"""Counts what is slow on a real accelerator and free on a simulated one: copies, and waits of the host."""

import threading
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from torch import Tensor

from omni_sim.graphs import refuse_while_capturing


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
    # Calls of attention. They are counted only under the Ascend profile, which has a rule for fusing.
    fused_attention: int = 0
    unfused_attention: int = 0


_counters = Counters()
_lock = threading.Lock()


def counters() -> Counters:
    """The counts so far. Later work does not change the object that this returns."""
    with _lock:
        return deepcopy(_counters)


def reset_counters() -> None:
    global _counters
    with _lock:
        _counters = Counters()


def count_sync(cause: str) -> None:
    refuse_while_capturing(cause)
    with _lock:
        _counters.syncs[cause] += 1


def count_copy_to_device(copy: Tensor, *, pinned: bool, blocking: bool, on_side_stream: bool = False) -> None:
    refuse_while_capturing("a copy from the host")
    with _lock:
        _counters.to_device.add(copy)
        if pinned:
            _counters.from_pinned.add(copy)
        if on_side_stream:
            _counters.on_side_stream.add(copy)
        if blocking:
            _counters.blocking.add(copy)
            _counters.syncs["copy to device"] += 1


def count_copy_to_host(copy: Tensor, *, blocking: bool) -> None:
    refuse_while_capturing("a copy to the host")
    with _lock:
        _counters.to_host.add(copy)
        if blocking:
            _counters.syncs["copy to host"] += 1


def count_copy_between_devices(copy: Tensor) -> None:
    with _lock:
        _counters.between_devices.add(copy)


def count_attention(is_fused: bool) -> None:
    with _lock:
        if is_fused:
            _counters.fused_attention += 1
        else:
            _counters.unfused_attention += 1
