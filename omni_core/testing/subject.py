"""What every check gets, and how it fails."""

from dataclasses import dataclass
from typing import Any

import torch

from omni_core.platform import Platform
from omni_core.settings import Settings


class Nonconformity(Exception):
    """Its text says what was seen, and then what to fix."""


def require(condition: object, seen: str, fix: str) -> None:
    if not condition:
        raise Nonconformity(f"{seen}. Fix: {fix}")


@dataclass(frozen=True)
class Subject:
    platform: Platform
    index: int
    settings: Settings
    keywords: dict[str, Any]  # that open an `Omni` on it

    @property
    def device(self) -> torch.device:
        return self.platform.device(self.index)

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, name) for name in self.platform.dtypes(self.index)]


def sample(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
