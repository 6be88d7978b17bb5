"""What the check of single ops can find."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from omni_parity.ops.checks.sampling import Sample
from omni_parity.ops.op_call import OpCall

FaultKind = Literal["noise", "precision", "kernel"]


class Place(NamedTuple):
    """Where in a run something happened."""

    module: str | None  # the innermost one, or None for the code between modules
    step: int


class Layout(NamedTuple):
    """Where a tensor was in memory. Some faults show only with certain strides."""

    device: str
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Fault:
    """What is wrong with one call of an op."""

    kind: FaultKind
    evidence: str
    # The relative error, and the most that a correct kernel makes. The defaults are for a fault that has no size.
    error: float = 1.0
    limit: float = 1e-6
    is_largest_error: bool = False  # whether those two are of the worst element, and not the root mean square


@dataclass
class Finding:
    """An op that went wrong, once or many times."""

    op: str
    fault: Fault  # of its first wrong call
    place: Place  # of that call
    call: OpCall | None = None  # that call, on copies of its inputs on the host
    sample: Sample | None = None  # the part of that call that was checked, which may be all of it
    layouts: list[Layout] = field(default_factory=list)  # of that call's inputs
    is_transfer: bool = False  # whether the op is a transfer to the host, which the host cannot do in its place
    ranks: list[int] = field(default_factory=list)  # on which it was wrong, if the target has several
    num_calls: int = 0  # that were wrong
    error_ratios: dict[Place, float] = field(default_factory=dict)  # the worst error over its limit, at each place
