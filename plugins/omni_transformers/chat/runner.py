"""The chat runner. A step takes a chunk of each prompt, or one token of each reply, through the model."""

import math

import torch
import transformers

from omni_core import Batch, Outcome, Runner, RunnerSpec, SetupError, StageOutput, Work
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.packing import Span
from omni_transformers.chat.decoders import choose_decoder
from omni_transformers.chat.reply import Reply
from omni_transformers.chat.stages import Stage
from omni_transformers.loading import deploy, load_model, load_tokenizer
from omni_transformers.settings import TextSettings

_DETERMINISTIC_CHUNK = 256  # the scheduler's chunks depend on the load


class ChatRunner(Runner):
    """Every stage follows each sequence's tokens. The last one samples them, and they come round as `carry`."""

    def __init__(self, spec: RunnerSpec) -> None:
        self._spec, self._probes, self._is_last = spec, Probes(spec.probes), spec.stage[0] + 1 == spec.stage[1]
        if spec.stage[1] == 1 and spec.settings.section(TextSettings).pipeline_layers:
            raise SetupError("pipeline_layers needs pipeline_parallel_size")
        self._tokenizer = load_tokenizer(spec.model, spec.settings) if self._is_last else None
        self._stage = Stage(spec) if spec.stage[1] > 1 else None
        model = deploy(self._stage.model if self._stage else load_model(transformers.AutoModelForCausalLM, spec), spec)
        if self._stage:
            self._stage.check(spec.platform.device(spec.device_index))
        self._decoder = choose_decoder(model, spec)
        self.cache_tokens = self._decoder.capacity
        self._probes.attach({"model": model})
        self._tokens: dict[int, list[int]] = {}
        self._replies: dict[int, Reply] = {}

    def step(self, batch: Batch) -> list[Outcome] | StageOutput:
        spans = [self._span(work) for work in batch.work]
        passes = [[span] for span in spans] if self._spec.settings.deterministic else [spans]
        incoming = batch.activations if isinstance(batch, StageOutput) else [None] * len(passes)
        with torch.inference_mode():
            results = [self._forward(group, hidden) for group, hidden in zip(passes, incoming, strict=True)]
        if not self._is_last:
            return StageOutput(batch.work, results)
        logits = torch.cat(results).float()
        if self._spec.probes:
            logits = torch.stack([self._show_output(span, row) for span, row in zip(spans, logits, strict=True)])
        peaks, likeliest = (column.tolist() for column in logits.max(-1))  # a NaN anywhere is its row's peak
        return [self._outcome(*row) for row in zip(spans, logits, peaks, likeliest, strict=True)]

    def release(self, ticket: int) -> None:
        self._tokens.pop(ticket, None)
        self._replies.pop(ticket, None)
        self._decoder.release(ticket)
        self._probes.finish(ticket)

    def _span(self, work: Work) -> Span:
        ticket = work.ticket
        if work.start and ticket not in self._tokens:
            self._decoder.open(ticket, work.start.cost.cache_tokens)
            if self._is_last:
                self._replies[ticket] = Reply(ticket, work.start, self._tokenizer, self._spec, self._probes)
            self._tokens[ticket] = list(self._replies[ticket].tokens if self._is_last else work.start.payload.tokens)
        tokens = self._tokens[ticket]
        if isinstance(work.carry, int):
            tokens[work.position :] = [work.carry]
        span = _DETERMINISTIC_CHUNK if self._spec.settings.deterministic else work.span
        return Span(
            ticket,
            work.position,
            min(work.position + span, len(tokens)) if self._decoder.chunks else len(tokens),
            tokens,
        )

    def _forward(self, spans: list[Span], hidden: torch.Tensor | None) -> torch.Tensor:
        """Logits, or for the next stage, hidden states on the host."""
        if not self._stage:
            return self._decoder.forward(spans)
        self._stage.incoming = hidden
        try:
            logits = self._decoder.forward(spans)
            return logits if self._is_last else self._stage.outgoing.cpu()
        finally:
            self._stage.incoming = self._stage.outgoing = None

    def _show_output(self, span: Span, logits: torch.Tensor) -> torch.Tensor:
        chooses = span.end == len(span.tokens) and not self._replies[span.ticket].choice_at(span.start)
        return self._probes.filter("on_step_output", span.ticket, logits) if chooses else logits

    def _outcome(self, span: Span, logits: torch.Tensor, peak: float, likeliest: int) -> Outcome:
        reply = self._replies[span.ticket]
        if earlier := reply.choice_at(span.start):
            return earlier
        if span.end < len(span.tokens):
            return Outcome(span.ticket, span.end)
        try:
            if not math.isfinite(peak):
                raise not_finite("the model's output", self._spec.settings.dtype)
            outcome = reply.choose(logits, likeliest)
        except Exception as error:
            outcome = Outcome(span.ticket, span.end, error=self._spec.platform.core_error(error))
        reply.last_choice = (span.start, outcome)
        return outcome
