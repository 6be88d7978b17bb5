"""Times contenders against each other. Each has its own process, and they take turns, so noise affects all alike."""

import importlib
import io
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table


def peak_memory_mib():
    """The most memory that this process has had resident so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _time_on_request(connection, build, build_arguments):
    """The loop of a contender's process. Each message is the arguments of one run, and None ends it."""
    run = build(*build_arguments)
    for run_arguments in iter(connection.recv, None):
        started = time.perf_counter()
        value = run(*run_arguments)
        seconds = time.perf_counter() - started
        connection.send((seconds, peak_memory_mib(), value))


class Contender:
    """Something to time. `build(*build_arguments)` runs once in a new process, and returns the function to time."""

    def __init__(self, build, *build_arguments):
        context = multiprocessing.get_context("spawn")
        self._connection, childs_end = context.Pipe()
        self._process = context.Process(target=_time_on_request, args=(childs_end, build, build_arguments))
        self._process.start()
        childs_end.close()
        self.peak_mib = None  # of its process, after the last run
        self.value = None  # what the last run returned

    def time(self, *run_arguments):
        """Run the function once, and return the seconds that it took."""
        self._connection.send(run_arguments)
        seconds, self.peak_mib, self.value = self._connection.recv()
        return seconds

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._connection.send(None)
        self._process.join()


def race(entries, rounds):
    """Time each contender once in each round, after one round to warm up.

    `entries` maps a label to (build, its arguments, the arguments of each run). Two dicts come back, both by label: the
    contenders, and their times in each round.
    """
    contenders = {}
    times = {label: [] for label in entries}
    with ExitStack() as stack:
        for label, (build, build_arguments, _) in entries.items():
            contenders[label] = stack.enter_context(Contender(build, *build_arguments))
        for round_number in range(rounds + 1):
            for label, (_, _, run_arguments) in entries.items():
                seconds = contenders[label].time(*run_arguments)
                if round_number > 0:
                    times[label].append(seconds)
    return contenders, times


def speedup(baseline_times, our_times):
    """The median over the rounds of the baseline's time divided by ours, and the range of that ratio as text."""
    ratios = [baseline / ours for baseline, ours in zip(baseline_times, our_times, strict=True)]
    return statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"


@contextmanager
def checkout_of(commit):
    """Yield a temporary folder that has the files of one of the project's commits."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parent.parent)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield folder


def use_checkout(folder):
    """Make this process import the project from a folder of `checkout_of`. With None, it uses the installed one."""
    if folder:
        sys.path[:0] = [folder, f"{folder}/platforms", f"{folder}/plugins", f"{folder}/examples/omni-platform-sim"]
        assert importlib.import_module("omni_core").__file__.startswith(folder)


def matmul_peak():
    """The GFLOP/s of the fastest float32 matmul that torch has on this machine, by MKL or by oneDNN."""
    import torch

    size = 2048
    matrix = torch.randn(size, size)
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, size)

    def by_mkl():
        return matrix @ matrix

    def by_onednn():
        return torch.ops.mkldnn._linear_pointwise(matrix, packed, None, "none", [], "")

    times = []
    for _ in range(15):
        for multiply in (by_mkl, by_onednn):
            started = time.perf_counter()
            multiply()
            times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times) / 1e9


class Report:
    """A table of results, each with the target that it should meet."""

    def __init__(self):
        self._table = Table("Measure", "Result", "Target", "Notes")
        self._has_missed = False

    def add(self, measure, value, *, at_least=None, at_most=None, notes=""):
        target = ""
        if at_least is not None:
            target = f">= {at_least}"
        elif at_most is not None:
            target = f"<= {at_most}"
        is_too_low = at_least is not None and value < at_least
        is_too_high = at_most is not None and value > at_most
        if is_too_low or is_too_high:
            target += " MISSED"
            self._has_missed = True
        self._table.add_row(measure, f"{value:.3g}", target, notes)

    def finish(self):
        """Print the table and exit, with status 1 if a target was missed."""
        Console(width=140).print(self._table)
        raise SystemExit(int(self._has_missed))
