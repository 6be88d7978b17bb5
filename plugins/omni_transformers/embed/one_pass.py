"""The base of the runners whose job is one text, which takes a single step and gives one row of numbers."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic

import numpy as np
from torch import Tensor

from omni_core import Batch, Outcome, Output, Prepared, Runner, RunnerSpec
from omni_core.sdk import Probes, not_finite
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.embed.passage import Passage, RequestT


class OnePassRunner(Runner[RequestT, Passage], Generic[RequestT]):
    """Takes each batch through the model in as few passes as the model allows."""

    row_name: str  # such as "the embedding"
    split_into_passes: Callable[[list[Span]], list[list[Span]]]  # the method of its encoder

    def __init__(self, spec: RunnerSpec) -> None:
        self._settings = spec.settings
        self._probes = Probes(spec.probes)
        self._backends = Backends(spec)
        # By ticket. They are kept so that a retried step is not shown to the probes again.
        self._jobs: dict[int, Prepared[RequestT, Passage]] = {}

    @abstractmethod
    def compute(self, spans: list[Span]) -> Tensor:
        """Run one pass, and return a row for each text, in float32."""

    @abstractmethod
    def output_of(self, request: RequestT, row: Tensor) -> Output:
        """Make a request's output of its row, which is on the host."""

    def step(self, batch: Batch[RequestT, Passage]) -> list[Outcome]:
        spans = []
        for work in batch.work:
            if work.start and work.ticket not in self._jobs:
                self._jobs[work.ticket] = self._probe_input(work.ticket, work.start)
            passage = self._jobs[work.ticket].payload
            spans.append(Span(work.ticket, 0, len(passage.tokens), passage.tokens, token_types=passage.token_types))

        # Rounding depends on which texts share a pass.
        passes = [[span] for span in spans] if self._settings.deterministic else self.split_into_passes(spans)
        outcomes = []
        for spans_of_pass in passes:
            with self._backends.context():
                rows = self.compute(spans_of_pass).cpu()
            outcomes += [self._finish(span, row) for span, row in zip(spans_of_pass, rows, strict=True)]
        return outcomes

    def release(self, ticket: int) -> None:
        self._jobs.pop(ticket, None)
        self._probes.finish(ticket)

    def _probe_input(self, ticket: int, prepared: Prepared[RequestT, Passage]) -> Prepared[RequestT, Passage]:
        """Let the probes read or replace a text's tokens."""
        tokens = self._probes.filter("on_step_input", ticket, {"input_ids": prepared.payload.tokens})["input_ids"]
        if tokens is prepared.payload.tokens:
            return prepared
        return replace(prepared, payload=replace(prepared.payload, tokens=tokens))

    def _finish(self, span: Span, row: Tensor) -> Outcome:
        """End a job with its output, or with an error if its row is not finite."""
        row = self._probes.filter("on_step_output", span.ticket, row)
        if not np.isfinite(row.numpy()).all():
            return Outcome(span.ticket, position=span.end, error=not_finite(self.row_name, self._settings.dtype))
        job = self._jobs[span.ticket]
        output = self.output_of(job.request, row)
        output.warnings = job.payload.warnings
        output.prompt_tokens = span.end
        output.probe_data = self._probes.finish(span.ticket)
        return Outcome(span.ticket, position=span.end, progress=(1, 1), output=output)
