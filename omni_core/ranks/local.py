"""Makes this process the leader of some ranks, for tools that must be in the same process as their model."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from omni_core.errors import OmniError
from omni_core.executors.children import kill_children, start_child, threads_for_each
from omni_core.ranks.group import Ranks, set_current_ranks
from omni_core.startup.registry import Registry


@contextmanager
def local_ranks(count: int, follow: Callable[[], object]) -> Iterator[Ranks]:
    """Start the other ranks as child processes, each of which calls `follow`, and end them when the block ends.

    On each rank, an engine with the `inline` executor and this many ranks in its settings is then that rank of the
    model. All must be given the same requests, one at a time. This process may have no other engine meanwhile.
    """
    import torch

    threads = threads_for_each(count)
    pickled = pickle.dumps(follow)
    with ExitStack() as cleanup:
        cleanup.callback(_leave_process_group)
        followers = []
        for rank in range(1, count):
            to_follower, to_leader = Pipe()
            followers.append(cleanup.enter_context(to_follower))
            child = start_child(partial(_follow, pickled, threads, rank, count), [to_leader])
            cleanup.callback(kill_children, [child])
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        ranks = Ranks(0, count, followers)
        cleanup.callback(set_current_ranks, Ranks())
        set_current_ranks(ranks)
        yield ranks


def _follow(pickled: bytes, threads: int | None, rank: int, count: int, leader: Connection) -> None:
    Registry()  # its hooks must run before torch is imported
    import torch

    torch.set_num_threads(threads or torch.get_num_threads())
    set_current_ranks(Ranks(rank, count, [leader]))
    with suppress(OmniError):  # the leader has it too
        pickle.loads(pickled)()


def _leave_process_group() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()
