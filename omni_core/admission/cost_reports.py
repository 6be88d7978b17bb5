"""Lets a preparer report what an input really costs while it decodes it, since a file's header may understate that."""

from collections.abc import Callable
from contextvars import ContextVar

# The engine sets this around `Preparer.prepare`.
cost_listener: ContextVar[Callable[[int | None, bool], None] | None] = ContextVar("cost_listener", default=None)


def report_preparation_cost(memory_needed: int | None = None, is_slow: bool = False) -> None:
    """Call this often in a `Preparer.prepare` that may take long, and with `is_slow` before work that is known to.

    `memory_needed` replaces the preparer's last estimate, and raises `QueueFullError` if there is no room. If the
    input proves large or slow, `prepare` is interrupted here, and is called again on a thread where it delays no small
    input. Outside `prepare` this does nothing.
    """
    listener = cost_listener.get()
    if listener:
        listener(memory_needed, is_slow)
