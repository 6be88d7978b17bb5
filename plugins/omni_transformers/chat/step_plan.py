"""Decides what each job of a batch does in a step: compute tokens, skip cached ones, or wait for another job's.

The first stage decides, and its plan travels with the hidden states. Each stage has a cache of its own, and they may
have evicted different pages. So in a pipeline, skipping takes a step of its own, in which every stage must agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from omni_core import RunnerSpec, Work
from omni_transformers.chat.prefix_cache import PrefixCache
from omni_transformers.chat.sequence import TokenSequence
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.limits import DETERMINISTIC_CHUNK


@dataclass
class StepPlan:
    """What the jobs do, by ticket. A job that is in neither table waits for this step."""

    spans: dict[int, tuple[int, int]] = field(default_factory=dict)  # the start and end of the tokens to compute
    skips: dict[int, set[int]] = field(default_factory=dict)  # the positions to which every stage so far can skip
    checkpoints: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of the sequences that are in prefill


class StepPlanner:
    """Plans the steps of one stage."""

    def __init__(self, sequences: Mapping[int, TokenSequence], decoder: Decoder, spec: RunnerSpec) -> None:
        """`sequences` is the runner's own table, by ticket."""
        self._sequences = sequences
        self._supports_chunks = decoder.supports_chunks
        self._states = decoder.packed.paged_cache.states if decoder.packed else None
        self._is_deterministic = spec.settings.deterministic
        self._is_pipeline = spec.stage[1] > 1

    def plan(self, batch: Sequence[Work], prefixes: PrefixCache | None) -> StepPlan:
        """Make the plan, on the first stage. `prefixes` is None if no tokens may be skipped."""
        plan = StepPlan()
        prefilling = []
        for work in self._with_room(batch):
            if work.position == len(self._sequences[work.ticket].tokens) - 1:
                plan.spans[work.ticket] = (work.position, work.position + 1)
            else:
                prefilling.append(work)

        keys_in_prefill = set()
        for work in sorted(prefilling, key=lambda work: -work.span):  # the largest chunk prefills a shared prompt
            sequence = self._sequences[work.ticket]
            if prefixes and self._position_of(work) < len(sequence.tokens) - 1:
                if self._look_up(work, prefixes, plan):
                    continue
                key = prefixes.next_key(sequence, self._position_of(work))
                if key in keys_in_prefill:
                    continue
                if key:
                    keys_in_prefill.add(key)
            start = self._position_of(work)
            plan.spans[work.ticket] = (start, self._end_of_chunk(sequence, start, work.span))
            plan.checkpoints[work.ticket] = sequence.checkpoints
        return plan

    def follow(self, plan: StepPlan, batch: Sequence[Work], prefixes: PrefixCache | None) -> None:
        """On a later stage, keep only those of the proposed skips that this stage can make too."""
        for work in batch:
            if work.ticket in plan.skips:
                found = prefixes.find(work.ticket, self._sequences[work.ticket], work.position) if prefixes else set()
                plan.skips[work.ticket] &= found
        for ticket, checkpoints in plan.checkpoints.items():
            self._sequences[ticket].checkpoints = checkpoints

    def position_without_span(self, work: Work, plan: StepPlan) -> int:
        """On the last stage, the position at which a job that has no span in this step goes on."""
        position = max(plan.skips.get(work.ticket) or {self._position_of(work)})
        if work.ticket in plan.skips:
            self._count_skipped(work, position)
        return position

    def _with_room(self, batch: Sequence[Work]) -> Sequence[Work]:
        """Leave out the jobs that must wait for slots of recurrent state, which the scheduler does not count."""
        if self._states is None:
            return batch
        waiting = self._states.without_room([work.ticket for work in batch if self._sequences[work.ticket].is_paged])
        return [work for work in batch if work.ticket not in waiting]

    def _position_of(self, work: Work) -> int:
        """Where a job stands. It is ahead of the engine's position if it has skipped tokens in this very step."""
        return max(work.position, self._sequences[work.ticket].skipped_to)

    def _look_up(self, work: Work, prefixes: PrefixCache, plan: StepPlan) -> bool:
        """Skip a job's cached tokens or, in a pipeline, propose that. Return whether it takes this whole step."""
        sequence = self._sequences[work.ticket]
        found = prefixes.find(work.ticket, sequence, self._position_of(work))
        furthest = max(found, default=0)
        if self._is_pipeline and furthest > sequence.offered_to:  # a later stage has refused any smaller one
            sequence.offered_to = furthest
            plan.skips[work.ticket] = found
            return True
        if found and not self._is_pipeline:
            self._count_skipped(work, furthest)
            sequence.skipped_to = furthest
        prefixes.skip_to(work.ticket, self._position_of(work))
        return False

    def _count_skipped(self, work: Work, position: int) -> None:
        sequence = self._sequences[work.ticket]
        if not sequence.was_suspended:  # after that, it finds its own pages
            sequence.cached_tokens += position - self._position_of(work)

    def _end_of_chunk(self, sequence: TokenSequence, start: int, allowed_tokens: int) -> int:
        length = len(sequence.tokens)
        if self._is_deterministic:
            # Rounding depends on the chunks, so they are fixed. A resumed reply is recomputed a token at a time.
            if start >= sequence.prompt_length:
                return start + 1
            length = sequence.prompt_length
            allowed_tokens = DETERMINISTIC_CHUNK
        if not self._supports_chunks or not sequence.is_paged:
            return length
        return min(start + allowed_tokens, length)
