"""Runs a recorded request on the candidate, gives it the reference's inputs, and measures the gap of each run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from omni_core import RequestKind
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.causes import Evidence, noise_cause
from omni_parity.compare.measures.metrics import first_difference, step_errors
from omni_parity.compare.measures.outputs import output_gap
from omni_parity.compare.setup.differences import prompt_difference
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.ops.jitter import Jitter, coarsest_epsilon
from omni_parity.ops.sketch import MAX_DISTANCE

SPARE_BYTES = 2**24  # the candidate's trace may be so much larger than its share of the recording's size


class Replay(NamedTuple):
    """A recorded request to run again."""

    recorded: Trace
    options: RunOptions | None  # with none, nothing watches it
    changed_fields: Mapping[str, object]


class Candidate(Protocol):
    """What a check needs of the target under test. `Target` implements and describes it."""

    kind: RequestKind
    dtype: str
    batch_size: int
    is_bit_exact: bool

    @property
    def transfer_fault(self) -> str | None: ...

    @property
    def host_seconds(self) -> float: ...

    def new_bit_check(self) -> BitCheck: ...

    def spell(self, ids: list[int]) -> str: ...

    def replay(self, recorded: Trace, label: str, options: RunOptions | None, **changed_fields: object) -> Trace: ...

    def replay_together(self, replays: Sequence[Replay], label: str) -> list[Trace]: ...


class CaseRuns:
    """The candidate's runs of one request. Once a source of difference is taken away, later runs are free of it."""

    def __init__(self, reference: Trace, recording: Recording, candidate: Candidate, least_jitter: float) -> None:
        self.reference = reference
        self.reference_dtype = recording.dtype
        self.candidate = candidate
        self.kind = candidate.kind.name
        self.epsilon = coarsest_epsilon(recording.dtype, candidate.dtype)
        self.jitter = Jitter(recording.dtype, candidate.dtype, least_jitter)
        self.is_checked_inside = bool(reference.steps and reference.passes)
        self._token_texts = recording.token_texts
        self._options = RunOptions(budget=2 * reference.store.num_bytes + SPARE_BYTES, reference=reference)
        self._changed_fields: dict[str, object] = {}

    def options(self, **changes: Any) -> RunOptions:
        """The options of the next run, with some changed."""
        return replace(self._options, **changes)

    def replay(self, options: RunOptions | None, **changed_fields: object) -> Replay:
        """The request, to be run beside others."""
        return Replay(self.reference, options, self._changed_fields | changed_fields)

    def run(self, label: str, **options: Any) -> Trace:
        """Make a watched run. `label` names it on a progress bar, and the keywords are fields of `RunOptions`."""
        return self.candidate.replay(self.reference, label, self.options(**options), **self._changed_fields)

    @cached_property
    def jittered(self) -> Trace:
        """A run in which every op's result is moved by one rounding error. A reply follows the recorded tokens."""
        return self.run(
            "with jitter", jitter=self.jitter, tokens=self.reference.token_ids() if self.kind == CHAT else None
        )

    def keep_parting_step(self, deployed: Trace) -> None:
        """Have later runs keep the logits and the noise of the step at which a reply takes another token."""
        if self.kind == CHAT:
            self._options = self.options(kept_step=first_difference(self.reference.token_ids(), deployed.token_ids()))

    def run_as_deployed(self, label: str = "as deployed") -> Trace:
        return self.candidate.replay(self.reference, label, None, **self._changed_fields)

    def run_without_compiler(self) -> Trace:
        return self.run("without the compiler", without_compiler=True)

    def output_gap(self, trace: Trace) -> float:
        """The relative error of a run's output. A run that failed has the largest possible."""
        if trace.failure:
            return MAX_DISTANCE
        return output_gap(self.kind, self.reference, trace)

    def gap(self, trace: Trace) -> float:
        """The largest relative error of a run's steps and output."""
        errors = step_errors(self.reference, trace)[: self._last_comparable_step(trace)]
        return max([self.output_gap(trace), *errors])

    def _last_comparable_step(self, trace: Trace) -> int | None:
        """The step at which a chat reply takes another token, if it does. After it, the runs have different inputs."""
        if self.kind != CHAT:
            return None
        index = first_difference(self.reference.token_ids(), trace.token_ids())
        return None if index is None else index + 1

    def use_recorded_prompt(self, watched: Trace, evidence: Evidence) -> None:
        """If the candidate made other tokens of the prompt, note that, and give later runs the recorded ones."""
        recorded_ids = self.reference.prompt_ids
        if not watched.prompt_ids or watched.prompt_ids == recorded_ids:
            return
        spell = self.candidate.spell if self._token_texts else None
        evidence.setup.insert(0, prompt_difference(recorded_ids, watched.prompt_ids, self._token_texts, spell))
        if self.kind == CHAT:
            self._changed_fields = {"prompt": recorded_ids, "messages": None, "chat_template_kwargs": None}
        elif self.kind == EMBEDDING:
            self._changed_fields = {"input": recorded_ids, "prompt_name": None}

    def use_recorded_noise(self, watched: Trace, evidence: Evidence) -> Trace:
        """Return a run that had the reference's noise. If the watched run had other noise, that is a cause."""
        if watched.failure:
            last_step: float = len(watched.steps) - 1
        else:
            last_step = self._last_comparable_step(watched) or math.inf
        cause = noise_cause(self.reference, watched, self.epsilon, last_step)
        if cause is None:
            return watched
        same_noise = self.run("with the recorded noise")
        cause.add_proof(gap_before=self.gap(watched), gap_after=self.gap(same_noise))
        evidence.causes.append(cause)
        return same_noise

    def use_recorded_tokens(self, same_noise: Trace) -> Trace:
        """Return a run in which a chat reply follows the recorded tokens, so that every step can be compared."""
        if self.kind != CHAT:
            return same_noise
        self._options = replace(self._options, tokens=self.reference.token_ids())
        return self.run("under the recorded tokens")

    def use_host_for(self, op: str, **options: Any) -> Trace:
        """Return a run in which the host computes one more op. The keywords are as for `run`."""
        self._options = replace(self._options, host_ops=self._options.host_ops | {op})
        return self.run(f"with {op} on the host", **options)
