"""Starts child processes that end with their parent, and hands each its connections."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from omni_core.executors.cores import usable_cores

Child = subprocess.Popen[bytes]
# `multiprocessing` is not used, because it would run the user's script again in each child.
_COMMAND = [sys.executable, "-P", "-c", "from omni_core.executors.children import main; main()"]


def start_child(work: Callable[..., object], connections: Sequence[Connection]) -> Child:
    """Call a picklable function in a new process, with these connections as its arguments. They are closed here."""
    descriptors = [connection.fileno() for connection in connections]
    data = pickle.dumps(sys.path) + pickle.dumps((work, descriptors))
    # It gets its own process group, so that Ctrl-C reaches only the parent.
    child = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, pass_fds=descriptors, process_group=0)
    assert child.stdin is not None
    with suppress(BrokenPipeError):
        child.stdin.write(data)
        child.stdin.flush()
    for connection in connections:
        connection.close()
    return child


def kill_children(children: Sequence[Child]) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.wait()
        assert child.stdin is not None
        with suppress(BrokenPipeError):
            child.stdin.close()


def threads_for_each(num_processes: int) -> int | None:
    """An equal share of the cores, or None if the user has chosen the number."""
    return None if "OMP_NUM_THREADS" in os.environ else max(usable_cores() // num_processes, 1)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes again, so this returns when the parent is gone
    os._exit(1)


def main() -> None:
    """The entry point of a child, which gets its work on standard input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals the whole group, and the parent drains
    sys.path[:] = pickle.load(sys.stdin.buffer)
    work, descriptors = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    work(*map(Connection, descriptors))
    os._exit(0)
