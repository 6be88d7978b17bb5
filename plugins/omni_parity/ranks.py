"""What the ranks of a target tell each other.

The leader is in parity's own process, and its traces are the target's. Each follower makes the same runs under the same
instruments, so it checks and corrects its own ops. After each run it hands its findings to the leader.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_core.sdk import current_ranks, resolve_settings
from omni_parity.capture.options import RunOptions
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.bit_check import BitCheck

_NOT_SETTINGS = ("name_suffix", "plugins", "probes", "transforms")


def ranks_in(settings: Mapping[str, Any]) -> int:
    """How many ranks a target with these keywords has."""
    given = {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
    chosen = resolve_settings(given, settings.get("plugins", ()))
    return chosen.tensor_parallel_size * chosen.sequence_parallel_size


def gather_findings(options: RunOptions | None) -> None:
    """Add what the followers have found in a run to what the leader has."""
    if current_ranks().count == 1 or options is None:
        return
    if options.inspection:
        _gather_faulty_ops(options.inspection.auditor)
    if options.bit_check:
        _gather_first_other_bits(options.bit_check)


def _gather_faulty_ops(auditor: Auditor) -> None:
    # A call cannot be pickled, so only the leader's findings get a reproducer.
    own = [replace(finding, call=None, sample=None) for finding in auditor.findings.values()]
    answers = current_ranks().exchange("faulty ops", (own, auditor.uncorrected_ops, auditor.num_checked))
    auditor.num_checked = sum(num_checked for _, _, num_checked in answers)
    for rank, (findings, uncorrected_ops, _) in enumerate(answers):
        auditor.uncorrected_ops |= uncorrected_ops
        for finding in findings:
            auditor.findings.setdefault(finding.op, finding).ranks.append(rank)
            if not finding.is_transfer:
                auditor.suspects.add(finding.op)


def _gather_first_other_bits(bit_check: BitCheck) -> None:
    causes = current_ranks().exchange("other bits", bit_check.cause)
    bit_check.cause = None
    for rank, cause in enumerate(causes):
        if cause and bit_check.cause is None:
            bit_check.cause = cause.model_copy(
                update={"evidence": f"on rank {rank}, {cause.evidence}", "ranks": [rank]}
            )
