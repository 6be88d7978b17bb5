"""Gets each span's next token from the device, and keeps the device busy while the host deals with those tokens.

Before it waits for a step, it launches the next one, which reads the chosen tokens where they lie on the device. When
the engine asks for that next step, it is under way already. So the engine knows nothing of this: each of its steps
still gives one token for each reply. What was launched for a reply that stops, or is suspended or retried, is dropped.

A step runs ahead only as a graph on an accelerator, and only if no reply needs the host to see its token first, as a
grammar or a probe does. Otherwise the host and the device take turns.
"""

from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from omni_core import CacheFullError, DeviceOutOfMemoryError, RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.chat.model_passes import ModelPasses
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.decoding.step import DecodingStep
from omni_transformers.output.replies import Replies
from omni_transformers.sampling.choices import Choice, read_choices
from omni_transformers.sampling.sampler import SampledRow
from omni_transformers.transfers import Transfers

_NO_TOKEN = -1  # in the choice of a span that only reads


class _Launch:
    """Work that has been queued on the device. It gives a choice for each of its spans."""

    def __init__(
        self, sampled: list[Span], rows: list[SampledRow], unsampled: list[Span], download: Callable[[], list[Tensor]]
    ) -> None:
        """`download` gives the tables of choices, and then the best logit of each unsampled span if there are any."""
        self.spans = sampled + unsampled
        self.rows = rows  # of the sampled spans
        self.index_of = {span.ticket: index for index, span in enumerate(self.spans)}
        self._download = download
        self._choices: list[Choice] | None = None

    def choices(self) -> list[Choice]:
        """Wait for the device, the first time, and return a choice for each span."""
        if self._choices is None:
            tables = list(self._download())
            best_logits = tables.pop().tolist() if len(self.spans) > len(self.rows) else []
            self._choices = [choice for table in tables for choice in read_choices(table)]
            self._choices += [Choice(_NO_TOKEN, best_logit) for best_logit in best_logits]
        return self._choices


class Launcher:
    """Runs the model and the sampler on the last stage."""

    def __init__(self, decoder: Decoder, passes: ModelPasses, replies: Replies, spec: RunnerSpec) -> None:
        self._packed = decoder.packed
        self._passes = passes
        self._replies = replies
        self._sampler = replies.sampler
        self._transfers = Transfers(spec)
        self._ahead: dict[int, _Launch] = {}  # by ticket, the launch that has the job's next step
        self._latest: _Launch | None = None  # whose tokens are still on the device

    def choose(self, spans: list[Span], incoming: list[Tensor] | None, allow_graphs: bool) -> list[Choice]:
        """Return a choice for each span, in order. One that does not end its sequence gets no token."""
        previous = self._latest
        try:
            launches = self._launch_missing(spans, incoming, allow_graphs)
            if self._packed and self._packed.samples_in_graphs:
                self._launch_ahead(spans, launches)
            if self._latest and self._latest is not previous:
                # Wait for it even if none of its jobs is here: its noise's buffer may be the next to be filled.
                if previous:
                    previous.choices()
                self._sampler.draw_ahead(self._latest.rows, num_skipped=1)
            pairs = zip(spans, launches, strict=True)
            return [launch.choices()[launch.index_of[span.ticket]] for span, launch in pairs]
        except BaseException:
            self._ahead.clear()  # what has been launched may rest on the work that failed
            raise

    def forget(self, ticket: int) -> None:
        """Drop any step that has been launched for a job."""
        self._ahead.pop(ticket, None)

    def _launch_missing(self, spans: list[Span], incoming: list[Tensor] | None, allow_graphs: bool) -> list[_Launch]:
        """Launch the spans that have not been launched ahead, and return the launch of every span."""
        found = [self._take_launch(span) for span in spans]
        missing = [span for span, launch in zip(spans, found, strict=True) if launch is None]
        if missing:
            self._latest = self._launch_graph(missing) or self._launch_passes(missing, incoming, allow_graphs)
        return [launch or self._latest for launch in found]  # type: ignore[misc]

    def _take_launch(self, span: Span) -> _Launch | None:
        launch = self._ahead.pop(span.ticket, None)
        if launch and launch.spans[launch.index_of[span.ticket]].start == span.start:
            return launch
        return None

    def _launch_graph(self, spans: list[Span]) -> _Launch | None:
        """Launch the model and the sampler as one graph, if every span reads one token and chooses the next."""
        packed = self._packed
        if not (packed and packed.samples_in_graphs and all(map(self._replies.chooses, spans))):
            return None
        if not packed.has_graph_for(spans):
            return None
        step = packed.decoding_step(spans, [span.tokens[span.start] for span in spans])
        return self._run_graph(spans, step, self._replies.rows_of(spans))

    def _run_graph(self, spans: list[Span], step: DecodingStep, rows: list[SampledRow]) -> _Launch:
        assert self._packed is not None
        assert self._packed.graphs is not None
        table = self._packed.graphs.forward_and_sample(step, rows)
        return _Launch(spans, rows, [], self._transfers.start_download([table]))

    def _launch_passes(self, spans: list[Span], incoming: list[Tensor] | None, allow_graphs: bool) -> _Launch:
        """Launch the model, and then the sampler."""
        chooses = [self._replies.chooses(span) for span in spans]
        sampled = list(compress(spans, chooses))
        unsampled = [span for span, is_sampled in zip(spans, chooses, strict=True) if not is_sampled]
        rows = self._replies.rows_of(sampled)
        self._sampler.draw_ahead(rows)
        logits = self._last_logits(spans, self._passes.run(spans, incoming, allow_graphs))

        best_logits = []
        if unsampled:
            best_logits = [self._select(logits.amax(dim=-1), np.logical_not(chooses))]
            logits = self._select(logits, np.array(chooses))
        tables = self._sampler.sample(logits, rows)
        if tables and self._packed and self._packed.graphs and self._packed.graphs.sampler:
            self._packed.graphs.sampler.keep_tokens(tables[0][:, 0])
        return _Launch(sampled, rows, unsampled, self._transfers.start_download(tables + best_logits))

    def _last_logits(self, spans: list[Span], outputs: list[Tensor]) -> Tensor:
        """Return the logits after each span's last token, in float32, once any echo and the probes have seen them."""
        for index, (span, *_) in enumerate(self._passes.split(spans)):
            if span.scores_prompt:
                outputs[index] = self._replies.score_prompt(span, outputs[index])
        logits = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self._replies.show_logits(spans, logits.float())

    def _select(self, values: Tensor, is_wanted: np.ndarray) -> Tensor:
        return values.index_select(0, self._transfers.upload(np.flatnonzero(is_wanted)))

    def _launch_ahead(self, spans: list[Span], launches: list[_Launch]) -> None:
        """Launch the next step of each reply that will go on unless its token turns out to end it."""
        assert self._packed is not None
        next_spans = []
        token_ids = []
        for span, launch in zip(spans, launches, strict=True):
            index = launch.index_of[span.ticket]
            if index >= len(launch.rows) or not self._replies.has_room_after_next(span.ticket):
                continue
            next_spans.append(Span(span.ticket, span.end, span.end + 1, span.tokens, pictures=span.pictures))
            # Waiting for an earlier launch leaves the device busy with the latest.
            token_ids.append(-1 - index if launch is self._latest else launch.choices()[index].token)
        if not (next_spans and self._replies.may_run_ahead(next_spans) and self._packed.has_graph_for(next_spans)):
            return
        try:
            step = self._packed.decoding_step(next_spans, token_ids, is_ahead=True)
        except (CacheFullError, DeviceOutOfMemoryError):
            return  # the step will say so when its turn comes
        self._latest = self._run_graph(next_spans, step, self._replies.rows_of(next_spans, is_ahead=True))
        self._ahead.update(dict.fromkeys(self._latest.index_of, self._latest))
