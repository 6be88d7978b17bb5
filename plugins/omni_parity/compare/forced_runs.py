"""Forces the candidate along the recording, and checks its ops and the outputs of its modules.

Checking every op whole is slow. So ops are checked only in a sample of the passes, and a large op only in a sample of
its elements. The run is repeated if the modules show that those samples have missed something.
"""

from collections.abc import Callable
from typing import NamedTuple

from omni_parity.capture.options import Inspection, sample_passes
from omni_parity.capture.trace import PassKey, Trace
from omni_parity.compare.deviations import Deviation, ModuleComparison, compare_compiled, compare_modules
from omni_parity.ops.allowance import HostAllowance
from omni_parity.ops.audit import Auditor
from omni_parity.ops.jitter import Jitter

_MAX_RUNS = 4


class ForcedRun(NamedTuple):
    trace: Trace
    inspection: Inspection
    modules: ModuleComparison
    compiled: list[Deviation]  # of compiled code, from the same code uncompiled


def inspect_forced_runs(
    reference: Trace,
    run: Callable[[Inspection], Trace],
    jitter: Jitter,
    epsilon: float,
    host_seconds: float,
    has_other_setup: bool,
) -> ForcedRun:
    """Return the last run, which has learnt from the others where to look."""
    sampled_passes = sample_passes(reference)
    suspects: frozenset[str] = frozenset()
    close_look: frozenset[tuple[PassKey, str]] = frozenset()
    for _ in range(_MAX_RUNS):
        auditor = Auditor(suspects, HostAllowance(host_seconds))
        inspection = Inspection(sampled_passes, jitter, auditor, close_look=close_look)
        trace = run(inspection)
        modules = compare_modules(reference, trace, inspection, epsilon)
        if not modules.deviations or auditor.allowance.is_spent:
            break

        first = modules.deviations[0]
        places = frozenset((first.pass_key, module) for module in (first.module, first.culprit))
        if auditor.suspects != suspects:  # an op may have been wrong before it was first caught
            suspects = frozenset(auditor.suspects)
        elif first.argument or auditor.uncorrected_ops:
            break
        elif first.pass_key not in sampled_passes:
            sampled_passes |= {first.pass_key}
            close_look |= places
        elif auditor.num_sampled and not has_other_setup and not places <= close_look:
            close_look |= places
        else:
            break
    return ForcedRun(trace, inspection, modules, compare_compiled(trace, inspection, epsilon))
