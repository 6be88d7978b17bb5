"""The chat runner. One step takes a chunk of each prompt, and one token of each reply, through the model.

A job is one reply. Its sequence is its prompt, followed by the tokens that have been chosen so far. Its position is
the number of those tokens that the model has read, and whose keys and values are in the KV cache.

1. Prefill: each step reads a chunk of the prompt, of the size that the scheduler allows.
2. The step that reaches the end of the sequence chooses the next token, and returns it as the outcome's `carry`.
3. Decode: the engine sends that `carry` back with the job's next step, which appends it and reads it. Then 2 again.

In a pipeline, each stage has a runner with some of the layers. Only the last one chooses tokens, and the `carry` is
how the others learn of them.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import Batch, ChatRequest, Outcome, Prepared, Runner, RunnerSpec, StageOutput, Work
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.chat.decoder_choice import choose_decoder
from omni_transformers.chat.prompt import Prompt
from omni_transformers.chat.reply import Reply
from omni_transformers.chat.stages import load_stage
from omni_transformers.loading import COMPONENT, load_tokenizer

# The scheduler's chunks depend on the load, and rounding depends on the chunks. So `deterministic` fixes their size.
_DETERMINISTIC_CHUNK = 256


class _Choice(NamedTuple):
    """The step in which a job last chose a token."""

    position: int  # where that step began
    outcome: Outcome


class ChatRunner(Runner[ChatRequest, Prompt]):
    """Generates replies with a causal language model, or with one pipeline stage of it."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._stage = load_stage(spec)  # the whole model, unless there is a pipeline
        self._tokenizer = load_tokenizer(spec.model, spec.settings) if self._stage.is_last else None
        # The decoder calls the model, and keeps the KV cache.
        self._decoder = choose_decoder(self._stage.model, spec)
        self.cache_tokens = self._decoder.cache_tokens
        self._probes.attach({COMPONENT: self._stage.model})

        # The state of each job, by its ticket. Only the last stage has replies and choices.
        self._sequences: dict[int, list[int]] = {}
        self._replies: dict[int, Reply] = {}
        self._last_choices: dict[int, _Choice] = {}

    def step(self, batch: Batch[ChatRequest, Prompt]) -> list[Outcome] | StageOutput[ChatRequest, Prompt]:
        spans = []
        for work in batch.work:
            if work.start and work.ticket not in self._sequences:  # a first step that is retried has started already
                self._start(work.ticket, work.start)
            spans.append(self._next_span(work))

        outputs = self._run_model(spans, batch)
        if not self._stage.is_last:
            return StageOutput(batch.work, activations=outputs)
        return self._finish_step(spans, logits=torch.cat(outputs).float())

    def release(self, ticket: int) -> None:
        self._sequences.pop(ticket, None)
        self._replies.pop(ticket, None)
        self._last_choices.pop(ticket, None)
        self._decoder.release(ticket)
        self._probes.finish(ticket)

    def _start(self, ticket: int, prepared: Prepared[ChatRequest, Prompt]) -> None:
        """Set up a job's place in the KV cache, its sequence and, on the last stage, its reply."""
        self._decoder.open(ticket, max_length=prepared.cost.cache_tokens)
        tokens = prepared.payload.tokens
        if self._stage.is_last:
            tokens = self._show_input(ticket, tokens)
            self._replies[ticket] = Reply(ticket, prepared, tokens, self._tokenizer, self._spec)
        self._sequences[ticket] = list(tokens)  # a copy, as the outputs of one request share its prompt

    def _next_span(self, work: Work[ChatRequest, Prompt]) -> Span:
        """Append the token that the job's last step chose, and return the range of tokens that this step reads."""
        tokens = self._sequences[work.ticket]
        if isinstance(work.carry, int):
            tokens[work.position :] = [work.carry]  # unlike `append`, this does no harm when the step is retried

        if not self._decoder.supports_chunks:
            chunk_size = len(tokens)
        elif self._spec.settings.deterministic:
            chunk_size = _DETERMINISTIC_CHUNK
        else:
            chunk_size = work.span
        end = min(work.position + chunk_size, len(tokens))
        return Span(ticket=work.ticket, start=work.position, end=end, tokens=tokens)

    def _run_model(self, spans: list[Span], batch: Batch[ChatRequest, Prompt]) -> list[Tensor]:
        """Take the spans through this stage's layers, and return a tensor for each pass through the model.

        On the last stage that is a row of logits for each span. On the others it is hidden states for the next stage.
        """
        passes = [spans]
        if self._spec.settings.deterministic:  # rounding also depends on which sequences share a pass
            passes = [[span] for span in spans]

        outputs = []
        for index, spans_of_pass in enumerate(passes):
            incoming = batch.activations[index] if isinstance(batch, StageOutput) else None
            forward = partial(self._decoder.forward, spans_of_pass)
            outputs.append(self._stage.run(forward, incoming))
        return outputs

    def _finish_step(self, spans: list[Span], logits: Tensor) -> list[Outcome]:
        """Give each job its outcome, from its row of the logits."""
        if self._spec.probes:
            logits = self._show_logits(spans, logits)
        # These are found for all rows at once, as each read from a device waits for it.
        best = logits.max(dim=-1)
        best_logits = best.values.tolist()
        best_tokens = best.indices.tolist()

        outcomes = []
        for row, span in enumerate(spans):
            if self._has_chosen(span):
                # The step is being retried. Choosing again would use up noise, and add the token's text twice.
                outcome = self._last_choices[span.ticket].outcome
            elif span.end < len(span.tokens):
                outcome = Outcome(span.ticket, position=span.end)  # more of the prompt is to come
            else:
                outcome = self._choose_token(span, logits[row], best_logits[row], best_tokens[row])
                self._last_choices[span.ticket] = _Choice(span.start, outcome)
            outcomes.append(outcome)
        return outcomes

    def _has_chosen(self, span: Span) -> bool:
        """Whether an earlier attempt at this step has chosen its token already."""
        choice = self._last_choices.get(span.ticket)
        return choice is not None and choice.position == span.start

    def _choose_token(self, span: Span, logits: Tensor, best_logit: float, best_token: int) -> Outcome:
        """Sample the job's next token and add it to the reply. A failure here ends only this job."""
        reply = self._replies[span.ticket]
        try:
            if not math.isfinite(best_logit):  # a NaN anywhere in a row is that row's maximum
                raise not_finite("the model's output", self._spec.settings.dtype)
            token = reply.sample(logits, best_token, span.tokens)
            text, logprobs = reply.add(token, logits)

            output = None
            carry = None
            if reply.finish_reason:
                output = reply.output([*span.tokens, token])
                output.probe_data = self._probes.finish(span.ticket)
            else:
                [carry] = self._show_input(span.ticket, [token])
        except Exception as error:
            return Outcome(span.ticket, position=span.end, error=self._spec.platform.core_error(error))
        return Outcome(
            span.ticket,
            position=span.end,
            progress=(reply.num_tokens, reply.max_tokens),
            output=output,
            text=text,
            logprobs=logprobs,
            carry=carry,
        )

    def _show_input(self, ticket: int, tokens: list[int]) -> list[int]:
        """Let the probes read or replace tokens that are about to join a sequence."""
        inputs = self._probes.filter("on_step_input", ticket, {"input_ids": tokens})
        return list(inputs["input_ids"])

    def _show_logits(self, spans: list[Span], logits: Tensor) -> Tensor:
        """Let the probes read or replace each row from which a token is about to be chosen."""
        rows = []
        for span, row in zip(spans, logits, strict=True):
            if span.end == len(span.tokens) and not self._has_chosen(span):
                row = self._probes.filter("on_step_output", span.ticket, row)
            rows.append(row)
        return torch.stack(rows)
