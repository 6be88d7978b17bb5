"""The host's processor."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from omni_core import GeneratorNoise, Memory, NoiseSource, OmniError, Platform
from omni_cpu import _process

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from omni_core import Settings


class CpuPlatform(Platform):
    name = "cpu"
    auto_priority = 0

    def discover(self) -> list[str]:
        return [_process.cpu_info("model name") or platform.processor() or platform.machine()]

    def memory(self, index: int) -> Memory:
        host = psutil.virtual_memory()
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
            return Memory(min(host.available, max(limit - used, 0)), min(host.total, limit))
        return Memory(host.available, host.total)

    def translate_error(self, error: BaseException) -> OmniError | None:
        return super().translate_error(error)

    def activate(self, settings: Settings) -> None:
        if settings.tuned:
            _process.keep_freed_memory()

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def empty_cache(self) -> None:
        _process.return_freed_memory()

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
        from omni_cpu._tuned import tune

        tune(module)

    def untune(self, module: torch.nn.Module) -> None:
        from omni_cpu._tuned import untune

        untune(module)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        from omni_cpu._attention import packed_attention

        return packed_attention(query, key, value, lengths, scale)

    def cached_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Sequence[int], scale: float
    ) -> Tensor | None:
        from omni_cpu._attention import cached_attention

        return cached_attention(query, keys, values, slots, lengths, scale)

    def park_thread(self) -> None:
        _process.end_openmp_pool()
