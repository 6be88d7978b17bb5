"""The platform that computes on the host's processor. Importing this module loads no torch."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import psutil

from omni_core import GeneratorNoise, Memory, NoiseSource, OmniError, Platform, SetupError
from omni_cpu import system
from omni_cpu.cgroup import container_memory

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core import AttentionBackend, Settings
    from omni_core.sdk import ExactKernels


class CpuPlatform(Platform):
    """One device, which is all of the host's cores and memory."""

    name = "cpu"
    auto_priority = 0  # `auto` takes it only if no accelerator is usable
    is_host = True
    replays_steps = True
    _is_tuned = False  # until a worker activates it

    def discover(self) -> list[str]:
        return [system.cpu_info("model name") or platform.processor() or platform.machine()]

    def memory(self, index: int) -> Memory:
        host = psutil.virtual_memory()
        container = container_memory()
        if container is None:
            return Memory(free=host.available, total=host.total)
        return Memory(free=min(host.available, container.free), total=min(host.total, container.total))

    def translate_error(self, error: BaseException) -> OmniError | None:
        """The only error that needs translating is a lack of host memory, which the default recognises."""
        return super().translate_error(error)

    def activate(self, settings: Settings) -> None:
        self._is_tuned = settings.tuned
        if settings.tuned:
            system.keep_freed_memory()

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def empty_cache(self) -> None:
        system.return_freed_memory()

    def peak_memory(self, index: int, work: Callable[[], object]) -> int:
        raise SetupError("the CPU shares its memory with other programs")

    def host_noise(self, seed: int) -> NoiseSource:
        if not self._is_tuned:
            return GeneratorNoise("host", seed, "cpu")
        from omni_cpu.kernels.exponential import TunedHostNoise

        return TunedHostNoise(seed)

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        """The device is the host, so its own stream is the host's."""
        return self.host_noise(seed)

    def get_rng_state(self, index: int) -> list[torch.Tensor]:
        import torch

        return [torch.get_rng_state()]

    def set_rng_state(self, index: int, state: list[torch.Tensor]) -> None:
        import torch

        torch.set_rng_state(state[0])

    def seed_rng(self, index: int, seed: int) -> None:
        import torch

        torch.default_generator.manual_seed(seed)

    def tune(self, module: torch.nn.Module) -> None:
        from omni_cpu.tuning import tune

        tune(module)

    def untune(self, module: torch.nn.Module) -> None:
        from omni_cpu.tuning import untune

        untune(module)

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        from omni_cpu.replay.graph import capture

        return capture(work, fuses_ops=self._is_tuned)

    def exact_kernels(self) -> ExactKernels:
        from omni_cpu.kernels.exact import NativeExactKernels

        system.keep_freed_memory()
        return NativeExactKernels()

    def attention_backend(self, settings: Settings) -> AttentionBackend:
        from omni_cpu.kernels.attention import NativeAttention

        return NativeAttention()

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        from omni_cpu.kernels.attention import packed_attention

        return packed_attention(query, key, value, lengths, scale)

    def cached_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        from omni_cpu.kernels.attention import cached_attention

        return cached_attention(query, keys, values, slots, lengths, scale)

    def park_thread(self) -> None:
        system.end_openmp_pool()
