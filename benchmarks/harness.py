"""Times contenders against each other. Each has its own process, and they take turns, so noise hits all alike."""

import multiprocessing
import resource
import statistics
import time
from contextlib import ExitStack

from rich.console import Console
from rich.table import Table


def _serve(connection, build, arguments):
    run = build(*arguments)
    for job in iter(connection.recv, None):
        started = time.perf_counter()
        value = run(*job)
        seconds = time.perf_counter() - started
        connection.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, value))


class Contender:
    """`build(*arguments)` runs once in a new process, and returns the function to time."""

    def __init__(self, build, *arguments):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, arguments))
        self._process.start()
        theirs.close()
        self.peak_mib = self.value = None

    def time(self, *job):
        self._connection.send(job)
        seconds, self.peak_mib, self.value = self._connection.recv()
        return seconds

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._connection.send(None)
        self._process.join()


def race(entries, rounds):
    """`entries` maps a label to (build, arguments, job). Returns the contenders and each one's time in each round."""
    with ExitStack() as stack:
        contenders = {
            label: stack.enter_context(Contender(build, *args)) for label, (build, args, _) in entries.items()
        }
        times = {label: [] for label in entries}
        for _ in range(rounds + 1):
            for label, (_, _, job) in entries.items():
                times[label].append(contenders[label].time(*job))
    return contenders, {label: seconds[1:] for label, seconds in times.items()}  # the first round warms up


def speedup(baseline, ours):
    """The median of the rounds' ratios, and their range."""
    ratios = [theirs / mine for theirs, mine in zip(baseline, ours, strict=True)]
    return statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"


def matmul_peak():
    """GFLOP/s of the best float32 matmul that torch has here, by MKL or by oneDNN."""
    import torch

    size = 2048
    matrix = torch.randn(size, size)
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, size)
    ways = [lambda: matrix @ matrix, lambda: torch.ops.mkldnn._linear_pointwise(matrix, packed, None, "none", [], "")]
    times = []
    for way in ways * 15:
        started = time.perf_counter()
        way()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times) / 1e9


class Report:
    def __init__(self):
        self._table = Table("Measure", "Result", "Target", "Notes")
        self._missed = False

    def add(self, measure, value, *, at_least=None, at_most=None, notes=""):
        missed = (at_least is not None and value < at_least) or (at_most is not None and value > at_most)
        target = f">= {at_least}" if at_least is not None else f"<= {at_most}" if at_most is not None else ""
        self._table.add_row(measure, f"{value:.3g}", f"{target} MISSED" if missed else target, notes)
        self._missed |= missed

    def finish(self):
        Console(width=140).print(self._table)
        raise SystemExit(int(self._missed))
