"""What every check is given, and how a check fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from omni_core.platform import Platform
from omni_core.settings import Settings
from omni_core.testing.reference import CpuReference


@dataclass(frozen=True)
class Subject:
    """The device that is being checked."""

    platform: Platform
    index: int
    settings: Settings
    plugins: list[object]  # those that were given, besides the installed ones
    keywords: dict[str, Any]  # the settings as they were given, with which an `Omni` opens on this device
    reference: CpuReference

    @property
    def device(self) -> torch.device:
        return self.platform.device(self.index)

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes that the platform says the device has."""
        return [getattr(torch, name) for name in self.platform.dtypes(self.index)]


# A check passes by returning, perhaps with a detail for the report. It fails by raising `CheckFailure`.
Check = Callable[[Subject], str | None]


class CheckFailure(Exception):
    """A check has failed. The message says what was seen, and then what to fix."""

    def __init__(self, seen: str, fix: str) -> None:
        super().__init__(f"{seen}. Fix: {fix}")


def sample(*shape: int, seed: int = 0) -> torch.Tensor:
    """Standard normal values on the host, the same in every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
