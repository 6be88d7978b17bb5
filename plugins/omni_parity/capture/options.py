"""What the watcher can do to a run, besides recording its noise and its steps."""

from collections import Counter
from dataclasses import dataclass, field

from omni_parity.capture.stored.trace import PassKey, PassSketches, TensorInfo, Trace
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.ops.jitter import Jitter


@dataclass
class Inspection:
    """A close look at one run: which passes to examine, and what was found.

    In a sampled pass, every op is checked. The pass is also calibrated: it is run with and without jitter, to measure
    how far rounding moves each module's output.
    """

    sampled_passes: frozenset[PassKey]
    jitter: Jitter
    auditor: Auditor = field(default_factory=Auditor)
    effort: int = 1  # how many times the usual size the sample of a large op may have
    close_look: frozenset[tuple[PassKey, str]] = frozenset()  # these modules get far larger samples, in these passes
    runs_as_deployed: bool = False  # whether each pass also runs with no instrument; a script has no other such run
    deployed_outputs: dict[PassKey, list[TensorInfo]] = field(default_factory=dict)  # of those runs
    passes_with_logits: set[PassKey] = field(default_factory=set)  # whose first output there has that name
    has_regions: bool = False  # whether any module of the model is compiled
    # The sketches of each sampled pass with the compiler off, and with it on. It is empty if nothing is compiled.
    compiled_passes: dict[PassKey, tuple[PassSketches, PassSketches]] = field(default_factory=dict)
    # How far jitter moved each module's output and arguments, by the pass's module and then by the inner one.
    jitter_distances: dict[str, dict[str, float]] = field(default_factory=dict)
    # The passes that ran on their own inputs, because the recorded ones were not kept or had other shapes.
    unforced_passes: set[PassKey] = field(default_factory=set)


@dataclass(frozen=True)
class RunOptions:
    """With the defaults, no module is hooked and no op is touched. Only the noise and the steps are copied."""

    budget: float  # the bytes of tensors that the trace may keep
    reference: Trace | None = None  # its noise replaces the run's own
    tokens: list[int] | None = None  # the reply is made to follow these
    kept_step: int | None = None  # the index of a step whose output and noise are kept, whatever the budget
    is_reply: bool = False  # whether the steps are logits, whose likely tokens are then kept; the driver sets it
    forces_steps: bool = False  # whether each step hands on the reference's output, where that was kept
    # Record the inputs and outputs of each pass, and a sketch of each module's output. With a reference, each pass is
    # also forced: it gets the reference's inputs, and hands on the reference's outputs.
    record_passes: bool = False
    without_compiler: bool = False  # a run that has hooks or looks at ops is always without it
    host_ops: frozenset[str] = frozenset()  # these ops are computed on the host
    jitter: Jitter | None = None  # perturbs every op inside a module, for the whole run
    inspection: Inspection | None = None  # without `record_passes`, it checks just the ops between the passes
    bit_check: BitCheck | None = None  # gets every op; it needs `record_passes` to name the module


def sample_passes(trace: Trace) -> frozenset[PassKey]:
    """The first, the middle and the last pass of each module."""
    counts = Counter(model_pass.module for model_pass in trace.passes)
    sampled = set()
    for module, count in counts.items():
        for ordinal in (0, count // 2, count - 1):
            sampled.add(PassKey(module, ordinal))
    return frozenset(sampled)
