"""Base classes for the platforms that `torch.accelerator` does not serve. Importing this module loads no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from omni_core.errors import SetupError
from omni_core.platform import Memory, Platform, peak_allocated

if TYPE_CHECKING:
    import torch


class CudaLikePlatform(Platform):
    """A platform whose module `torch.<device_type>` has the functions of `torch.cuda`, which it calls.

    This suits a backend that is written in Python, and one that shares its process with another accelerator.
    """

    def memory(self, index: int) -> Memory:
        return Memory(*self.module.mem_get_info(index))

    def set_device(self, index: int) -> None:
        self.module.set_device(index)

    def synchronize(self, index: int) -> None:
        self.module.synchronize(index)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def peak_memory(self, index: int, work: Callable[[], object]) -> int:
        if not hasattr(self.module, "max_memory_allocated"):
            raise SetupError(f"{self.name} cannot measure the peak of its memory")
        return peak_allocated(self.module, index, work)


class HostPlatform(Platform):
    """A platform that computes on torch's CPU tensors. It has one device, which is the host's cores and memory."""

    device_type = "cpu"
    resource = "CPU"

    def memory(self, index: int) -> Memory:
        host = psutil.virtual_memory()
        return Memory(free=host.available, total=host.total)

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def set_device(self, index: int) -> None:
        """There is only one."""

    def synchronize(self, index: int) -> None:
        """Each op has finished when it returns."""

    def empty_cache(self) -> None:
        """torch keeps no spare memory on the host."""

    def peak_memory(self, index: int, work: Callable[[], object]) -> int:
        raise SetupError("the CPU shares its memory with other programs")

    def get_rng_state(self, index: int) -> list[torch.Tensor]:
        import torch

        return [torch.get_rng_state()]

    def set_rng_state(self, index: int, state: list[torch.Tensor]) -> None:
        import torch

        torch.set_rng_state(state[0])

    def seed_rng(self, index: int, seed: int) -> None:
        import torch

        torch.default_generator.manual_seed(seed)
