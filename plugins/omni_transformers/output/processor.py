"""Keeps the output of every sequence: it tells the sampler what each needs, and adds each sampled token."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from omni_core import ChatRequest, Outcome, Prepared, RunnerSpec, Work
from omni_core.sdk import Probes, Transfers, current_ranks, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.model.loading import load_tokenizer
from omni_transformers.output.detokenizer import TokenDecoder
from omni_transformers.output.state import OutputState
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.sampled_tokens import SampledToken
from omni_transformers.sampling.state import SamplingRow
from omni_transformers.structured.constraints import GrammarCompiler, GrammarMatcher

_IDLE_SECONDS = 0.005  # that a step waits for a grammar if it has nothing else to do


class OutputProcessor:
    """The `OutputState` of each job, by its ticket. Only the last stage of a pipeline has one."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = transfers
        self._token_decoder = TokenDecoder(load_tokenizer(spec.model, spec.settings))
        self.sampler = BatchSampler(spec, transfers, num_logits)
        self._num_logits = num_logits
        self._grammars: GrammarCompiler | None = None
        self._states: dict[int, OutputState] = {}
        self._compiling: dict[int, Future[GrammarMatcher]] = {}
        # A step can be retried after it has done its work here. These two keep it from doing that work twice.
        self._last_outcomes: dict[int, Outcome] = {}  # of the step in which each job last sampled a token
        self._probed_logits: dict[int, Tensor] = {}  # what the probes returned for the token that is being sampled

    def start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> list[int]:
        """Begin a job's output, and return the tokens of its prompt or, for an encoder-decoder, its source."""
        prompt = prepared.payload
        of_decoder = {"decoder_input_ids": prompt.tokens, "num_beams": prompt.num_beams} if prompt.source else {}
        tokens = self._probe_input(ticket, prompt.source or prompt.tokens, **of_decoder)
        constraint = self._constraint_for(prepared.payload)
        state = OutputState(ticket, prepared, tokens, self._token_decoder, constraint, self._num_logits, self._spec)
        self._states[ticket] = state
        if constraint:
            self._compiling[ticket] = constraint
        return tokens

    def ready(self, batch: Sequence[Work]) -> Sequence[Work]:
        """The jobs of a batch that need not wait for their grammars to be compiled."""
        if not self._compiling:
            return batch
        if all(work.ticket in self._compiling for work in batch):
            wait(self._compiling.values(), _IDLE_SECONDS, FIRST_COMPLETED)
        unfinished = [ticket for ticket, future in self._compiling.items() if not future.done()]
        on_any_rank = chain(*current_ranks().exchange("compiling grammars", unfinished))
        self._compiling = {ticket: self._compiling[ticket] for ticket in on_any_rank}
        return [work for work in batch if work.ticket not in self._compiling]

    def release(self, ticket: int) -> None:
        if ticket in self._states:
            self.sampler.release(self._states.pop(ticket).sampling)
        if ticket in self._compiling:
            self._compiling.pop(ticket).cancel()
        self._last_outcomes.pop(ticket, None)
        self._probed_logits.pop(ticket, None)

    def needs_token(self, span: Span) -> bool:
        """Whether a token is to be sampled after the span."""
        return span.end == len(span.tokens) and not self._has_sampled(span)

    def sampling_rows(self, spans: Sequence[Span], is_ahead: bool = False) -> list[SamplingRow]:
        """The sampler's rows for spans that need a token. With `is_ahead`, their last tokens are on the device."""
        return [self._states[span.ticket].sampling_row(span.tokens, is_ahead) for span in spans]

    def room_after_next(self, ticket: int) -> int:
        """How many tokens `max_tokens` lets a sequence have after its next."""
        state = self._states[ticket]
        return max(state.max_tokens - state.num_tokens - 1, 0)

    def may_run_ahead(self, spans: Sequence[Span]) -> bool:
        """Whether these sequences can sample a token before the host has seen their last one."""
        return all(self._states[span.ticket].may_run_ahead for span in spans)

    def add_prompt_logits(self, span: Span, logits: Tensor) -> Tensor:
        """Take the logits after every token of a span that `needs_prompt_logprobs`, and return the last row."""
        echo = self._states[span.ticket].echo
        assert echo is not None
        echo.add_logits(span.start, logits, self._transfers)
        return logits[-1:]

    def has_watchers(self) -> bool:
        """Whether a probe must see the next logits on their way from the model to the sampler."""
        return self._probes.need_every_token()

    def probe_logits(self, spans: list[Span], logits: Tensor) -> Tensor:
        """Let the probes read or replace each row from which a token is about to be sampled."""
        if not self.has_watchers():
            return logits
        rows = []
        for span, row in zip(spans, logits.clone(), strict=True):  # they may keep a row, which a graph would reuse
            if self.needs_token(span):
                if span.ticket not in self._probed_logits:
                    self._probed_logits[span.ticket] = self._probes.filter("on_step_output", span.ticket, row)
                row = self._probed_logits[span.ticket]
            rows.append(row)
        return torch.stack(rows).float()

    def record(self, span: Span, sampled: SampledToken, sequence: TokenSequence, cache_tokens: int) -> Outcome:
        """Return the outcome of a span's job. If the span ends its sequence, the token is added to its output."""
        if self._has_sampled(span):
            return self._last_outcomes[span.ticket]
        has_token = span.end == len(span.tokens)
        if has_token and math.isfinite(sampled.best_logit):
            outcome = self._last_outcomes[span.ticket] = self._add_token(span, sampled, sequence, cache_tokens)
            return outcome
        if has_token or math.isnan(sampled.best_logit):
            return Outcome(span.ticket, span.end, error=not_finite("the model's output", self._spec.settings.dtype))
        return Outcome(span.ticket, span.end, cache_tokens=cache_tokens)  # more of the sequence is to come

    def _constraint_for(self, prompt: Prompt) -> Future[GrammarMatcher] | None:
        if prompt.reply_format.grammar is None:
            return None
        self._grammars = self._grammars or GrammarCompiler(self._token_decoder.tokenizer, prompt.eos_token_ids)
        return self._grammars.start(prompt.reply_format.grammar, prompt.reply_format.begun)

    def _has_sampled(self, span: Span) -> bool:
        """Whether an earlier attempt at this step has sampled its token already."""
        outcome = self._last_outcomes.get(span.ticket)
        return outcome is not None and outcome.position == span.end == len(span.tokens)

    def _add_token(self, span: Span, sampled: SampledToken, sequence: TokenSequence, cache_tokens: int) -> Outcome:
        """Add a job's next token to its output. A failure here ends only this job."""
        ticket = span.ticket
        state = self._states[ticket]
        output = None
        carry = None
        try:
            text, logprobs, data = state.add(sampled)
            if state.finish_reason:
                output = state.output([*span.tokens, sampled.token])
                output.cached_tokens = sequence.cached_tokens
                output.probe_data = self._probes.finish(ticket)
            elif ticket in self._probed_logits:
                del self._probed_logits[ticket]
                [token] = self._probe_input(ticket, [sampled.token])
                carry = NextToken(span.end, token)
            else:
                carry = NextToken(span.end, sampled.token)
        except Exception as error:
            return Outcome(ticket, span.end, error=self._spec.platform.core_error(error))
        progress = (state.num_tokens, state.max_tokens)
        return Outcome(ticket, span.end, progress, output, None, text, logprobs, carry, data, cache_tokens=cache_tokens)

    def _probe_input(self, ticket: int, tokens: list[int], **others: object) -> list[int]:
        """Let the probes read or replace tokens that are about to join a sequence."""
        inputs: dict[str, Any] = {"input_ids": tokens, **others}
        return list(self._probes.filter("on_step_input", ticket, inputs)["input_ids"])
