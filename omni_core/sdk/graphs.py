"""Device graphs, for a platform whose module works as `torch.cuda` does."""

from collections.abc import Callable
from typing import Any


def capture_torch_graph(module: Any, graph: Any, work: Callable[[], object]) -> Callable[[], object]:
    """Capture work into an empty graph, such as a `torch.cuda.CUDAGraph`, and return the function that launches it."""
    # An error is raised only for what this thread does, since another engine may be using the device.
    with module.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay
