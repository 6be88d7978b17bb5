"""Workers as child processes on this machine."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from omni_core.errors import SetupError
from omni_core.executors.cores import usable_cores
from omni_core.executors.supervisor import ReplicaHandle, SupervisedExecutor

# `multiprocessing` is not used to start workers, because it would run the user's script again in each.
_COMMAND = [sys.executable, "-P", "-c", "from omni_core.executors.worker_loop import main; main()"]


class ProcessExecutor(SupervisedExecutor):
    """Starts a process for each stage of each replica, and joins the stages with pipes."""

    name = "process"

    def launch(self, replica: int) -> ReplicaHandle:
        first_worker = replica * self.depth
        specs = [self.pickled_spec(stage, self._device_of(first_worker + stage)) for stage in range(self.depth)]
        # Pipe i leads to stage i, and the last pipe leads back to the engine.
        readers, writers = zip(*(Pipe(duplex=False) for _ in range(self.depth + 1)), strict=True)
        children = [self._start_child(spec, readers[stage], writers[stage + 1]) for stage, spec in enumerate(specs)]
        return ReplicaHandle(writers[0], readers[-1], partial(_kill, children), partial(_exit_reason, children))

    def _start_child(self, spec: bytes, inbox: Connection, outbox: Connection) -> subprocess.Popen[bytes]:
        """Start one worker, and hand it the two connections, which are then closed in this process."""
        descriptors = [inbox.fileno(), outbox.fileno()]
        # It gets its own process group, so that Ctrl-C reaches only the parent.
        child = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, pass_fds=descriptors, process_group=0)
        assert child.stdin is not None
        with inbox, outbox, suppress(BrokenPipeError):
            child.stdin.write(pickle.dumps((sys.path, spec, self._threads_per_worker(), *descriptors)))
            child.stdin.flush()
        return child

    def _device_of(self, worker: int) -> int:
        platform = self.spec.platform
        first = self.spec.device_index
        if platform.is_host:
            return first
        needed = self.replicas * self.depth
        available = len(platform.discover()) - first
        if needed > available:
            raise SetupError(
                f"{needed} workers need a device each, and {platform.name} has {available} from index {first} on"
            )
        return first + worker

    def _threads_per_worker(self) -> int | None:
        """An equal share of the cores, or None if the user has chosen the number."""
        if "OMP_NUM_THREADS" in os.environ:
            return None
        return max(usable_cores() // (self.replicas * self.depth), 1)


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
        child.wait()
        assert child.stdin is not None
        with suppress(BrokenPipeError):
            child.stdin.close()


def _exit_reason(children: list[subprocess.Popen[bytes]]) -> str | None:
    """How a child ended, or None if all are running. A signal is named first, as its neighbours then exit too."""
    statuses = [child.returncode for child in children if child.poll() is not None]
    if not statuses:
        return None
    if min(statuses) < 0:
        return f"signal {signal.Signals(-min(statuses)).name}"
    return f"exit status {max(statuses)}"
