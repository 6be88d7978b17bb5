"""The platform of torchax, on XLA's backend for the CPU. Importing this loads neither torch nor jax."""

from __future__ import annotations

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import psutil

from omni_core import (
    DeviceOutOfMemoryError,
    GeneratorNoise,
    Memory,
    NoiseSource,
    OmniError,
    Settings,
    SetupError,
)
from omni_core.sdk import CudaLikePlatform

if TYPE_CHECKING:
    from torch import Tensor


class JaxPlatform(CudaLikePlatform):
    name = "jax"
    auto_priority = None  # torch's own kernels are faster on the same cores
    torch_extension = "omni_jax.backend"
    loads_on_host = True  # torchax takes the meta tensors of a model that is being loaded for its own

    def discover(self) -> list[str]:
        for package in ("jax", "torchax"):
            if find_spec(package) is None:  # importing torchax would claim torch's slot for a third-party device
                raise SetupError(f"{package} is not installed")
        return ["XLA on the CPU"]

    def memory(self, index: int) -> Memory:
        host = psutil.virtual_memory()
        return Memory(host.available, host.total)

    def translate_error(self, error: BaseException) -> OmniError | None:
        if "RESOURCE_EXHAUSTED" in str(error):
            return DeviceOutOfMemoryError.from_text(str(error))
        return super().translate_error(error)

    def activate(self, settings: Settings) -> None:
        from omni_jax import backend  # noqa: F401  # importing it registers the device with torch

    def context(self) -> AbstractContextManager[object]:
        from omni_jax import backend

        return backend.switch(on=True)

    def host_context(self) -> AbstractContextManager[object]:
        from omni_jax import backend

        return backend.switch(on=False)

    def set_device(self, index: int) -> None:
        """There is only one."""

    def synchronize(self, index: int) -> None:
        """jax is set to finish each op before it returns."""

    def empty_cache(self) -> None:
        """XLA keeps no spare memory on the CPU."""

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        return GeneratorNoise(self.name, seed, "cpu")  # torchax has no `torch.Generator`

    def get_rng_state(self, index: int) -> list[Tensor]:
        import torch

        from omni_jax import backend

        return [torch.get_rng_state(), backend.get_key()]

    def set_rng_state(self, index: int, state: list[Tensor]) -> None:
        import torch

        from omni_jax import backend

        torch.set_rng_state(state[0])
        backend.set_key(state[1])

    def seed_rng(self, index: int, seed: int) -> None:
        import torch

        from omni_jax import backend

        torch.default_generator.manual_seed(seed)
        backend.seed(seed)
