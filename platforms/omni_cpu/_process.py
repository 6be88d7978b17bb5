"""Process-level tuning of glibc's allocator and GNU OpenMP. Where either is absent, this does nothing."""

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OMP_PAUSE_SOFT = 1
_symbols = ctypes.CDLL(None) if sys.platform == "linux" else None


def _call(name: str, *arguments: int) -> None:
    if function := getattr(_symbols, name, None):
        function(*arguments)


def cpu_info(field: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{field}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return None


def keep_freed_memory() -> None:
    """By default freed activations go back to the kernel, and every layer then pays for page faults again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 256 << 20)
    _call("mallopt", _M_TOP_PAD, 64 << 20)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def end_openmp_pool() -> None:
    """Each thread that computes gets its own pool. With more pool threads than cores, all stop spinning between ops."""
    _call("omp_pause_resource_all", _OMP_PAUSE_SOFT)
