"""The platform that computes on the host's processor. Importing this module loads no torch."""

import platform

from omni_core import GeneratorNoise, Kernels, Memory, NoiseSource, Settings
from omni_core.sdk import HostPlatform
from omni_cpu import system
from omni_cpu.cgroup import container_memory


class CpuPlatform(HostPlatform):
    """One device, which is all of the host's cores and memory."""

    name = "cpu"
    auto_priority = 0  # `auto` takes it only if no accelerator is usable
    _is_tuned = False  # until a worker activates it

    def discover(self) -> list[str]:
        return [system.cpu_info("model name") or platform.processor() or platform.machine()]

    def memory(self, index: int) -> Memory:
        host = super().memory(index)
        container = container_memory()
        if container is None:
            return host
        return Memory(free=min(host.free, container.free), total=min(host.total, container.total))

    def activate(self, settings: Settings) -> None:
        self._is_tuned = settings.tuned
        if settings.tuned:
            system.keep_freed_memory()

    def empty_cache(self) -> None:
        system.return_freed_memory()

    def host_noise(self, seed: int) -> NoiseSource:
        if not self._is_tuned:
            return GeneratorNoise("host", seed, "cpu")
        from omni_cpu.kernels.exponential import TunedHostNoise

        return TunedHostNoise(seed)

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        """The device is the host, so its own stream is the host's."""
        return self.host_noise(seed)

    def kernels(self) -> Kernels:
        from omni_cpu.kernel_set import CpuKernels

        return CpuKernels(fuses_ops=self._is_tuned)

    def park_thread(self) -> None:
        system.end_openmp_pool()
