"""What a check is, and what it is given. Importing this module loads no torch."""

import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hardware_report.results import Row
from omni_core import Platform, SetupError
from omni_core.sdk import choose_platform, format_bytes, resolve_settings
from omni_io import shareable_fast_paths

# The `omni` script is not on the path if the package was installed into a plain folder.
OMNI_COMMAND = (sys.executable, "-c", "from omni_core.cli import main; main()")


def is_accelerator(platform: Platform) -> bool:
    """Whether a platform is a real accelerator, and neither the CPU nor a simulated device."""
    return not platform.is_host and platform.auto_priority is not None  # `auto` never takes a simulated one


class SkipError(Exception):
    """Raised by a check that cannot run here. Its message is the reason."""


@dataclass(frozen=True)
class Options:
    """What the user has chosen for the whole report."""

    platform: str  # NAME or NAME:INDEX
    size: str  # of the models: "full" or "small"
    dtype: str
    time_limit: float | None  # in seconds, for each check; None leaves each its own


@dataclass(frozen=True)
class Context:
    """A check's view of the report."""

    options: Options
    folder: Path  # the check's own, which is removed after it

    def add(self, name: str, text: str = "", passed: bool | None = None, **figures: float) -> None:
        """Add a row to the check's results. It is kept even if the check then crashes. A failed row fails the check."""
        row = Row(name=name, text=text, passed=passed, figures=figures)
        with self._rows_file.open("a", encoding="utf-8") as file:
            file.write(row.model_dump_json() + "\n")

    def add_speedup(self, name: str, text: str, speedup: float, target: float | None, **figures: float) -> None:
        """Add a row with a speed-up. Its target, if it has one, passes or fails it only at the full size on an H100."""
        passed = None
        if target:
            text += f" The target on an H100 is {target:.3g}x."
            figures["target"] = target
            platform, index = choose_platform(self.options.platform)
            if self.options.size == "full" and "H100" in platform.discover()[index]:
                passed = speedup >= target
        self.add(name, text, passed, speedup=speedup, **figures)

    def add_fast_paths(self, name: str, fast_paths: Mapping[str, str], passed: bool | None = None) -> None:
        """Add a row that shows a result's record of fast paths."""
        lines = [f"{path}: {state}" for path, state in shareable_fast_paths(fast_paths).items()]
        self.add(name, "\n".join(lines) or "none was tried", passed)

    def rows(self) -> list[Row]:
        """The rows that have been added so far."""
        if not self._rows_file.exists():
            return []
        *whole_lines, _ = self._rows_file.read_bytes().split(b"\n")  # a crash may have cut the last one short
        return [Row.model_validate_json(line) for line in whole_lines]

    def open_device(self) -> tuple[Platform, int]:
        """Make the device ready, and return its platform and index. The check is skipped if the device is unusable.

        Call this before importing diffusers, which decides as it is imported whether to use a vendor's ops.
        """
        try:
            platform, index = choose_platform(self.options.platform)
        except SetupError as error:
            raise SkipError(str(error)) from None
        platform.activate(resolve_settings({"platform": self.options.platform}))
        platform.set_device(index)
        return platform, index

    def require_dtype(self, platform: Platform, index: int) -> None:
        """Skip the check if the device lacks the report's dtype."""
        dtypes = platform.dtypes(index)
        if self.options.dtype not in dtypes:
            raise SkipError(f"the device has no {self.options.dtype}; give --dtype one of: {', '.join(dtypes)}")

    def require_room(self, weight_bytes: int) -> None:
        """Skip the check unless the disk and the device can each hold a model's weights."""
        size = format_bytes(weight_bytes)
        if shutil.disk_usage(self.folder).free < weight_bytes:
            raise SkipError(f"the model needs {size} in {self.folder.parent}; TMPDIR chooses another folder")
        platform, index = choose_platform(self.options.platform)
        if platform.memory(index).free < weight_bytes:
            raise SkipError(f"the model's {size} do not fit in the device's free memory")

    @property
    def log_file(self) -> Path:
        """The file that takes the check's output. The report shows its end if the check fails."""
        return self.folder / "log.txt"

    @property
    def _rows_file(self) -> Path:
        return self.folder / "rows.jsonl"


@dataclass(frozen=True)
class Check:
    """One line of the report. `run` is called in a new process, so it must be picklable. It returns a summary."""

    name: str  # GROUP or GROUP-PART
    about: str
    run: Callable[[Context], str]
    time_limit: float = 300  # in seconds, unless the user gives one
