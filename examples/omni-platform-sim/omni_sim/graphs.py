"""Device graphs, with a real device's rules.

A graph keeps kernels and the addresses of their tensors, and none of the Python that launched them. While one is being
captured, the host may not wait for the device or copy to it.
"""

import threading
from collections.abc import Callable

_this_thread = threading.local()


def capture(work: Callable[[], object]) -> Callable[[], None]:
    """Run the work, and return a function that runs its kernels again on the same memory."""
    kernels: list[Callable[[], object]] = []
    _this_thread.kernels = kernels
    try:
        work()
    finally:
        _this_thread.kernels = None

    def launch() -> None:
        for kernel in kernels:
            kernel()

    return launch


def is_capturing() -> bool:
    return getattr(_this_thread, "kernels", None) is not None


def add_kernel(kernel: Callable[[], object]) -> None:
    """Add a kernel to the graph that is being captured."""
    _this_thread.kernels.append(kernel)


def refuse_while_capturing(action: str) -> None:
    if is_capturing():
        raise RuntimeError(f"SIM-E400 {action} is not permitted while a graph is being captured")
