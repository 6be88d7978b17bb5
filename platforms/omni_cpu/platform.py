"""The host's processor."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from omni_core import GeneratorNoise, Memory, NoiseSource, OmniError, Platform
from omni_cpu import system

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core import Settings


_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit, of the use and of its parts, and the parts that are page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("inactive_file", "active_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_inactive_file", "total_active_file"),
    ),
)


def _container_memory() -> Memory | None:
    """None if no container sets a limit. Page cache, such as of weights that were just read, counts as free."""
    for limit_file, usage_file, parts_file, cache_parts in _MEMORY_FILES:
        with suppress(OSError, ValueError):
            limit = int((_CGROUP / limit_file).read_text())
            used = int((_CGROUP / usage_file).read_text())
            for line in (_CGROUP / parts_file).read_text().splitlines():
                name, size = line.split()
                if name in cache_parts:
                    used -= int(size)
            return Memory(max(limit - used, 0), limit)
    return None


class CpuPlatform(Platform):
    name = "cpu"
    auto_priority = 0
    is_host = True

    def discover(self) -> list[str]:
        return [system.cpu_info("model name") or platform.processor() or platform.machine()]

    def memory(self, index: int) -> Memory:
        host = psutil.virtual_memory()
        container = _container_memory()
        if container is None:
            return Memory(host.available, host.total)
        return Memory(min(host.available, container.free), min(host.total, container.total))

    def translate_error(self, error: BaseException) -> OmniError | None:
        return super().translate_error(error)

    def activate(self, settings: Settings) -> None:
        if settings.tuned:
            system.keep_freed_memory()

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def empty_cache(self) -> None:
        system.return_freed_memory()

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        return GeneratorNoise("host", seed, "cpu")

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
        from omni_cpu.tuned_weight import tune

        tune(module)

    def untune(self, module: torch.nn.Module) -> None:
        from omni_cpu.tuned_weight import untune

        untune(module)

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
