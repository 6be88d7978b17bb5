"""Moves tensors between the ranks of a stage, through torch.distributed or, on one CPU, through shared memory.

The two collectives are torch ops, `omni::all_reduce` and `omni::all_gather`. So graphs and the compiler can hold them,
parity sees them, and a platform may register kernels of its own for them.
"""

import ipaddress
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import psutil
import torch
from torch import Tensor, distributed as dist

from omni_core.errors import SetupError
from omni_core.platform import Platform
from omni_core.ranks.group import STALL_SECONDS, current_ranks
from omni_core.ranks.shared_memory import SharedMemory

_shared_memory: SharedMemory | None = None


def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's tensor."""
    return torch.ops.omni.all_reduce.default(x)


def all_gather(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Every rank's tensor, joined along an axis. `sizes` has the length of each along that axis."""
    missing = max(sizes) - x.shape[dim]
    if missing:
        shape = list(x.shape)
        shape[dim] = missing
        x = torch.cat([x, x.new_zeros(shape)], dim)
    parts = torch.ops.omni.all_gather.default(x).unbind()
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def connect_devices(platform: Platform, index: int) -> None:
    """Form the process group of this worker's ranks, and check that its collectives give the right answers."""
    global _shared_memory
    ranks = current_ranks()
    if dist.is_initialized():  # by an earlier engine of `local_ranks`
        return
    backend = platform.collective_backend
    _choose_interface(backend, ranks.address)
    timeout = timedelta(seconds=STALL_SECONDS)
    # The store would listen on every address, unless it is given a socket.
    listener = socket.create_server((ranks.address, 0)) if ranks.index == 0 else None
    host, port = ranks.exchange("the store's address", listener.getsockname()[:2] if listener else ("", 0))[0]
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(host, port, ranks.count, ranks.index == 0, timeout, master_listen_fd=descriptor)
    dist.init_process_group(backend, store=store, rank=ranks.index, world_size=ranks.count, timeout=timeout)
    _shared_memory = SharedMemory.open(ranks) if platform.is_host and platform.device_type == "cpu" else None

    with platform.context():
        own = torch.tensor([ranks.index + 1.0]).to(platform.device(index))
        answers = [all_gather(own, 0, [1] * ranks.count).cpu().tolist(), all_reduce(own).cpu().tolist()]
    numbers = list(range(1, ranks.count + 1))
    for rank, each in enumerate(ranks.exchange("the first collectives", answers)):
        if each != [numbers, [sum(numbers)]]:
            raise SetupError(f"{backend} is faulty: of {numbers}, rank {rank} gathers {each[0]} and sums {each[1][0]}")


def _choose_interface(backend: str, address: str) -> None:
    """Make the backend use the network that the ranks' own connections use. On one machine, that is loopback."""
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    if variable in os.environ and not ipaddress.ip_address(address).is_loopback:
        return
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ[variable] = name


def _for_backend(x: Tensor) -> Tensor:
    """gloo knows only the host's memory, so it serves any device through that."""
    return x.cpu() if dist.get_backend() == "gloo" else x


def _all_reduce(x: Tensor) -> Tensor:
    if _shared_memory:
        return _shared_memory.all_reduce(x)
    total = _for_backend(x).clone(memory_format=torch.contiguous_format)
    current_ranks().run_collective(partial(dist.all_reduce, total))
    return total.to(x.device)


def _all_gather(x: Tensor) -> Tensor:
    if _shared_memory:
        return _shared_memory.all_gather(x)
    own = _for_backend(x).contiguous()
    gathered = _empty_for_all(own)
    current_ranks().run_collective(partial(dist.all_gather, list(gathered.unbind()), own))
    return gathered.to(x.device)


def _empty_for_all(x: Tensor) -> Tensor:
    return x.new_empty((current_ranks().count, *x.shape))


_library = torch.library.Library("omni", "FRAGMENT")
for _name, _kernel in (("all_reduce", _all_reduce), ("all_gather", _all_gather)):
    _library.define(f"{_name}(Tensor x) -> Tensor")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("omni::all_reduce", lambda x: x.new_empty(x.shape))
torch.library.register_fake("omni::all_gather", _empty_for_all)
COLLECTIVES = (torch.ops.omni.all_reduce.default, torch.ops.omni.all_gather.default)
