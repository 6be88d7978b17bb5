"""Workers as child processes on this machine."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

from omni_core.errors import SetupError
from omni_core.host import usable_cores
from omni_core.remote import Chain, RemoteExecutor

# Not `multiprocessing`, which would run the user's script again in each worker.
_COMMAND = [sys.executable, "-P", "-c", "from omni_core.stage import main; main()"]


class ProcessExecutor(RemoteExecutor):
    name = "process"

    def launch(self, replica: int) -> Chain:
        specs = [self.pickled_spec(stage, self._device(replica * self.depth + stage)) for stage in range(self.depth)]
        pipes = [Pipe(duplex=False) for _ in range(self.depth + 1)]  # each is (reader, writer)
        children: list[subprocess.Popen[bytes]] = []
        for stage, spec in enumerate(specs):
            ends = (pipes[stage][0], pipes[stage + 1][1])
            numbers = [end.fileno() for end in ends]
            # In its own group, so that Ctrl-C reaches the parent only.
            child = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, pass_fds=numbers, process_group=0)
            children.append(child)
            with ends[0], ends[1], suppress(BrokenPipeError):
                assert child.stdin is not None
                child.stdin.write(pickle.dumps((sys.path, spec, self._threads_for_each(), *numbers)))
                child.stdin.flush()

        def stop() -> None:
            for child in children:
                child.kill()
                child.wait()
                with suppress(BrokenPipeError):
                    child.stdin.close()  # type: ignore[union-attr]

        def obituary() -> str | None:
            ended = sorted(status for child in children if (status := child.poll()) is not None)
            if not ended:
                return None
            return f"signal {signal.Signals(-ended[0]).name}" if ended[0] < 0 else f"exit status {ended[-1]}"

        return Chain(pipes[0][1], pipes[-1][0], stop, obituary)

    def _device(self, worker: int) -> int:
        platform, first = self.spec.platform, self.spec.device_index
        if platform.resource == "CPU":  # they all share it
            return first
        wanted, have = self.replicas * self.depth, len(platform.discover()) - first
        if wanted > have:
            raise SetupError(
                f"{wanted} workers need a device each, and {platform.name} has {have} from index {first} on"
            )
        return first + worker

    def _threads_for_each(self) -> int | None:
        if "OMP_NUM_THREADS" in os.environ:
            return None
        return max(usable_cores() // (self.replicas * self.depth), 1)
