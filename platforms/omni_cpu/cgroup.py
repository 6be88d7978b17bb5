"""Reads the memory limit of the container that this process runs in."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from omni_core import Memory

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _MemoryFiles:
    """Where one version of cgroups keeps its memory figures."""

    limit: str
    usage: str
    statistics: str
    page_cache_entries: tuple[str, ...]  # the lines of `statistics` that count page cache


_VERSION_2 = _MemoryFiles(
    limit="memory.max",
    usage="memory.current",
    statistics="memory.stat",
    page_cache_entries=("inactive_file", "active_file"),
)
_VERSION_1 = _MemoryFiles(
    limit="memory/memory.limit_in_bytes",
    usage="memory/memory.usage_in_bytes",
    statistics="memory/memory.stat",
    page_cache_entries=("total_inactive_file", "total_active_file"),
)


def container_memory() -> Memory | None:
    """The free and total memory under the container's limit, or None if no container sets one."""
    for files in (_VERSION_2, _VERSION_1):
        with suppress(OSError, ValueError):  # no such cgroup, or the limit is "max"
            return _read_memory(files)
    return None


def _read_memory(files: _MemoryFiles) -> Memory:
    limit = int((_CGROUP / files.limit).read_text())
    used = int((_CGROUP / files.usage).read_text())
    # Page cache, such as that of weights that were just read, counts as free: Linux gives it up when asked.
    for line in (_CGROUP / files.statistics).read_text().splitlines():
        name, size = line.split()
        if name in files.page_cache_entries:
            used -= int(size)
    return Memory(free=max(limit - used, 0), total=limit)
