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
    """Starts a process for each rank of each stage of each replica, and joins them with pipes."""

    name = "process"
    starts_ranks = True

    def launch(self, replica: int) -> ReplicaHandle:
        layout = self.spec.layout
        specs = {
            (stage, rank): self.pickled_spec(stage, self._device_of(layout.worker_number(replica, stage, rank)), rank)
            for stage in range(layout.stages)
            for rank in range(layout.ranks)
        }
        # Pipe i leads to stage i, and the last pipe leads back to the engine.
        readers, writers = zip(*(Pipe(duplex=False) for _ in range(self.depth + 1)), strict=True)
        children = []
        for stage in range(layout.stages):
            of_leader = [readers[stage], writers[stage + 1]]
            for rank in range(1, layout.ranks):
                to_follower, to_leader = Pipe()
                of_leader.append(to_follower)
                children.append(self._start_child(specs[stage, rank], rank, [to_leader]))
            children.append(self._start_child(specs[stage, 0], 0, of_leader))
        return ReplicaHandle(writers[0], readers[-1], partial(_kill, children), partial(_exit_reason, children))

    def _start_child(self, spec: bytes, rank: int, connections: list[Connection]) -> subprocess.Popen[bytes]:
        """Start one worker, and hand it its connections, which are then closed in this process."""
        descriptors = [connection.fileno() for connection in connections]
        # It gets its own process group, so that Ctrl-C reaches only the parent.
        child = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, pass_fds=descriptors, process_group=0)
        assert child.stdin is not None
        with suppress(BrokenPipeError):
            arguments = (sys.path, spec, self._threads_per_worker(), rank, self.spec.layout.ranks, descriptors)
            child.stdin.write(pickle.dumps(arguments))
            child.stdin.flush()
        for connection in connections:
            connection.close()
        return child

    def _device_of(self, worker: int) -> int:
        platform = self.spec.platform
        first = self.spec.device_index
        if platform.is_host:
            return first
        needed = self.spec.layout.num_workers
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
        return max(usable_cores() // self.spec.layout.num_workers, 1)


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
    for child in children:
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
