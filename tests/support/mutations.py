"""Damaged copies of a file, and a cap on what reading each may cost."""

import random
import resource
import time
from contextlib import contextmanager, suppress

import psutil

from omni_core import InvalidRequestError

EXTREMES = (
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\0\0\xff\xff",
    b"\xff\x7f\0\0",
    b"\4\0\0\4",
    b"\0\1",
)


def mutations(whole, count, seed=0):
    """Copies with bytes changed, set to extremes, removed or repeated, most often in the header."""
    generator = random.Random(seed)
    for _ in range(count):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(min(generator.choice([48, 400, len(data)]), len(data)))
            piece = data[start : start + generator.randint(1, 40)]
            extreme = generator.choice(EXTREMES)
            edits = [(1, generator.randbytes(1)), (len(extreme), extreme), (len(piece), b""), (0, piece * 20)]
            [(length, new)] = generator.choices(edits, weights=[5, 4, 1, 1])
            data[start : start + length] = new
        yield bytes(data)


@contextmanager
def capped(megabytes=500, cpu_seconds=3):
    """Make allocations fail beyond this much more memory, and fail if the block keeps its thread busy for too long."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 2**20, before[1]))
    started = time.thread_time()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.thread_time() - started < cpu_seconds


def results_of(read, files):
    """What `read` gives for the files that it does not refuse. Any other error, or too high a cost, fails the test."""
    results = []
    for file in files:
        with capped(), suppress(InvalidRequestError):
            results.append(read(file))
    return results
