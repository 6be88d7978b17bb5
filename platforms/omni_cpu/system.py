"""What the CPU platform asks of Linux, glibc and GNU OpenMP. Where they are absent, these functions do nothing."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

_MIB = 2**20
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
# From omp.h.
_OMP_PAUSE_SOFT = 1

_IS_LINUX = sys.platform == "linux"
_process_symbols = ctypes.CDLL(None) if _IS_LINUX else None
# A line of /proc/self/maps for a file of weights. The hub's cache links these to blobs that are named by their hash.
_CHECKPOINT_MAPPING = re.compile(rb"^(\w+)-(\w+) .*(?:\.safetensors|/blobs/[0-9a-f]+)$", re.MULTILINE)


def _call_if_present(name: str, *arguments: int) -> None:
    """Call a C function of any library that the process has loaded."""
    function = getattr(_process_symbols, name, None)
    if function:
        function(*map(ctypes.c_long, arguments))


def cpu_info(field: str) -> str | None:
    """A field of /proc/cpuinfo, such as "model name", or None if there is none."""
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return None
    match = re.search(rf"^{field}\s*: (.+)", text, re.MULTILINE)
    if match is None:
        return None
    return match[1]


def keep_freed_memory() -> None:
    """Tell glibc to hold on to some freed memory, for the rest of the process.

    Otherwise it hands each layer's activations back to the system, and the next layer faults them in again.
    """
    _call_if_present("mallopt", _M_TRIM_THRESHOLD, 128 * _MIB)
    _call_if_present("mallopt", _M_TOP_PAD, 64 * _MIB)
    _call_if_present("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)


def return_freed_memory() -> None:
    """Give the freed memory that glibc holds back to the system."""
    _call_if_present("malloc_trim", 0)


def checkpoint_mappings() -> list[range]:
    """The ranges of addresses at which safetensors files are mapped into this process."""
    if not _IS_LINUX:
        return []
    mappings = _CHECKPOINT_MAPPING.findall(Path("/proc/self/maps").read_bytes())
    return [range(int(start, 16), int(end, 16)) for start, end in mappings]


def drop_pages(address: int, size: int) -> None:
    """Free the whole pages in a part of a mapped file. They are read from the file again if they are touched."""
    start = (address + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        _call_if_present("madvise", start, end - start, mmap.MADV_DONTNEED)


def end_openmp_pool() -> None:
    """End the calling thread's pool of OpenMP threads. A new one starts when the thread next computes.

    Each thread that computes has its own pool. Once the pools have more threads than there are cores, all of them stop
    spinning between ops, which slows every step.
    """
    _call_if_present("omp_pause_resource_all", _OMP_PAUSE_SOFT)
