"""The base of the runners whose job is one text, which takes one pass and gives one row of numbers."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Generic

import numpy as np
from torch import Tensor

from omni_core import Batch, Outcome, Output, Prepared, Runner, RunnerSpec, Work
from omni_core.sdk import Probes, Transfers, not_finite
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.embed.passage import Passage, RequestT
from omni_transformers.limits import embedding_batch_limits


class OnePassRunner(Runner[RequestT, Passage], Generic[RequestT]):
    """Takes each batch through the model in as few passes as the model allows.

    On an accelerator, the jobs of a full batch end a step late. So the device is at work on the next batch while the
    host makes their results.
    """

    synchronizes = True  # it waits for each pass's own rows

    row_name: str  # such as "the embedding"
    split_into_passes: Callable[[list[Span]], list[list[Span]]]  # the method of its encoder

    def __init__(self, spec: RunnerSpec) -> None:
        self._settings = spec.settings
        self._probes = Probes(spec.probes)
        self._backends = Backends(spec)
        # By ticket. They are kept so that a retried step is not shown to the probes again.
        self._jobs: dict[int, Prepared[RequestT, Passage]] = {}
        self._transfers = Transfers(spec)
        self._launched: dict[int, tuple[Callable[[], Tensor], int]] = {}  # by ticket: its pass's rows, and its index
        max_texts, max_tokens = embedding_batch_limits(spec.platform, spec.settings)
        self._max_tokens = max_tokens
        self._max_late_jobs = 0 if spec.platform.is_host or spec.probes else max_texts // 2  # the next need room too

    @abstractmethod
    def compute(self, spans: list[Span]) -> Tensor:
        """Run one pass, and return a row for each text, in float32."""

    @abstractmethod
    def output_of(self, request: RequestT, row: Tensor) -> Output:
        """Make a request's output of its row, which is on the host."""

    def step(self, batch: Batch[RequestT, Passage]) -> list[Outcome]:
        spans = [self._span_of(work) for work in batch.work if work.position == 0]
        # Rounding depends on which texts share a pass.
        passes = [[span] for span in spans] if self._settings.deterministic else self.split_into_passes(spans)
        for spans_of_pass in filter(None, passes):
            with self._backends.context():
                download = self._transfers.start_download([self.compute(spans_of_pass)])
            rows = cache(lambda download=download: download()[0])
            self._launched |= {span.ticket: (rows, index) for index, span in enumerate(spans_of_pass)}

        is_full = 2 * sum(span.end for span in spans) > self._max_tokens
        late = {span.ticket: span.end for span in spans} if is_full and len(spans) <= self._max_late_jobs else {}
        tickets = [work.ticket for work in batch.work]
        return [Outcome(ticket, late[ticket]) if ticket in late else self._finish(ticket) for ticket in tickets]

    def release(self, ticket: int) -> None:
        self._jobs.pop(ticket, None)
        self._launched.pop(ticket, None)
        self._probes.finish(ticket)

    def _span_of(self, work: Work[RequestT, Passage]) -> Span:
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = self._probe_input(work.ticket, work.start)
        passage = self._jobs[work.ticket].payload
        return Span(work.ticket, 0, len(passage.tokens), passage.tokens, token_types=passage.token_types)

    def _probe_input(self, ticket: int, prepared: Prepared[RequestT, Passage]) -> Prepared[RequestT, Passage]:
        """Let the probes read or replace a text's tokens."""
        tokens = self._probes.filter("on_step_input", ticket, {"input_ids": prepared.payload.tokens})["input_ids"]
        if tokens is prepared.payload.tokens:
            return prepared
        return replace(prepared, payload=replace(prepared.payload, tokens=tokens))

    def _finish(self, ticket: int) -> Outcome:
        """Wait for a job's row, and end the job with its output, or with an error if the row is not finite."""
        job = self._jobs[ticket]
        num_tokens = len(job.payload.tokens)
        rows, index = self._launched[ticket]
        row = self._probes.filter("on_step_output", ticket, rows()[index])
        if not np.isfinite(row.numpy()).all():
            return Outcome(ticket, position=num_tokens, error=not_finite(self.row_name, self._settings.dtype))
        output = self.output_of(job.request, row)
        output.warnings = job.payload.warnings
        output.prompt_tokens = num_tokens
        output.probe_data = self._probes.finish(ticket)
        return Outcome(ticket, position=num_tokens, progress=(1, 1), output=output)
