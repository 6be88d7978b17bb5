"""Tries a kernel before its first use, and turns it off if it does not work on this machine.

There may be no compiler, torch's oneDNN ops are private and may change, and not every processor has every dtype.
"""

import logging
from collections.abc import Callable

from torch import Tensor

_log = logging.getLogger("omni_cpu")


def passes(kernel_name: str, trial: Callable[[], None]) -> bool:
    """Whether a trial of a kernel runs without an error. If not, a warning gives the cause."""
    try:
        trial()
    except (RuntimeError, AttributeError, OSError) as error:
        first_line = str(error).partition("\n")[0]
        _log.warning("%s is off, so a slower kernel runs: %s", kernel_name, first_line)
        return False
    return True


def check_close(result: Tensor, expected: Tensor, tolerance: float) -> None:
    """Fail the trial unless every value is within the tolerance. A NaN fails it too."""
    is_close = (result - expected).abs().max() <= tolerance
    if not is_close:
        raise RuntimeError("it gives a wrong result")
