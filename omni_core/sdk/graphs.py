"""Device graphs, for a platform whose module works as `torch.cuda` does."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from omni_core.ranks.group import current_ranks

_SYNC_WARNING = "called a synchronizing"  # how torch's sync debug mode reports that the host has waited


@dataclass(eq=False)
class _Pool:
    """The memory that graphs share for their temporary tensors. It ends with its last graph, and so does this."""

    handle: Any
    stream: Any  # memory is used again only by captures on the same stream


@dataclass(frozen=True)
class _Launch:
    """Launches a graph. A graph holds only addresses, so this keeps the work alive, and with it the work's tensors."""

    graph: Any
    work: Callable[[], object]
    pool: _Pool

    def __call__(self) -> None:
        self.graph.replay()


# By thread and device. One thread launches its graphs one after another, so they can share memory.
_pools: WeakValueDictionary[tuple[threading.Thread, int], _Pool] = WeakValueDictionary()


def capture_torch_graph(module: Any, graph: Any, work: Callable[[], object]) -> Callable[[], object]:
    """Capture work into an empty graph, such as a `torch.cuda.CUDAGraph`, and return the function that launches it.

    The work is first run as usual, so that kernels compile and libraries make their handles. If it waits for the
    device, this raises `NotImplementedError` without trying, because a failed capture spoils the device's state.
    """
    if _waits_for_device(module, work) and _waits_for_device(module, work):  # a first run may wait while it tunes
        raise NotImplementedError("it waits for the device in the middle of a step")
    try:
        return _capture(module, graph, work)
    except Exception:
        _capture(module, type(graph)(), lambda: None)  # the device's generator fails until a capture succeeds
        raise


def _capture(module: Any, graph: Any, work: Callable[[], object]) -> _Launch:
    key = (threading.current_thread(), module.current_device())
    pool = _pools.pop(key, None) or _Pool(module.graph_pool_handle(), module.Stream())
    with (
        module.stream(module.current_stream()),  # a failed capture would leave the thread on the capture's stream
        # An error is raised only for what this thread does, since another engine may be using the device.
        module.graph(graph, pool=pool.handle, stream=pool.stream, capture_error_mode="thread_local"),
    ):
        work()
    _pools[key] = pool
    return _Launch(graph, work, pool)


def _waits_for_device(module: Any, work: Callable[[], object]) -> bool:
    """Run the work, and return whether it made the host wait.

    The debug mode holds for the whole process. So it is set to warn, as errors would fail other threads' requests.
    """
    waiting_threads = set()
    show_warning = warnings.showwarning

    def note_wait(message: Warning | str, *details: Any) -> None:
        if _SYNC_WARNING in str(message):
            waiting_threads.add(threading.current_thread())
        else:
            show_warning(message, *details)

    previous_mode = module.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
        warnings.showwarning = note_wait  # type: ignore[assignment]
        module.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            module.set_sync_debug_mode(previous_mode)
    # The work may hold collectives, so every rank must run it equally often.
    return any(current_ranks().exchange("a graph's first run", threading.current_thread() in waiting_threads))
