"""The chat runner. A step takes a chunk of each prompt, or one token of each reply, through the model."""

import math

import torch
import transformers

from omni_core import Batch, Outcome, Runner, RunnerSpec, SetupError
from omni_core.errors import not_finite
from omni_core.probe import Probes
from omni_core.runner import Work
from omni_transformers._attention import Span
from omni_transformers._decoders import choose_decoder
from omni_transformers._loading import deploy, load_model, load_tokenizer
from omni_transformers._reply import Reply

_DETERMINISTIC_CHUNK = 256  # the scheduler's chunks depend on the load


class ChatRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        if spec.stage[1] > 1:
            raise SetupError("a language model cannot be split into stages")
        self._spec, self._probes = spec, Probes(spec.probes)
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        model = deploy(load_model(transformers.AutoModelForCausalLM, spec), spec)
        with torch.no_grad(), spec.platform.precision(spec.settings):
            self._decoder = choose_decoder(model, spec)
        self.cache_tokens = self._decoder.capacity
        self._probes.attach({"model": model})
        self._replies: dict[int, Reply] = {}

    def step(self, batch: Batch) -> list[Outcome]:
        spans = [self._span(work) for work in batch.work]
        passes = [[span] for span in spans] if self._spec.settings.deterministic else [spans]
        with torch.inference_mode():
            logits = torch.cat([self._decoder.forward(group) for group in passes]).float()
        if self._spec.probes:
            logits = torch.stack([self._show_output(span, row) for span, row in zip(spans, logits, strict=True)])
        peaks, likeliest = (column.tolist() for column in logits.max(-1))  # a NaN anywhere is its row's peak
        return [self._outcome(*row) for row in zip(spans, logits, peaks, likeliest, strict=True)]

    def release(self, ticket: int) -> None:
        self._replies.pop(ticket, None)
        self._decoder.release(ticket)
        self._probes.finish(ticket)

    def _span(self, work: Work) -> Span:
        if work.start and work.ticket not in self._replies:
            self._decoder.open(work.ticket, work.start.cost.cache_tokens)
            self._replies[work.ticket] = Reply(work.ticket, work.start, self._tokenizer, self._spec, self._probes)
        reply = self._replies[work.ticket]
        span = _DETERMINISTIC_CHUNK if self._spec.settings.deterministic else work.span
        end = min(work.position + span, len(reply.tokens)) if self._decoder.chunks else len(reply.tokens)
        if earlier := reply.choice_at(work.position):
            end = earlier.position
        return Span(work.ticket, work.position, end, reply.tokens)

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
