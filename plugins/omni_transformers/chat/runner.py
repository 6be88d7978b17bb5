"""The chat runner. One step takes chunks of prompts, and one token of every other sequence, through the model.

A job generates one reply. Its sequence is its prompt, followed by the tokens that have been sampled so far. Its
position is the number of those tokens whose keys and values are in the KV cache.

1. Prefill: the job skips the tokens that are cached already. Each step then computes a chunk of the rest, of the size
   that the scheduler allows.
2. Sampling: the step that reaches the end of the sequence samples the next token, and returns it as its `carry`.
3. Decode: the engine sends that `carry` back with the job's next step, which appends and computes it. Then 2 again.

On an accelerator, the launcher has usually begun step 3 before the engine asks for it. Under speculation, step 3 may
compute some guessed tokens too, and then gives several.

A job that is suspended loses its pages, and keeps its tokens and its output. It resumes with 1, for its whole sequence.
In a pipeline, each stage has a runner with some of the layers. Only the last one samples, and the `carry` is how the
others learn of its tokens.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from omni_core import Batch, ChatRequest, Outcome, Prepared, Runner, RunnerSpec, SetupError, StageOutput, Work
from omni_core.sdk import Probes, Transfers, listed_loras, record_fast_path
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.chat.launcher import Launcher
from omni_transformers.chat.model_passes import ModelInput, ModelPasses
from omni_transformers.chat.prefix_cache import PrefixCache
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.chat.step_plan import StepPlan, StepPlanner
from omni_transformers.compiled import without_compiler
from omni_transformers.decoding.decoder_choice import choose_decoder
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.decoding.warm_up import start_compiling, start_graphs
from omni_transformers.model.loading import COMPONENT
from omni_transformers.model.stages import load_stage
from omni_transformers.output.processor import OutputProcessor
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.recurrent.layers import without_fallback_warnings
from omni_transformers.sampling.sampled_tokens import SampledToken
from omni_transformers.settings import TextSettings
from omni_transformers.speculation.speculator import Speculator, load_drafter
from omni_transformers.vision.decoder import MixedDecoder
from omni_transformers.vision.reader import load_picture_reader


class _PreparedBatch(NamedTuple):
    """A batch, with what each of its jobs does in this step."""

    work: tuple[Work[ChatRequest, Prompt], ...]
    plan: StepPlan
    model_input: ModelInput
    prefixes: PrefixCache | None  # None if this step may neither take nor share cached pages


class _Activations(NamedTuple):
    """What one stage hands to the next."""

    plan: StepPlan
    hidden_states: list[Tensor]  # of each pass through the model


class ChatRunner(Runner[ChatRequest, Prompt]):
    """Generates replies with a causal language model, or with one pipeline stage of it."""

    synchronizes = True

    def __init__(self, spec: RunnerSpec) -> None:
        self._probes = Probes(spec.probes)
        self._is_pipeline = spec.stage[1] > 1
        self._transfers = Transfers(spec)
        backends = Backends(spec)
        with backends.context(), without_fallback_warnings():
            picture_reader, _ = load_picture_reader(spec.model, spec.settings)
            drafter = load_drafter(spec)
            stage = load_stage(spec, reads_pictures=picture_reader is not None)  # the whole model, or one stage
            # The decoder calls the model, and keeps the KV cache.
            with without_compiler(stage.model):
                self._decoder, num_logits = choose_decoder(stage, backends, spec, picture_reader)
            self._output_processor = OutputProcessor(spec, self._transfers, num_logits) if stage.is_last else None
            start_compiling(self._decoder, stage, spec)
            start_graphs(self._decoder, stage, self._output_processor.sampler if self._output_processor else None, spec)
        self.cache_tokens = self._decoder.cache_tokens
        self._probes.attach({COMPONENT: stage.model})

        self._prefixes = _prefix_cache_of(self._decoder, spec)
        self._rope_threshold = self._decoder.packed.rope_threshold if self._decoder.packed else None
        self._sequences: dict[int, TokenSequence] = {}  # by ticket
        self._planner = StepPlanner(self._sequences, self._decoder, spec)
        self._passes = ModelPasses(self._decoder, backends, spec)
        self._launcher = (
            Launcher(self._decoder, self._passes, self._output_processor, spec) if self._output_processor else None
        )
        self._speculator = None
        if drafter and self._output_processor:
            if self._decoder.packed is None:
                raise SetupError("speculation cannot be used, as the model takes the plain path, which cannot go back")
            self._speculator = Speculator(drafter, self._decoder.packed, self._output_processor, self._sequences, spec)

    def step(self, batch: Batch[ChatRequest, Prompt]) -> list[Outcome] | StageOutput[ChatRequest, Prompt]:
        prepared = self._prepare(batch)
        if self._launcher is None:
            return self._run_earlier_stage(prepared)
        spans = prepared.model_input.spans
        speculator = self._speculator if prepared.model_input.allow_graphs else None
        outcomes = speculator.step(spans) if speculator and not self._launcher.has_launched(spans) else None
        if outcomes is None:
            model_output = self._launcher.run_model(prepared.model_input)
            tokens = self._launcher.sample(model_output, not (speculator and speculator.expects_drafts(spans)))
            outcomes = [self._add_token(span, sampled) for span, sampled in zip(spans, tokens, strict=True)]
        return self._finish_step(prepared, outcomes)

    def suspend(self, ticket: int) -> None:
        self._decoder.release(ticket)
        if self._launcher:
            self._launcher.forget(ticket)
        if self._speculator:
            self._speculator.suspend(ticket)
        if ticket in self._sequences:
            self._sequences[ticket].suspend()

    def release(self, ticket: int) -> None:
        self.suspend(ticket)
        self._sequences.pop(ticket, None)
        if self._speculator:
            self._speculator.release(ticket)
        if self._output_processor:
            self._output_processor.release(ticket)
        self._probes.finish(ticket)

    def _prepare(self, batch: Batch[ChatRequest, Prompt]) -> _PreparedBatch:
        """Update the sequences, and plan which of their tokens to compute. A later stage follows the first's plan."""
        for work in batch.work:
            self._update_sequence(work)

        allow_graphs_and_cache = not self._probes.need_every_pass()
        prefixes = self._prefixes if allow_graphs_and_cache else None
        if isinstance(batch, StageOutput):
            plan, incoming = batch.activations
            self._planner.follow(plan, batch.work, prefixes)
        else:
            ready = self._output_processor.ready(batch.work) if self._output_processor else batch.work
            plan, incoming = self._planner.plan(ready, prefixes), None
        model_input = ModelInput(self._spans_of(plan), incoming, allow_graphs_and_cache)
        return _PreparedBatch(batch.work, plan, model_input, prefixes)

    def _update_sequence(self, work: Work[ChatRequest, Prompt]) -> None:
        """Bring a job's sequence up to date with what its last step has sampled or skipped."""
        if work.start and work.ticket not in self._sequences:  # a job that is retried or resumed has started already
            self._start(work.ticket, work.start)
        sequence = self._sequences[work.ticket]
        if isinstance(work.carry, NextToken):
            sequence.add(work.carry)
        if self._outgrows_short_rope(sequence, len(sequence.tokens)):
            if work.carry:
                self.suspend(work.ticket)
            sequence.switch_to_long_rope()
        if self._prefixes and self._is_pipeline:  # the stages may have agreed on a skip
            self._prefixes.skip_to(work.ticket, work.position)

    def _outgrows_short_rope(self, sequence: TokenSequence, length: int) -> bool:
        """Whether a sequence of this length needs other rotary frequencies than it has had."""
        if self._rope_threshold is None or sequence.has_long_rope:
            return False
        return length > self._rope_threshold and sequence.is_paged

    def _start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> None:
        tokens = prepared.payload.tokens
        if self._output_processor:
            tokens = self._output_processor.start(ticket, prepared)
        request = prepared.request
        sequence = TokenSequence(tokens, request.cache_salt, prepared.payload.pictures, listed_loras(request.lora))
        sequence.needs_prompt_logprobs = request.scores_prompt
        sequence.is_paged = not (sequence.pictures and isinstance(self._decoder, MixedDecoder))
        self._sequences[ticket] = sequence

    def _spans_of(self, plan: StepPlan) -> list[Span]:
        """The spans to compute, in the order of their passes, and within a pass in the order of a `PackedRow`."""
        spans = [self._sequences[ticket].span(ticket, start, end) for ticket, (start, end) in plan.spans.items()]
        spans.sort(key=lambda span: (span.needs_prompt_logprobs, span.end - span.start, span.end))
        return spans

    def _run_earlier_stage(self, prepared: _PreparedBatch) -> StageOutput[ChatRequest, Prompt]:
        """Run the layers of a pipeline stage other than the last, and return their hidden states for the next."""
        outputs = self._passes.run(prepared.model_input)
        # On the host a download copies nothing, and a graph uses its buffer again.
        hidden_states = self._transfers.download([output.clone() for output in outputs])
        if prepared.prefixes:  # numbers that are not finite would harm other requests
            for span in self._passes.with_finite_states(prepared.model_input.spans, hidden_states):
                prepared.prefixes.publish(span, self._sequences[span.ticket])
        return StageOutput(prepared.work, _Activations(prepared.plan, hidden_states))

    def _add_token(self, span: Span, sampled: SampledToken) -> Outcome:
        """Add any sampled token to a job's output."""
        assert self._output_processor is not None
        cache_tokens = self._decoder.cache_share(span.ticket) + len(span.tokens) - span.end
        return self._output_processor.record(span, sampled, self._sequences[span.ticket], cache_tokens)

    def _finish_step(self, prepared: _PreparedBatch, of_spans: list[Outcome]) -> list[Outcome]:
        """Return the outcome of every job, whether it has computed a span, skipped cached tokens or waited."""
        outcomes = {}
        for span, outcome in zip(prepared.model_input.spans, of_spans, strict=True):
            if self._speculator:
                self._speculator.add_counts(outcome)
                span = span._replace(end=outcome.position)
            outcome = self._share_pages(span, outcome, prepared.prefixes)
            if outcome.carry and self._outgrows_short_rope(self._sequences[span.ticket], outcome.position + 1):
                outcome = replace(outcome, position=0)
            outcomes[span.ticket] = outcome
        return [outcomes.get(work.ticket) or self._outcome_without_span(work, prepared.plan) for work in prepared.work]

    def _share_pages(self, span: Span, outcome: Outcome, prefixes: PrefixCache | None) -> Outcome:
        """Let other jobs find the pages that a span has filled, and say so in its outcome."""
        sequence = self._sequences[span.ticket]
        if outcome.error and self._prefixes:
            self._prefixes.unpublish(span.ticket)  # the fault may lie in a page that it found
        if outcome.error or prefixes is None:
            return outcome
        prefixes.publish(span, sequence)
        if span.start < sequence.prompt_length and sequence.is_paged:
            return replace(outcome, shared_tokens=min(span.end, sequence.prompt_length))
        return outcome

    def _outcome_without_span(self, work: Work, plan: StepPlan) -> Outcome:
        position = self._planner.position_without_span(work, plan)
        num_pending = len(self._sequences[work.ticket].tokens) - position
        return Outcome(work.ticket, position, cache_tokens=self._decoder.cache_share(work.ticket) + num_pending)


def _prefix_cache_of(decoder: Decoder, spec: RunnerSpec) -> PrefixCache | None:
    if not spec.settings.section(TextSettings).enable_prefix_caching:
        return None
    record_fast_path("prefix caching", None if decoder.packed else "the model takes the plain path", logging.INFO)
    return PrefixCache(decoder.packed.paged_cache, spec.settings.deterministic) if decoder.packed else None
