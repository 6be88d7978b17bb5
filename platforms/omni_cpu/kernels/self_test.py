"""What the trials of the CPU's kernels share.

Each kernel is tried before its first use. There may be no compiler, torch's oneDNN ops are private and may change, and
not every processor has every dtype.
"""

from torch import Tensor

from omni_core.sdk import TrialError


def check_close(result: Tensor, expected: Tensor, tolerance: float) -> None:
    """Fail the trial unless every value is within the tolerance. A NaN fails it too."""
    is_close = (result - expected).abs().max() <= tolerance
    if not is_close:
        raise TrialError("it gives a wrong result")
