"""What the tuned path asks of Linux, glibc and GNU OpenMP. Where they are absent, this does nothing."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_symbols = ctypes.CDLL(None) if sys.platform == "linux" else None


def _call(name: str, *arguments: int) -> None:
    if function := getattr(_symbols, name, None):
        function(*map(ctypes.c_long, arguments))


def cpu_info(field: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{field}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return None


def keep_freed_memory() -> None:
    """Else glibc hands each layer's activations back to the system, and the next layer faults them in again."""
    for option, mebibytes in ((_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 64), (_M_MMAP_THRESHOLD, 32)):
        _call("mallopt", option, mebibytes << 20)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def checkpoint_mappings() -> list[range]:
    """The addresses at which safetensors files are mapped."""
    maps = Path("/proc/self/maps").read_bytes() if _symbols else b""
    # The hub's cache links to blobs that are named by their hash.
    spans = re.findall(rb"^(\w+)-(\w+) .*(?:\.safetensors|/blobs/[0-9a-f]+)$", maps, re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def drop_pages(address: int, size: int) -> None:
    """Of a mapped file. They are read from it again if they are touched."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        _call("madvise", start, end - start, mmap.MADV_DONTNEED)


def end_openmp_pool() -> None:
    """Each thread that computes gets its own pool. With more pool threads than cores, all stop spinning between ops."""
    _call("omp_pause_resource_all", _OMP_PAUSE_SOFT)
