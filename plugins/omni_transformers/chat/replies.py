"""The last stage's part of a step: choose a token for each reply, with one wait for the device, and add it."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from omni_core import ChatRequest, Outcome, Prepared, RunnerSpec
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.chat.batch_sampler import BatchSampler, Choice, SampledRow
from omni_transformers.chat.prompt import Prompt
from omni_transformers.chat.reply import Reply
from omni_transformers.chat.sequence import NextToken, TokenSequence
from omni_transformers.loading import load_tokenizer
from omni_transformers.structured.constraints import Constraint, Grammars
from omni_transformers.transfers import Transfers


class Replies:
    """The reply of each job, by its ticket."""

    def __init__(self, spec: RunnerSpec, transfers: Transfers, num_logits: int) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._transfers = transfers
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        self._sampler = BatchSampler(spec, transfers, num_logits)
        self._num_logits = num_logits
        self._grammars: Grammars | None = None
        self._replies: dict[int, Reply] = {}
        # A step can be retried after it has done its work here. These two keep it from doing that work twice.
        self._last_outcomes: dict[int, Outcome] = {}  # of the step in which each job last chose a token
        self._shown_logits: dict[int, Tensor] = {}  # what the probes returned for the token that is being chosen

    def start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> list[int]:
        """Begin a reply, and return the tokens of its prompt."""
        tokens = self._show_input(ticket, prepared.payload.tokens)
        constraint = self._constraint_for(prepared.payload)
        reply = Reply(ticket, prepared, tokens, self._tokenizer, constraint, self._num_logits, self._spec)
        self._replies[ticket] = reply
        return tokens

    def release(self, ticket: int) -> None:
        self._replies.pop(ticket, None)
        self._last_outcomes.pop(ticket, None)
        self._shown_logits.pop(ticket, None)

    def draw_ahead(self, spans: list[Span]) -> None:
        """Begin to draw the noise that this step will need, while the model runs."""
        self._sampler.draw_ahead([self._replies[span.ticket].sampler for span in spans if self._chooses(span)])

    def score_prompt(self, span: Span, logits: Tensor) -> Tensor:
        """Take the logits after every token of a span that `scores_prompt`, and return the last row."""
        echo = self._replies[span.ticket].echo
        assert echo is not None
        echo.add_logits(span.start, logits, self._transfers)
        return logits[-1:]

    def finish_step(
        self, spans: list[Span], logits_by_pass: list[Tensor], sequences: Mapping[int, TokenSequence]
    ) -> dict[int, Outcome]:
        """Return the outcome of each span's job, by its ticket."""
        if not spans:
            self._transfers.download([])
            return {}
        logits = logits_by_pass[0] if len(logits_by_pass) == 1 else torch.cat(logits_by_pass)
        logits = logits.float()
        if self._spec.probes:
            logits = self._show_logits(spans, logits)

        indices = [index for index, span in enumerate(spans) if self._chooses(span)]
        rows = [self._row_of(spans[index]) for index in indices]
        best_logits = logits.amax(dim=-1)
        if len(indices) < len(spans):
            logits = logits.index_select(0, self._transfers.upload(np.array(indices, dtype=np.int64)))
        best_logits, *tables = self._transfers.download([best_logits, *self._sampler.sample(logits, rows)])
        choices = dict(zip(indices, self._sampler.read_choices(tables), strict=True))

        outcomes = {}
        for index, (span, best_logit) in enumerate(zip(spans, best_logits.tolist(), strict=True)):
            if self._has_chosen(span):
                outcome = self._last_outcomes[span.ticket]
            elif math.isnan(best_logit) or (index in choices and math.isinf(best_logit)):  # any NaN is the maximum
                error = not_finite("the model's output", self._spec.settings.dtype)
                outcome = Outcome(span.ticket, position=span.end, error=error)
            elif index in choices:
                outcome = self._add_token(span, choices[index], sequences[span.ticket])
                self._last_outcomes[span.ticket] = outcome
            else:
                outcome = Outcome(span.ticket, position=span.end)  # more of the sequence is to come
            outcomes[span.ticket] = outcome
        return outcomes

    def _constraint_for(self, prompt: Prompt) -> Constraint | None:
        if prompt.reply_format.grammar is None:
            return None
        self._grammars = self._grammars or Grammars(self._tokenizer, prompt.eos_token_ids)
        return self._grammars.start(prompt.reply_format.grammar)

    def _has_chosen(self, span: Span) -> bool:
        """Whether an earlier attempt at this step has chosen its token already."""
        outcome = self._last_outcomes.get(span.ticket)
        return outcome is not None and outcome.position == span.end == len(span.tokens)

    def _chooses(self, span: Span) -> bool:
        return span.end == len(span.tokens) and not self._has_chosen(span)

    def _row_of(self, span: Span) -> SampledRow:
        reply = self._replies[span.ticket]
        return SampledRow(reply.sampler, span.tokens, reply.num_alternatives, reply.allowed_tokens())

    def _add_token(self, span: Span, choice: Choice, sequence: TokenSequence) -> Outcome:
        """Add a job's next token to its reply. A failure here ends only this job."""
        reply = self._replies[span.ticket]
        self._shown_logits.pop(span.ticket, None)
        try:
            addition = reply.add(choice)
            output = None
            carry = None
            if reply.finish_reason:
                output = reply.output([*span.tokens, choice.token])
                output.cached_tokens = sequence.cached_tokens
                output.probe_data = self._probes.finish(span.ticket)
            else:
                [token] = self._show_input(span.ticket, [choice.token])
                carry = NextToken(span.end, token)
        except Exception as error:
            return Outcome(span.ticket, position=span.end, error=self._spec.platform.core_error(error))
        return Outcome(
            span.ticket,
            position=span.end,
            progress=(reply.num_tokens, reply.max_tokens),
            output=output,
            text=addition.text,
            logprobs=addition.logprobs,
            carry=carry,
            data=addition.data,
        )

    def _show_input(self, ticket: int, tokens: list[int]) -> list[int]:
        """Let the probes read or replace tokens that are about to join a sequence."""
        inputs = self._probes.filter("on_step_input", ticket, {"input_ids": tokens})
        return list(inputs["input_ids"])

    def _show_logits(self, spans: list[Span], logits: Tensor) -> Tensor:
        """Let the probes read or replace each row from which a token is about to be chosen."""
        rows = []
        for span, row in zip(spans, logits.clone(), strict=True):  # they may keep a row, which a replay would reuse
            if self._chooses(span):
                if span.ticket not in self._shown_logits:
                    self._shown_logits[span.ticket] = self._probes.filter("on_step_output", span.ticket, row)
                row = self._shown_logits[span.ticket]
            rows.append(row)
        return torch.stack(rows).float()
