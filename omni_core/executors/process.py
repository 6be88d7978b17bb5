"""Workers as child processes on this machine."""

import signal
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from omni_core.errors import SetupError
from omni_core.executors.children import Child, kill_children, start_child, threads_for_each
from omni_core.executors.supervisor import ReplicaHandle, SupervisedExecutor
from omni_core.executors.worker_loop import run_follower, run_worker
from omni_core.ranks.group import Ranks
from omni_core.runner import RunnerSpec


class ProcessExecutor(SupervisedExecutor):
    """Starts a process for each rank of each stage of each replica, and joins them with pipes."""

    name = "process"
    starts_ranks = True

    def launch(self, replica: int) -> ReplicaHandle:
        layout = self.spec.layout
        threads = threads_for_each(layout.num_workers)
        specs = {}
        for stage in range(layout.stages):
            for rank in range(layout.ranks):
                device_index = device_of_worker(self.spec, layout.worker_number(replica, stage, rank))
                specs[stage, rank] = self.pickled_spec(stage, device_index, rank)

        # Pipe i leads to stage i, and the last pipe leads back to the engine.
        readers, writers = zip(*(Pipe(duplex=False) for _ in range(layout.stages + 1)), strict=True)
        children = []
        for stage in range(layout.stages):
            of_leader = [readers[stage], writers[stage + 1]]
            for rank in range(1, layout.ranks):
                to_follower, to_leader = Pipe()
                of_leader.append(to_follower)
                follow = partial(_follow, specs[stage, rank], threads, rank, layout.ranks)
                children.append(start_child(follow, [to_leader]))
            children.append(start_child(partial(_lead, specs[stage, 0], threads), of_leader))
        return ReplicaHandle(writers[0], readers[-1], partial(kill_children, children), partial(_exit_reason, children))


def device_of_worker(spec: RunnerSpec, worker: int) -> int:
    """The index of the device for one of the workers on this machine, counting up from the spec's."""
    platform = spec.platform
    first = spec.device_index
    if platform.is_host:
        return first
    needed = spec.layout.num_workers
    available = len(platform.discover()) - first
    if needed > available:
        raise SetupError(
            f"{needed} workers need a device each, and {platform.name} has {available} from index {first} on"
        )
    return first + worker


def _lead(spec: bytes, threads: int | None, inbox: Connection, outbox: Connection, *followers: Connection) -> None:
    run_worker(spec, threads, inbox, outbox, Ranks(0, len(followers) + 1, followers))


def _follow(spec: bytes, threads: int | None, rank: int, num_ranks: int, leader: Connection) -> None:
    run_follower(spec, threads, Ranks(rank, num_ranks, [leader]))


def _exit_reason(children: list[Child]) -> str | None:
    """How a child ended, or None if all are running. A signal is named first, as its neighbours then exit too."""
    statuses = [child.returncode for child in children if child.poll() is not None]
    if not statuses:
        return None
    if min(statuses) < 0:
        return f"signal {signal.Signals(-min(statuses)).name}"
    return f"exit status {max(statuses)}"
