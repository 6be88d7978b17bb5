"""What every check is given, and how a check fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from omni_core.errors import describe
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

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """A block of the kit's own code, such as a reference. The backend is off, and is not blamed for an error."""
        with self.platform.host_context():
            try:
                yield
            except CheckFailure:
                raise
            except Exception as error:
                fix = "not a kernel; if the backend changes how torch computes on the CPU, undo that in `host_context`"
                raise HostFailure(f"the kit's own code failed on the host, with {describe(error)}", fix) from error

    def sample(self, *shape: int, seed: int = 0) -> torch.Tensor:
        """Standard normal values on the host, the same in every run."""
        with self.on_host():
            return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# A check passes by returning, perhaps with a detail for the report. It fails by raising `CheckFailure`.
Check = Callable[[Subject], str | None]


class CheckFailure(Exception):
    """A check has failed. The message says what was seen, and then what to fix."""

    def __init__(self, seen: str, fix: str) -> None:
        super().__init__(f"{seen}. Fix: {fix}")


class HostFailure(CheckFailure):
    """The kit's own code has failed on the host, so the check says nothing about the device's kernels."""
