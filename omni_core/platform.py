"""A platform is one kind of device. Importing this module loads no torch."""

from __future__ import annotations

import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from omni_core.errors import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    GenerationError,
    InvalidRequestError,
    OmniError,
    SetupError,
    describe,
)
from omni_core.kernels.base import Kernels
from omni_core.noise import GeneratorNoise, NoiseSource, NoiseStream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core.settings import Settings


_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|backend out of memory"
)


class Memory(NamedTuple):
    """The memory of one device, in bytes."""

    free: int
    total: int


class SideStream(ABC):
    """A queue of a device on which copies from the host run beside its computation."""

    @abstractmethod
    def start_copy(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Begin to copy host tensors to the device, and return at once, with a function that gives the copies.

        That function makes the device's later work wait until the copies are complete. It does not block the host.
        """


class Platform:
    """Finds devices of one kind, and gives the runtime what it needs to compute on them.

    The defaults rest on `torch.accelerator`, so for a backend that is built into torch a subclass needs only a `name`.
    `sdk.CudaLikePlatform` and `sdk.HostPlatform` have defaults for other backends. It is pickled to reach each worker.
    """

    name: str  # the value of the `platform` setting that selects it
    auto_priority: int | None = 100  # `auto` takes the highest that is usable; None is never taken
    torch_extension: str | None = None  # the module to import before torch knows the device
    loads_on_host: bool = False  # whether weights must be read in `host_context` and then moved to the device
    collective_backend = "gloo"  # of torch.distributed, such as "nccl"; gloo serves any device through the host

    def __init__(self, streams: Sequence[NoiseStream]) -> None:
        """`streams` are the installed noise streams, which the `omni_platforms` hook receives."""
        self.streams = tuple(streams)

    @property
    def device_type(self) -> str:
        """The type of its `torch.device`. Set it if that is not the platform's name, as ROCm's is "cuda"."""
        return self.name

    def discover(self) -> list[str]:
        """Return the devices' names, or raise a `SetupError` that says why there are none.

        This must not register the device with torch, which has room for only one third-party backend. So the default
        serves only a backend that is built into torch.
        """
        if not self.module.is_available():
            raise SetupError(f"torch finds no {self.device_type} device; check the driver, and the build of torch")
        name_of = getattr(self.module, "get_device_name", lambda index: f"{self.device_type}:{index}")
        return [name_of(index) for index in range(self.module.device_count())]

    def memory(self, index: int) -> Memory:
        """The free and total memory of a device."""
        return Memory(*self._accelerator().get_memory_info(index))

    def translate_error(self, error: BaseException) -> OmniError | None:
        """Return the core error that a vendor's exception stands for, or None if there is none.

        End by calling this default, which recognises a lack of memory on the host and in torch's own allocators.
        """
        is_torchs = type(error).__name__ == "OutOfMemoryError"
        if is_torchs or isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return DeviceOutOfMemoryError.from_text(str(error))
        return None

    def kernels(self) -> Kernels:
        """Its faster ways to compute: tuned layers, attention, graphs and the like. The default has none."""
        return Kernels()

    @property
    def resource(self) -> str:
        """The name under which a cluster counts these devices, such as "GPU"."""
        return self.name.upper()

    @property
    def is_host(self) -> bool:
        """Whether it computes with the host's cores and memory, so that all its workers share one device."""
        return self.resource == "CPU"

    def has_hardware(self) -> bool:
        """Whether this machine seems to have such a device, usable or not. `auto` warns if it must pass one over."""
        return False

    def activate(self, settings: Settings) -> None:
        """Register the device with torch. Each worker calls this once, before it loads a model."""

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self.device_type, index)

    @property
    def module(self) -> Any:
        """The vendor's counterpart of `torch.cuda`."""
        import torch

        return getattr(torch, self.device_type)

    def set_device(self, index: int) -> None:
        """Make a device the current one. This is called on each thread that computes."""
        self._accelerator().set_device_index(index)

    def synchronize(self, index: int) -> None:
        """Wait until the device has finished its work, and raise any error of that work."""
        self._accelerator().synchronize(index)

    def empty_cache(self) -> None:
        """Give the allocator's unused memory back to the device."""
        self._accelerator().empty_cache()

    def peak_memory(self, index: int, work: Callable[[], object]) -> int:
        """Do some work, and return the most bytes that it had allocated on a device at one time."""
        return peak_allocated(self._accelerator(), index, work)

    def _accelerator(self) -> Any:
        """`torch.accelerator`, which stands for only one type of device in a process."""
        import torch

        current = torch.accelerator.current_accelerator()
        if current is None or current.type != self.device_type:
            raise SetupError(
                f"torch.accelerator does not stand for {self.device_type} in this process; "
                f"derive the platform {self.name!r} from sdk.CudaLikePlatform or sdk.HostPlatform"
            )
        return torch.accelerator

    def pin(self, tensor: Tensor) -> Tensor:
        """A page-locked copy of a host tensor, which the device reads faster, or else the tensor itself."""
        return tensor

    def side_stream(self, index: int) -> SideStream | None:
        """A new queue for copies to a device, or None if the platform cannot copy while it computes."""
        return None

    def dtypes(self, index: int) -> tuple[str, ...]:
        """The values of the `dtype` setting that a device supports."""
        return ("float32", "bfloat16", "float16")

    def host_noise(self, seed: int) -> NoiseSource:
        """torch's generator for the CPU. A platform may compute the same values in a faster way."""
        return GeneratorNoise("host", seed, "cpu")

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        """The device's own generator, for `generator_device="device"`."""
        return GeneratorNoise(self.name, seed, self.device(index))

    def get_rng_state(self, index: int) -> list[torch.Tensor]:
        """The states of torch's global generators: the host's, and then the device's."""
        import torch

        return [torch.get_rng_state(), self.module.get_rng_state(index)]

    def set_rng_state(self, index: int, state: list[torch.Tensor]) -> None:
        """Restore what `get_rng_state` returned."""
        import torch

        torch.set_rng_state(state[0])
        self.module.set_rng_state(state[1], index)

    def seed_rng(self, index: int, seed: int) -> None:
        """Seed the global generators of the host and of the device."""
        import torch

        torch.default_generator.manual_seed(seed)
        self.module.manual_seed(seed)

    def precision(self, settings: Settings) -> AbstractContextManager[object]:
        """A context that sets the vendor's switches to match `allow_tf32` and `deterministic`."""
        return nullcontext()

    def context(self) -> AbstractContextManager[object]:
        """A context that is entered on each thread that uses the device, such as a backend's torch mode. It nests."""
        return nullcontext()

    def host_context(self) -> AbstractContextManager[object]:
        """A context in which the backend is off, for code that must run as if there were no such device.

        Checkpoints are read in it, and references are computed in it. It may be entered inside `context` or outside,
        and `context` may be entered inside it. The innermost decides. No tensor of the device is used in it.
        """
        return nullcontext()

    def record_event(self, index: int) -> Callable[[], object]:
        """Return a function that waits for the work that has been queued so far, and raises any error of that work.

        The default also waits for later work, which leaves the device idle between two decoding steps.
        """
        return partial(self.synchronize, index)

    def park_thread(self) -> None:
        """Free what the calling thread holds that would slow other threads, such as its pool of OpenMP threads.

        This is called when the thread will not compute for a while.
        """

    def check_health(self, index: int) -> None:
        """Raise `DeviceLostError` unless the device gets a small sum right. A dead device may drop work silently."""
        import torch

        try:
            ramp = torch.arange(16, dtype=torch.float32).view(4, 4).to(self.device(index))
            value = (ramp @ ramp).sum().cpu().item()
        except Exception as error:
            if isinstance(self.translate_error(error), DeviceOutOfMemoryError):
                return  # the device is full, but it answers
            raise DeviceLostError(f"{self.name}:{index} failed its health probe: {describe(error)}") from None
        if value != 3920:
            raise DeviceLostError(f"{self.name}:{index} failed its health probe: it computed {value}, not 3920")

    # The rest is built on the above, and is not for overriding.

    def status(self) -> tuple[list[str], str | None]:
        """The devices' names and, if there are none, the reason."""
        try:
            devices = self.discover()
        except Exception as error:
            return [], describe(error)
        if not devices:
            return [], "it found no device"
        return devices, None

    def noise(self, seed: int, generator_device: str = "host", index: int = 0) -> NoiseSource:
        """The noise source for a request's seed and `generator_device`."""
        if generator_device in ("host", "cpu"):
            return self.host_noise(seed)
        if generator_device in ("device", self.name):
            return self.device_noise(seed, index)
        for stream in self.streams:
            source = stream.open(generator_device, seed)
            if source:
                return source
        if generator_device == "portable":
            from omni_core.sdk.portable_noise import PortableNoise

            return PortableNoise(seed, self.device(index))
        known = dict.fromkeys(["host", "cpu", "portable", "device", self.name, *(other.name for other in self.streams)])
        raise InvalidRequestError(f"generator_device {generator_device!r} is not one of: {', '.join(known)}")

    def core_error(self, error: BaseException) -> OmniError:
        """Turn any exception into a new core error. The traceback becomes a note, because its frames hold tensors."""
        if isinstance(error, OmniError):
            return copy(error)
        translated = self.translate_error(error) or GenerationError(describe(error))
        translated.add_note("".join(traceback.format_exception(error)))
        return translated


def peak_allocated(allocator: Any, index: int, work: Callable[[], object]) -> int:
    """`Platform.peak_memory`, by the statistics of `torch.accelerator` or of a module like `torch.cuda`."""
    before = allocator.memory_allocated(index)
    allocator.reset_peak_memory_stats(index)
    work()
    return allocator.max_memory_allocated(index) - before
