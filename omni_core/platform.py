"""A platform is one kind of device. Importing this module loads no torch."""

from __future__ import annotations

import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
)
from omni_core.noise import GeneratorNoise, NoiseSource, NoiseStream
from omni_core.sdk.error_text import describe

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core.attention import AttentionBackend
    from omni_core.sdk.exact_kernels import ExactKernels
    from omni_core.settings import Settings


_HOST_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")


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


class Platform(ABC):
    """Finds devices of one kind, and gives the runtime what it needs to compute on them.

    A subclass must write `discover`, `memory` and `translate_error`. The other methods call the module `torch.<name>`
    by default, and expect it to work as `torch.cuda` does. A platform is pickled to reach each worker.
    """

    name: str  # also the type of its `torch.device`
    auto_priority: int | None = 100  # `auto` takes the highest that is usable; None is never taken
    torch_extension: str | None = None  # the module to import before torch knows the device
    loads_on_host: bool = False  # whether weights must be read in `host_context` and then moved to the device
    # What a language model gets when the settings leave it to the platform.
    replays_steps: bool = False  # decoding steps are captured with `capture_graph`, as under `device_graphs`
    compiles_blocks: bool = False  # its repeated blocks are compiled, as under `compile`
    streams: tuple[NoiseStream, ...] = ()

    def __init__(self, streams: Sequence[NoiseStream] = ()) -> None:
        """`streams` are the installed noise streams, which the `omni_platforms` hook receives."""
        self.streams = tuple(streams)

    @abstractmethod
    def discover(self) -> list[str]:
        """Return the devices' names, or raise a `SetupError` that says why there are none.

        This must not register the device with torch, which has room for only one third-party backend.
        """

    @abstractmethod
    def memory(self, index: int) -> Memory:
        """The free and total memory of a device."""

    @abstractmethod
    def translate_error(self, error: BaseException) -> OmniError | None:
        """Return the core error that a vendor's exception stands for, or None if there is none.

        End by calling this default, which recognises a lack of host memory.
        """
        if isinstance(error, MemoryError) or _HOST_OUT_OF_MEMORY.search(str(error)):
            return DeviceOutOfMemoryError.from_text(str(error))
        return None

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

    def activate(self, settings: Settings) -> None:  # noqa: B027
        """Register the device with torch. Each worker calls this once, before it loads a model."""

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self.name, index)

    @property
    def module(self) -> Any:
        """The vendor's counterpart of `torch.cuda`."""
        import torch

        return getattr(torch, self.name)

    def set_device(self, index: int) -> None:
        """Make a device the current one. This is called on each thread that computes."""
        self.module.set_device(index)

    def synchronize(self, index: int) -> None:
        """Wait until the device has finished its work, and raise any error of that work."""
        self.module.synchronize(index)

    def empty_cache(self) -> None:
        """Give the allocator's unused memory back to the device."""
        self.module.empty_cache()

    def peak_memory(self, index: int, work: Callable[[], object]) -> int:
        """Do some work, and return the most bytes that it had allocated on a device at one time."""
        if not hasattr(self.module, "max_memory_allocated"):
            raise SetupError(f"{self.name} cannot measure the peak of its memory")
        before = self.module.memory_allocated(index)
        self.module.reset_peak_memory_stats(index)
        work()
        return self.module.max_memory_allocated(index) - before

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

    def host_references(self) -> Mapping[str, Callable[..., Any]]:
        """Plain torch functions that compute the vendor's own ops on the host, by the name of the op.

        Parity checks those ops against them, and the setting `host_ops` can use them.
        """
        return {}

    def tune(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Give a module and its children faster kernels. Their names and the state dict must not change."""

    def untune(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Undo `tune` for a module and its children."""

    def linear_kernel(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
        """What a language model's linear layers call in place of `F.linear`, or None to leave them as they are.

        If there is one, layers that read the same input are merged, and call it once. It may be `F.linear` itself.
        """
        return None

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        """Capture work as a device graph, and return a function that launches it and keeps the work alive.

        The work may be run here any number of times. It leaves its results in tensors that were made before, so the
        graphs of one thread may share all other memory. If the work cannot be captured, raise an error that says why.
        """
        raise SetupError(f"{self.name} has no device graphs; leave device_graphs unset")

    def record_event(self, index: int) -> Callable[[], object]:
        """Return a function that waits for the work that has been queued so far, and raises any error of that work.

        The default also waits for later work, which leaves the device idle between two decoding steps.
        """
        return partial(self.synchronize, index)

    def exact_kernels(self) -> ExactKernels | None:
        """Faster ways to the bits that `bit_exact` defines. With none, it uses only adds, products and integer ops."""
        return None

    def attention_backend(self, settings: Settings) -> AttentionBackend | None:
        """The text runners' attention, or None for plain torch. The engine asks too, so do not touch a device here."""
        return None

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        """Attention within each of several sequences, with no mask, or None if there is no tuned kernel for it.

        The sequences lie end to end, in tensors of shape [tokens, heads, head size]. This method and the next are a
        smaller interface than `attention_backend`. If a platform overrides them, they are asked before its backend.
        """
        return None

    def cached_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        """Attention of one query for each sequence over the KV cache, or None if there is no tuned kernel for it.

        `slots` lists rows of the cache, sequence after sequence. Sequence `i` has `lengths[i]` of them.
        """
        return None

    def park_thread(self) -> None:  # noqa: B027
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
