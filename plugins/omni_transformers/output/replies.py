"""The replies on the last stage: what the sampler needs of each, and what a chosen token adds to it."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from torch import Tensor

from omni_core import ChatRequest, Outcome, Prepared, RunnerSpec, Work
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.model.loading import load_tokenizer
from omni_transformers.output.detokenizer import TokenDecoder
from omni_transformers.output.reply import Reply
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.choices import Choice
from omni_transformers.sampling.sampler import SampledRow
from omni_transformers.structured.constraints import Constraint, Grammars
from omni_transformers.transfers import Transfers

_IDLE_SECONDS = 0.005  # that a step waits for a grammar if it has nothing else to do


class Replies:
    """The reply of each job, by its ticket."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = transfers
        self._token_decoder = TokenDecoder(load_tokenizer(spec.model, spec.settings))
        self.sampler = BatchSampler(spec, transfers, num_logits)
        self._num_logits = num_logits
        self._grammars: Grammars | None = None
        self._replies: dict[int, Reply] = {}
        self._compiling: dict[int, Future[Constraint]] = {}
        # A step can be retried after it has done its work here. These two keep it from doing that work twice.
        self._last_outcomes: dict[int, Outcome] = {}  # of the step in which each job last chose a token
        self._shown_logits: dict[int, Tensor] = {}  # what the probes returned for the token that is being chosen

    def start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> list[int]:
        """Begin a reply, and return the tokens of its prompt."""
        tokens = self._show_input(ticket, prepared.payload.tokens)
        constraint = self._constraint_for(prepared.payload)
        reply = Reply(ticket, prepared, tokens, self._token_decoder, constraint, self._num_logits, self._spec)
        self._replies[ticket] = reply
        if constraint:
            self._compiling[ticket] = constraint
        return tokens

    def ready(self, batch: Sequence[Work]) -> Sequence[Work]:
        """The jobs of a batch that need not wait for their grammars to be compiled."""
        if not self._compiling:
            return batch
        if all(work.ticket in self._compiling for work in batch):
            wait(self._compiling.values(), _IDLE_SECONDS, FIRST_COMPLETED)
        self._compiling = {ticket: future for ticket, future in self._compiling.items() if not future.done()}
        return [work for work in batch if work.ticket not in self._compiling]

    def release(self, ticket: int) -> None:
        if ticket in self._replies:
            self.sampler.release(self._replies.pop(ticket).sampler)
        if ticket in self._compiling:
            self._compiling.pop(ticket).cancel()
        self._last_outcomes.pop(ticket, None)
        self._shown_logits.pop(ticket, None)

    def chooses(self, span: Span) -> bool:
        """Whether a token is to be chosen after the span."""
        return span.end == len(span.tokens) and not self._has_chosen(span)

    def rows_of(self, spans: Sequence[Span], is_ahead: bool = False) -> list[SampledRow]:
        """The sampler's rows for spans that choose. With `is_ahead`, the tokens before have not been recorded yet."""
        return [self._replies[span.ticket].sampled_row(span.tokens, is_ahead) for span in spans]

    def has_room_after_next(self, ticket: int) -> bool:
        """Whether `max_tokens` lets a reply go on after its next token."""
        reply = self._replies[ticket]
        return reply.num_tokens + 1 < reply.max_tokens

    def may_run_ahead(self, spans: Sequence[Span]) -> bool:
        """Whether these replies can choose a token before the host has seen the one before."""
        return all(self._replies[span.ticket].may_run_ahead for span in spans)

    def score_prompt(self, span: Span, logits: Tensor) -> Tensor:
        """Take the logits after every token of a span that `scores_prompt`, and return the last row."""
        echo = self._replies[span.ticket].echo
        assert echo is not None
        echo.add_logits(span.start, logits, self._transfers)
        return logits[-1:]

    def show_logits(self, spans: list[Span], logits: Tensor) -> Tensor:
        """Let the probes read or replace each row from which a token is about to be chosen."""
        if not self._spec.probes:
            return logits
        rows = []
        for span, row in zip(spans, logits.clone(), strict=True):  # they may keep a row, which a graph would reuse
            if self.chooses(span):
                if span.ticket not in self._shown_logits:
                    self._shown_logits[span.ticket] = self._probes.filter("on_step_output", span.ticket, row)
                row = self._shown_logits[span.ticket]
            rows.append(row)
        return torch.stack(rows).float()

    def record(self, span: Span, choice: Choice, sequence: TokenSequence, cache_tokens: int) -> Outcome:
        """Return the outcome of a span's job. If the span ends its sequence, the token is added to the reply."""
        if self._has_chosen(span):
            return self._last_outcomes[span.ticket]
        has_token = span.end == len(span.tokens)
        if has_token and math.isfinite(choice.best_logit):
            outcome = self._last_outcomes[span.ticket] = self._add_token(span, choice, sequence, cache_tokens)
            return outcome
        if has_token or math.isnan(choice.best_logit):
            return Outcome(span.ticket, span.end, error=not_finite("the model's output", self._spec.settings.dtype))
        return Outcome(span.ticket, span.end, cache_tokens=cache_tokens)  # more of the sequence is to come

    def _constraint_for(self, prompt: Prompt) -> Future[Constraint] | None:
        if prompt.reply_format.grammar is None:
            return None
        self._grammars = self._grammars or Grammars(self._token_decoder.tokenizer, prompt.eos_token_ids)
        return self._grammars.start(prompt.reply_format.grammar, prompt.reply_format.begun)

    def _has_chosen(self, span: Span) -> bool:
        """Whether an earlier attempt at this step has chosen its token already."""
        outcome = self._last_outcomes.get(span.ticket)
        return outcome is not None and outcome.position == span.end == len(span.tokens)

    def _add_token(self, span: Span, choice: Choice, sequence: TokenSequence, cache_tokens: int) -> Outcome:
        """Add a job's next token to its reply. A failure here ends only this job."""
        ticket = span.ticket
        reply = self._replies[ticket]
        output = None
        carry = None
        try:
            text, logprobs, data = reply.add(choice)
            if reply.finish_reason:
                output = reply.output([*span.tokens, choice.token])
                output.cached_tokens = sequence.cached_tokens
                output.probe_data = self._probes.finish(ticket)
            elif self._spec.probes:
                del self._shown_logits[ticket]
                [token] = self._show_input(ticket, [choice.token])
                carry = NextToken(span.end, token)
            else:
                carry = NextToken(span.end, choice.token)
        except Exception as error:
            return Outcome(ticket, span.end, error=self._spec.platform.core_error(error))
        progress = (reply.num_tokens, reply.max_tokens)
        return Outcome(ticket, span.end, progress, output, None, text, logprobs, carry, data, cache_tokens=cache_tokens)

    def _show_input(self, ticket: int, tokens: list[int]) -> list[int]:
        """Let the probes read or replace tokens that are about to join a sequence."""
        inputs = self._probes.filter("on_step_input", ticket, {"input_ids": tokens})
        return list(inputs["input_ids"])
