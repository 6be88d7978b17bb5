"""The signals that stop the server, the phases of a stop, and how the process exits while it is not serving."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType

import psutil

EXIT_STATUS: dict[int, int] = {signal.SIGINT: 130, signal.SIGTERM: 0, signal.SIGHUP: 0}
# SIGHUP says that a terminal has closed. Without one it asks for a reload, and there is nothing to reload.
_HAS_TERMINAL = any(os.isatty(descriptor) for descriptor in range(3))
SignalHandler = Callable[[int, FrameType | None], None]


@dataclass
class Shutdown:
    """The phases of a stop, in order."""

    is_announced: bool = False  # the server is no longer ready, but still takes requests
    has_begun: bool = False  # it takes no more, and the work under way may finish
    out_of_time: asyncio.Event = field(default_factory=asyncio.Event)  # what is left is cancelled


def handle_signals_with(handler: SignalHandler) -> None:
    """Set the handler of the signals that stop the server."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if _HAS_TERMINAL and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as `nohup` leaves it
        signal.signal(signal.SIGHUP, handler)
    else:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the workers inherit this


def exit_at_once(number: int, frame: FrameType | None) -> None:
    """End the workers and this process, for a signal that comes while there is no work to save.

    An exception would be raised at some point inside a library's import or cleanup, which may print it, take it for
    a failure to load, or swallow it.
    """
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            worker.kill()
    os._exit(EXIT_STATUS[number])


def exit_with_cleanup(number: int, frame: FrameType | None) -> None:
    """Exit by an exception, so that open engines are closed. A second signal ends the process at once."""
    handle_signals_with(exit_at_once)
    sys.exit(EXIT_STATUS[number])
