"""The chat runner. One step takes a chunk of each prompt, and one token of each reply, through the model.

A job is one reply. Its sequence is its prompt, followed by the tokens that have been chosen so far. Its position is
the number of those tokens whose keys and values are in the KV cache.

1. Prefill: the job skips the tokens that are cached already. Each step then reads a chunk of the rest, of the size that
   the scheduler allows.
2. The step that reaches the end of the sequence chooses the next token, and returns it as the outcome's `carry`.
3. Decode: the engine sends that `carry` back with the job's next step, which appends it and reads it. Then 2 again.

A job that is suspended loses its pages and keeps its tokens and its reply. It resumes with 1, for its whole sequence.

In a pipeline, each stage has a runner with some of the layers. Only the last one chooses tokens, and the `carry` is
how the others learn of them.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import Batch, ChatRequest, Outcome, Prepared, Runner, RunnerSpec, StageOutput, Work
from omni_core.sdk import Probes
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.chat.decoder_choice import choose_decoder
from omni_transformers.chat.prefix_cache import PrefixCache
from omni_transformers.chat.prompt import Prompt
from omni_transformers.chat.replies import Replies
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.chat.stages import load_stage
from omni_transformers.chat.step_plan import StepPlan, StepPlanner
from omni_transformers.chat.warm_up import start_compiling, start_replaying
from omni_transformers.compiled import without_compiler
from omni_transformers.loading import COMPONENT
from omni_transformers.settings import TextSettings
from omni_transformers.transfers import Transfers
from omni_transformers.vision.decoder import MixedDecoder
from omni_transformers.vision.reader import load_picture_reader


class _Activations(NamedTuple):
    """What one stage hands to the next."""

    plan: StepPlan
    hidden_states: list[Tensor]  # of each pass through the model


class ChatRunner(Runner[ChatRequest, Prompt]):
    """Generates replies with a causal language model, or with one pipeline stage of it."""

    synchronizes = True

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = Transfers(spec)
        self._backends = Backends(spec)
        with self._backends.context():
            picture_reader, _ = load_picture_reader(spec.model, spec.settings)
            self._stage = load_stage(spec, reads_pictures=picture_reader is not None)  # the whole model, or one stage
            # The decoder calls the model, and keeps the KV cache.
            with without_compiler(self._stage.model):
                self._decoder, num_logits = choose_decoder(self._stage, self._backends, spec, picture_reader)
            start_compiling(self._decoder, self._stage, spec)
            self._can_replay = start_replaying(self._decoder, self._stage, spec)
        self.cache_tokens = self._decoder.cache_tokens
        self._probes.attach({COMPONENT: self._stage.model})

        self._prefixes = None
        if self._decoder.paged_cache and spec.settings.section(TextSettings).enable_prefix_caching:
            self._prefixes = PrefixCache(self._decoder.paged_cache, spec.settings.deterministic)
        self._sequences: dict[int, TokenSequence] = {}  # by ticket
        self._planner = StepPlanner(self._sequences, self._decoder.supports_chunks, spec)
        self._replies = Replies(spec, self._transfers, num_logits) if self._stage.is_last else None

    def step(self, batch: Batch[ChatRequest, Prompt]) -> list[Outcome] | StageOutput[ChatRequest, Prompt]:
        for work in batch.work:
            self._update_sequence(work)
        may_take_shortcuts = not self._probes.need_every_pass()
        prefixes = self._prefixes if may_take_shortcuts else None
        if isinstance(batch, StageOutput):
            plan, incoming = batch.activations
            self._planner.follow(plan, batch.work, prefixes)
        else:
            plan, incoming = self._planner.plan(batch.work, prefixes), None
        spans = [self._span_of(work.ticket, plan) for work in batch.work if work.ticket in plan.reads]
        spans.sort(key=lambda span: span.scores_prompt)  # the order of their passes

        if self._replies is None:
            hidden_states = self._transfers.download(self._run_model(spans, incoming, may_take_shortcuts))
            self._publish(self._spans_with_finite_states(spans, hidden_states), prefixes)
            return StageOutput(batch.work, _Activations(plan, hidden_states))

        self._replies.draw_ahead(spans)
        logits = self._run_model(spans, incoming, may_take_shortcuts)
        for index, (span, *_) in enumerate(self._passes(spans)):
            if span.scores_prompt:
                logits[index] = self._replies.score_prompt(span, logits[index])
        outcomes = self._replies.finish_step(spans, logits, self._sequences)
        self._publish([span for span in spans if not outcomes[span.ticket].error], prefixes)
        return [self._complete_outcome(work, outcomes.get(work.ticket), plan) for work in batch.work]

    def suspend(self, ticket: int) -> None:
        self._decoder.release(ticket)
        if ticket in self._sequences:
            self._sequences[ticket].suspend()

    def release(self, ticket: int) -> None:
        self._sequences.pop(ticket, None)
        self._decoder.release(ticket)
        if self._replies:
            self._replies.release(ticket)
        self._probes.finish(ticket)

    def _update_sequence(self, work: Work[ChatRequest, Prompt]) -> None:
        """Bring a job's sequence up to date with what its last step has chosen or skipped."""
        if work.start and work.ticket not in self._sequences:  # a job that is retried or resumed has started already
            self._start(work.ticket, work.start)
        if isinstance(work.carry, NextToken):
            self._sequences[work.ticket].add(work.carry)
        if self._prefixes:
            self._prefixes.skip_to(work.ticket, work.position)

    def _start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> None:
        tokens = prepared.payload.tokens
        if self._replies:
            tokens = self._replies.start(ticket, prepared)
        request = prepared.request
        sequence = TokenSequence(tokens, request.cache_salt, prepared.payload.pictures)
        sequence.scores_prompt = request.echo and request.logprobs is not False
        sequence.is_paged = not (sequence.pictures and isinstance(self._decoder, MixedDecoder))
        self._sequences[ticket] = sequence

    def _span_of(self, ticket: int, plan: StepPlan) -> Span:
        positions = plan.reads[ticket]
        sequence = self._sequences[ticket]
        length = sequence.prompt_length
        scores_prompt = sequence.scores_prompt and positions.start < length - 1 and len(sequence.tokens) == length
        return Span(ticket, positions.start, positions.stop, sequence.tokens, length, scores_prompt, sequence.pictures)

    def _passes(self, spans: list[Span]) -> list[list[Span]]:
        if self._spec.settings.deterministic:  # rounding depends on which sequences share a pass
            return [[span] for span in spans]
        shared = [span for span in spans if not span.scores_prompt]
        apart = [[span] for span in spans if span.scores_prompt]
        return [shared, *apart] if shared else apart

    def _run_model(self, spans: list[Span], incoming: list[Tensor] | None, may_take_shortcuts: bool) -> list[Tensor]:
        """Take the spans through this stage's layers, and return a tensor for each pass through the model.

        On the last stage that is a row of logits for each span. On the others it is hidden states for the next stage.
        """
        may_replay = self._can_replay and may_take_shortcuts
        passes = self._passes(spans)
        outputs = []
        with self._backends.context():
            for index, spans_of_pass in enumerate(passes):
                output = self._decoder.forward(spans_of_pass, incoming[index] if incoming else None, may_replay)
                is_used_at_once = self._stage.is_last and len(passes) == 1
                outputs.append(output if is_used_at_once else output.clone())  # a replay reuses its buffers
        return outputs

    def _spans_with_finite_states(self, spans: list[Span], hidden_states: list[Tensor]) -> list[Span]:
        finite_spans = []
        for spans_of_pass, states in zip(self._passes(spans), hidden_states, strict=True):
            slices = PackedRow(spans_of_pass).slices
            finite_spans += [span for span in spans_of_pass if torch.isfinite(states[slices[span.ticket]]).all()]
        return finite_spans

    def _publish(self, spans: list[Span], prefixes: PrefixCache | None) -> None:
        """Share the pages that these spans have filled. Their numbers are finite, so they can harm no other request."""
        if prefixes:
            for span in spans:
                prefixes.publish(span, self._sequences[span.ticket])

    def _complete_outcome(self, work: Work, outcome: Outcome | None, plan: StepPlan) -> Outcome:
        """Add the job's share of the cache to its outcome. A job that has read nothing has no outcome yet."""
        if outcome is None:
            outcome = Outcome(work.ticket, self._planner.position_without_reading(work, plan))
        if outcome.error and self._prefixes:
            self._prefixes.unpublish(work.ticket)  # the fault may lie in a page that it found
        num_unread = len(self._sequences[work.ticket].tokens) - outcome.position
        return replace(outcome, cache_tokens=self._decoder.cache_share(work.ticket) + num_unread)
