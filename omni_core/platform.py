"""A platform is one kind of device. Importing this module loads no torch."""

from __future__ import annotations

import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from omni_core.errors import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    GenerationError,
    InvalidRequestError,
    OmniError,
    describe,
)
from omni_core.noise import GeneratorNoise, NoiseSource, NoiseStream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core.settings import Settings

_HOST_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")


class Memory(NamedTuple):
    free: int  # bytes
    total: int


class Platform(ABC):
    """Write `discover`, `memory` and `translate_error`. The defaults use the module `torch.<name>`, as CUDA's would."""

    name: str  # also the type of its `torch.device`
    auto_priority: int | None = 100  # `auto` takes the highest that is usable; None is never taken
    torch_extension: str | None = None  # the module to import before torch knows the device
    streams: tuple[NoiseStream, ...] = ()  # set by the registry

    @abstractmethod
    def discover(self) -> list[str]:
        """The devices' names, or a `SetupError` that says why there are none. It must claim nothing from torch."""

    @abstractmethod
    def memory(self, index: int) -> Memory: ...

    @abstractmethod
    def translate_error(self, error: BaseException) -> OmniError | None:
        """The core error for a vendor's exception, or None. End with this default, which knows host memory."""
        if isinstance(error, MemoryError) or _HOST_OUT_OF_MEMORY.search(str(error)):
            return DeviceOutOfMemoryError.from_text(str(error))
        return None

    @property
    def resource(self) -> str:
        """What a cluster calls one of these devices."""
        return self.name.upper()

    def activate(self, settings: Settings) -> None:  # noqa: B027
        """Called in each worker once the platform is chosen: register the device with torch here."""

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self.name, index)

    @property
    def module(self) -> Any:
        import torch

        return getattr(torch, self.name)

    def set_device(self, index: int) -> None:
        """Called on each thread that computes."""
        self.module.set_device(index)

    def synchronize(self, index: int) -> None:
        self.module.synchronize(index)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def dtypes(self, index: int) -> tuple[str, ...]:
        return ("float32", "bfloat16", "float16")

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        return GeneratorNoise(self.name, seed, self.device(index))

    def get_rng_state(self, index: int) -> list[torch.Tensor]:
        """Of the global generators: the host's, then the device's."""
        import torch

        return [torch.get_rng_state(), self.module.get_rng_state(index)]

    def set_rng_state(self, index: int, state: list[torch.Tensor]) -> None:
        import torch

        torch.set_rng_state(state[0])
        self.module.set_rng_state(state[1], index)

    def seed_rng(self, index: int, seed: int) -> None:
        import torch

        torch.default_generator.manual_seed(seed)
        self.module.manual_seed(seed)

    def precision(self, settings: Settings) -> AbstractContextManager[Any]:
        """Holds the vendor's switches at `allow_tf32` and `deterministic` while a batch runs."""
        return nullcontext()

    def tune(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Give a module and its children faster kernels. Names and state dict stay as they were."""

    def untune(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Undo `tune` for a module and its children."""

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        """A tuned kernel for sequences laid end to end, as [tokens, heads, size], each seeing all of itself."""
        return None

    def cached_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        """The same for one query of each sequence, which sees the next `lengths[i]` of `slots` in the cache."""
        return None

    def park_thread(self) -> None:  # noqa: B027
        """This thread will not compute for a while: free what it holds that would slow the others."""

    def check_health(self, index: int) -> None:
        """Raise `DeviceLostError` unless the device computes. The value counts: a dead queue can drop work quietly."""
        import torch

        try:
            ramp = torch.arange(16, dtype=torch.float32).view(4, 4).to(self.device(index))
            value = (ramp @ ramp).sum().cpu().item()
        except Exception as error:
            if isinstance(self.translate_error(error), DeviceOutOfMemoryError):
                return  # full, but it answers
            raise DeviceLostError(f"{self.name}:{index} failed its health probe: {describe(error)}") from None
        if value != 3920:
            raise DeviceLostError(f"{self.name}:{index} failed its health probe: it computed {value}, not 3920")

    # The rest is built on the above, and is not for overriding.

    def status(self) -> tuple[list[str], str | None]:
        """The devices, and the reason if there are none."""
        try:
            devices = self.discover()
        except Exception as error:
            return [], describe(error)
        return devices, None if devices else "it found no device"

    def noise(self, seed: int, generator_device: str = "host", index: int = 0) -> NoiseSource:
        if generator_device in ("host", "cpu"):
            return GeneratorNoise("host", seed, "cpu")
        if generator_device in ("device", self.name):
            return self.device_noise(seed, index)
        for stream in self.streams:
            if source := stream.open(generator_device, seed):
                return source
        known = dict.fromkeys(["host", "cpu", "device", self.name, *(stream.name for stream in self.streams)])
        raise InvalidRequestError(f"generator_device {generator_device!r} is not one of: {', '.join(known)}")

    def core_error(self, error: BaseException) -> OmniError:
        """Any exception as a new core error. Its traceback becomes a note, as the frames hold tensors."""
        if isinstance(error, OmniError):
            return copy(error)
        translated = self.translate_error(error) or GenerationError(describe(error))
        translated.add_note("".join(traceback.format_exception(error)))
        return translated


@dataclass
class _Override:
    """An attribute that `switched` has set."""

    original: Any
    values: dict[object, Any] = field(default_factory=dict)  # by the block that asked for each, oldest first


_overrides: dict[tuple[int, str], _Override] = {}  # by the owner's id and the attribute's name
_overrides_lock = threading.RLock()


@contextmanager
def switched(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes for a while. Where blocks overlap on several threads, the last to end restores the old value."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(_switched_attribute(owner, name, value))
        yield


@contextmanager
def _switched_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    key = (id(owner), name)
    block = object()
    with _overrides_lock:
        override = _overrides.get(key) or _Override(getattr(owner, name))
        setattr(owner, name, value)
        override.values[block] = value
        _overrides[key] = override
    try:
        yield
    finally:
        with _overrides_lock:
            del override.values[block]
            if override.values:
                setattr(owner, name, list(override.values.values())[-1])
            else:
                del _overrides[key]
                setattr(owner, name, override.original)
