"""Turns a host tensor into a sim tensor and back, without copying.

A sim tensor is a plain `torch.Tensor` whose storage is labelled with the device and points at host memory. The
storage's `memory` attribute holds the host storage that owns that memory.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from omni_sim import driver

aten = torch.ops.aten
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # `op.redispatch` runs the CPU's kernel with these
_SET_STORAGE = aten.set_.source_Storage_storage_offset


def to_host(tensor: Tensor) -> Tensor:
    """A host tensor that shares a sim tensor's memory."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:  # nothing has been allocated for it yet
        return host
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_device(host: Tensor, index: int, into: Tensor | None = None) -> Tensor:
    """A sim tensor that shares a host tensor's memory. `into` is one to update, for an op that works in place."""
    memory = host.untyped_storage()
    if into is None:
        storage = _labelled(memory, index)
        with torch.inference_mode(False):
            into = aten.view.default.redispatch(CPU_KEYS, _empty_tensor(index, host.dtype), (0,))
    else:
        storage = into.untyped_storage()
        was_reallocated = getattr(storage, "memory", None) is not memory or storage.nbytes() != memory.nbytes()
        if was_reallocated:
            storage = _labelled(memory, index)
    return _SET_STORAGE.redispatch(CPU_KEYS, into, storage, host.storage_offset(), host.shape, host.stride())


def _labelled(memory: torch.UntypedStorage, index: int) -> torch.UntypedStorage:
    """A storage on a sim device that points at host memory, and counts against the device's capacity."""
    device = torch.device("sim", index)
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    if hasattr(memory, "users"):  # it is a block of a graph's pool, which has been charged already
        memory.users.add(storage)
    else:
        driver.charge(index, storage)
    storage.memory = memory
    # `deepcopy` clones the storage, and torch has no allocator with which to do that on this device.
    storage.clone = lambda: _labelled(memory.clone(), index)
    return storage


class _Placeholder(Tensor):
    """Python can make a tensor on a device that has no allocator only as a subclass."""

    @classmethod
    def __torch_dispatch__(cls, *args: object) -> object:
        return NotImplemented


@cache
def _empty_tensor(index: int, dtype: torch.dtype) -> Tensor:
    """A plain tensor with no elements on a sim device. It is a view of a `_Placeholder`, since a view is plain."""
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        placeholder = Tensor._make_wrapper_subclass(_Placeholder, (0,), dtype=dtype, device=torch.device("sim", index))
        return aten.view.default.redispatch(CPU_KEYS, placeholder, (0,))
