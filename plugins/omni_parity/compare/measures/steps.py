"""Gives each step of a free run its error, and the tolerance that jitter earns it."""

from itertools import accumulate

from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.measures.metrics import step_errors
from omni_parity.ops.jitter import rounding_error
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import StepError

# A free run may be this many times further off than jitter took it. One jittered run is only one sample.
FREE_RUN_MARGIN = 10


def measure_steps(
    reference: Trace, same_inputs: Trace, repaired: Trace, jittered: Trace | None, epsilon: float
) -> list[StepError]:
    """The error at each step, before and after the faulty ops were moved to the host, and its tolerance."""
    largest_so_far = [0.0]
    if jittered is not None and reference.steps:
        # The jittered run has hooks on its modules. If hooks happen to cure a fault, it lands near the reference and
        # far from the candidate. So the smaller of the two distances is taken as the effect of jitter.
        pairs = zip(step_errors(repaired, jittered), step_errors(reference, jittered), strict=False)
        largest_so_far = list(accumulate(map(min, pairs), max)) or [MAX_DISTANCE]

    steps = []
    errors = zip(step_errors(reference, same_inputs), step_errors(reference, repaired), strict=True)
    for index, (error, repaired_error) in enumerate(errors):
        # Two runs may begin to diverge one step apart, so a step gets the effect of jitter up to the next.
        effect = largest_so_far[min(index + 1, len(largest_so_far) - 1)]
        tolerance = min(FREE_RUN_MARGIN * max(effect, rounding_error(epsilon)), MAX_DISTANCE)
        steps.append(StepError(step=index + 1, error=error, mended_error=repaired_error, band=tolerance))
    return steps


def first_drifting_step(steps: list[StepError]) -> int | None:
    return next((step.step for step in steps if step.mended_error > step.band), None)
