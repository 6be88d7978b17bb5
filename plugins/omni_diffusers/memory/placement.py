"""Decides where a pipeline's weights go, from their sizes alone. It holds only plain data, and reads no weights.

The replicas of the process executor are counted together. Under Ray, each worker counts only itself.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from omni_core import Memory, SetupError
from omni_core.sdk import format_bytes
from omni_diffusers.model.components import is_denoiser

ACTIVATION_SHARE = 0.1  # of a device's memory, which is kept free of weights
_HOST_SHARE = 0.8  # of the host's memory, which the weights may take if they are pinned

Layout = Mapping[str, int]  # the device index of each component of one replica


class Offload(IntEnum):
    """How much of the model stays on the host. Each level needs less device memory than the one before."""

    NONE = 0
    MODEL = 1  # one component is on the device at a time
    GROUP = 2  # as MODEL, and only one of that component's repeated blocks is there at a time

    def describe(self) -> str:
        if self is Offload.NONE:
            return "all on the device"
        return f"{self.name.lower()} offload"


@dataclass(frozen=True)
class ComponentSize:
    """The bytes of one component's weights."""

    total: int
    outside_blocks: int
    largest_block: int


@dataclass(frozen=True)
class Machine:
    """The memory that a worker can use, and who else uses it."""

    layout: Layout  # the worker's own
    devices: Mapping[int, Memory]  # those in `layout`, by index
    host: Memory
    other_layouts: Sequence[Layout] = ()  # of the other replicas and ranks on this machine


@dataclass(frozen=True)
class Placement:
    """Where the weights are kept, unless a job turns out to need more room."""

    offload: Offload
    can_offload: bool = False  # whether the host has room for the weights
    can_prefetch: bool = False  # whether the devices have room for a second block under group offload
    pin_limit: int = 0  # the most bytes that the weights may take on the host, if any are pinned


def plan_placement(sizes: Mapping[str, ComponentSize], machine: Machine, at_least: Offload, dtype: str) -> Placement:
    """Choose the least offload that leaves room for activations, or raise a `SetupError` if nothing can work."""
    _check_devices_can_hold(sizes, machine, dtype)
    levels = [level for level in Offload if level >= at_least and _leaves_reserve(sizes, machine, level)]
    offload = min(levels, default=Offload.GROUP)

    host_bytes = min(machine.host.free, machine.host.total // (1 + len(machine.other_layouts)))
    can_offload = total_bytes(sizes) <= host_bytes
    if offload and not can_offload:
        # The reserve is only an estimate, so small requests may yet fit beside the weights.
        if at_least or not _leaves_reserve(sizes, machine, Offload.NONE, share=0):
            raise _host_too_small(sizes, machine, dtype, f"with {offload.describe()}, ")
        offload = Offload.NONE
    can_prefetch = _leaves_reserve(sizes, machine, Offload.GROUP, num_blocks=2)
    return Placement(offload, can_offload, can_prefetch, pin_limit=int(host_bytes * _HOST_SHARE))


def check_host_can_hold(sizes: Mapping[str, ComponentSize], machine: Machine, dtype: str) -> None:
    """Raise a `SetupError` if the replicas' weights are larger than all of the host's memory."""
    if total_bytes(sizes) * (1 + len(machine.other_layouts)) > machine.host.total:
        raise _host_too_small(sizes, machine, dtype, "")


def total_bytes(sizes: Mapping[str, ComponentSize]) -> int:
    return sum(size.total for size in sizes.values())


def companions_of(name: str, names: Collection[str]) -> list[str]:
    """The components that model offload keeps on the device beside this one, because they take turns at every step."""
    if is_denoiser(name) and "controlnet" in names:
        return ["controlnet"]
    return []


def _leaves_reserve(
    sizes: Mapping[str, ComponentSize],
    machine: Machine,
    offload: Offload,
    num_blocks: int = 1,
    share: float = ACTIVATION_SHARE,
) -> bool:
    """Whether each of the worker's devices has this share of its memory left over, at this level of offload."""
    needed = _bytes_on_devices(sizes, machine, offload, num_blocks)
    for index, memory in machine.devices.items():
        available = memory.free
        if _num_users(machine, index) > 1:  # the others may have loaded already, and `needed` counts them too
            available = memory.total
        if needed[index] + share * memory.total > available:
            return False
    return True


def _bytes_on_devices(
    sizes: Mapping[str, ComponentSize], machine: Machine, offload: Offload, num_blocks: int = 1
) -> Counter[int]:
    """The most bytes of weights that each device holds at once, for all the replicas together."""
    needed: Counter[int] = Counter()
    for layout in (machine.layout, *machine.other_layouts):
        peak: Counter[int] = Counter()
        for name, size in sizes.items():
            on_device = Counter({layout[name]: size.total})
            if offload is Offload.NONE:
                peak += on_device
                continue
            if offload is Offload.GROUP:
                on_device[layout[name]] = min(size.outside_blocks + num_blocks * size.largest_block, size.total)
            else:
                for companion in companions_of(name, sizes):
                    on_device[layout[companion]] += sizes[companion].total
            peak |= on_device  # this keeps the larger count
        needed += peak
    return needed


def _num_users(machine: Machine, index: int) -> int:
    """How many replicas have a component on a device."""
    return sum(index in layout.values() for layout in (machine.layout, *machine.other_layouts))


def _check_devices_can_hold(sizes: Mapping[str, ComponentSize], machine: Machine, dtype: str) -> None:
    needed = _bytes_on_devices(sizes, machine, Offload.GROUP)
    for index, memory in machine.devices.items():
        if needed[index] <= memory.total:
            continue
        message = (
            f"the model does not fit: even group offload needs {format_bytes(needed[index])} for weights "
            f"on device {index}, which has {format_bytes(memory.total)}"
        )
        remedies = [*_smaller_dtype(dtype), "a device with more memory"]
        num_users = _num_users(machine, index)
        if num_users > 1:
            message += f" and which component_devices makes {num_users} replicas share"
            remedies.append("leaving component_devices unset")
        raise SetupError(f"{message}. What would help: {', '.join(remedies)}")


def _host_too_small(sizes: Mapping[str, ComponentSize], machine: Machine, dtype: str, condition: str) -> SetupError:
    weights = f"{format_bytes(total_bytes(sizes))} of weights"
    remedies = [*_smaller_dtype(dtype), "more host memory"]
    if machine.other_layouts:
        weights += f" for each of {1 + len(machine.other_layouts)} workers"
        remedies.append("a smaller data_parallel_size")
    return SetupError(
        f"the model does not fit: {condition}the host must hold {weights}, and it has "
        f"{format_bytes(machine.host.free)} free of {format_bytes(machine.host.total)}. "
        f"What would help: {', '.join(remedies)}"
    )


def _smaller_dtype(dtype: str) -> list[str]:
    if dtype == "float32":
        return ["dtype='bfloat16'"]
    return []
