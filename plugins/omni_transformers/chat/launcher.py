"""Runs the model and the sampler, and keeps the device busy while the host deals with the sampled tokens.

Before it waits for a step, it launches the next one, which takes the sampled tokens from where they lie on the device.
When the engine asks for that next step, it is under way already. So the engine knows nothing of this: each of its steps
still gives one token for each sequence. What was launched for one that stops, or is suspended or retried, is dropped.

A step runs ahead only as a graph on an accelerator, and only if no sequence needs the host to see its token first, as
a grammar or a probe does. Otherwise the host and the device take turns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core import CacheFullError, DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import Transfers
from omni_transformers.attention.packing import Span
from omni_transformers.chat.model_passes import ModelInput, ModelPasses
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.decoding.step import DecodingStep
from omni_transformers.output.processor import OutputProcessor
from omni_transformers.sampling.sampled_tokens import SampledToken, unpack_sampled
from omni_transformers.sampling.state import SamplingRow

_NO_TOKEN = -1  # for a chunk of a prompt that is not its last


class _Launch:
    """Work that has been queued on the device. It gives a sampled token for each of its spans."""

    def __init__(
        self, sampled: list[Span], rows: list[SamplingRow], unsampled: list[Span], download: Callable[[], list[Tensor]]
    ) -> None:
        """`download` gives the tables of sampled tokens, and then the best logit of any unsampled spans."""
        self.spans = sampled + unsampled
        self.rows = rows  # of the sampled spans
        self.index_of = {span.ticket: index for index, span in enumerate(self.spans)}
        self._download = download
        self._tokens: list[SampledToken] | None = None

    def wait(self) -> list[SampledToken]:
        """Wait for the device, the first time, and return the token of each span."""
        if self._tokens is None:
            tables = list(self._download())
            best_logits = tables.pop().tolist() if len(self.spans) > len(self.rows) else []
            self._tokens = [token for table in tables for token in unpack_sampled(table)]
            self._tokens += [SampledToken(_NO_TOKEN, best_logit) for best_logit in best_logits]
        return self._tokens


class _Logits(NamedTuple):
    """The logits after some spans, which have yet to go through the sampler."""

    spans: list[Span]
    values: Tensor  # a row for each span
    needs_token: list[bool]  # for each span
    rows: list[SamplingRow]  # of the spans that need a token


class ModelOutput(NamedTuple):
    """A step whose passes through the model are queued on the device."""

    spans: list[Span]
    launched_ahead: list[_Launch | None]  # for each span, the launch that had it before this step began
    logits: _Logits | None  # of the other spans, unless a graph has sampled from them already
    previous: _Launch | None  # the latest launch before this step


class Launcher:
    """Runs the model and the sampler on the last stage."""

    def __init__(
        self, decoder: Decoder, passes: ModelPasses, output_processor: OutputProcessor, spec: RunnerSpec
    ) -> None:
        self._packed = decoder.packed
        self._passes = passes
        self._output_processor = output_processor
        self._sampler = output_processor.sampler
        self._transfers = Transfers(spec)
        self._ahead: dict[int, _Launch] = {}  # by ticket, the launch that has the job's next step
        self._latest: _Launch | None = None  # whose tokens are still on the device

    def run_model(self, inputs: ModelInput) -> ModelOutput:
        """Queue the model for the spans that have not been launched ahead. This does not wait for the device."""
        previous = self._latest
        launched_ahead = [self._take_launch(span) for span in inputs.spans]
        missing = [span for span, launch in zip(inputs.spans, launched_ahead, strict=True) if launch is None]
        logits = None
        with self._dropping_ahead_on_error():
            graph_launch = self._launch_graph(missing) if missing else None
            if graph_launch:
                self._latest = graph_launch
            elif missing:
                logits = self._run_passes(inputs._replace(spans=missing))
        return ModelOutput(inputs.spans, launched_ahead, logits, previous)

    def sample(self, output: ModelOutput, may_run_ahead: bool) -> list[SampledToken]:
        """Wait for the token of each span, once the next step is launched. A span within a prompt gets `_NO_TOKEN`."""
        with self._dropping_ahead_on_error():
            if output.logits:
                self._latest = self._launch_sampler(output.logits)
            if self._latest is None:  # no job has had a span yet
                return []
            launches = [launch or self._latest for launch in output.launched_ahead]
            if may_run_ahead and self._samples_in_graphs():
                self._launch_ahead(output.spans, launches)
            if self._latest is not output.previous:
                # Wait for it even if none of its jobs is here: its noise's buffer may be the next to be filled.
                if output.previous:
                    output.previous.wait()
                self._sampler.draw_ahead(self._latest.rows, num_skipped=1)
            pairs = zip(output.spans, launches, strict=True)
            return [launch.wait()[launch.index_of[span.ticket]] for span, launch in pairs]

    def has_launched(self, spans: list[Span]) -> bool:
        """Whether the next step of any of these sequences is under way already."""
        return any(span.ticket in self._ahead for span in spans)

    def forget(self, ticket: int) -> None:
        """Drop any step that has been launched for a job."""
        self._ahead.pop(ticket, None)

    @contextmanager
    def _dropping_ahead_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._ahead.clear()  # what has been launched may rest on the work that failed
            raise

    def _samples_in_graphs(self) -> bool:
        return bool(self._packed and self._packed.samples_in_graphs) and not self._output_processor.has_watchers()

    def _take_launch(self, span: Span) -> _Launch | None:
        launch = self._ahead.pop(span.ticket, None)
        if launch and launch.spans[launch.index_of[span.ticket]].start == span.start:
            return launch
        return None

    def _launch_graph(self, spans: list[Span]) -> _Launch | None:
        """Launch the model and the sampler as one graph, if every span is one token and needs the next."""
        packed = self._packed
        if not (packed and self._samples_in_graphs() and all(map(self._output_processor.needs_token, spans))):
            return None
        if not packed.has_graph_for(spans):
            return None
        step = packed.decoding_step(spans, [span.tokens[span.start] for span in spans])
        return self._run_graph(spans, step, self._output_processor.sampling_rows(spans))

    def _run_graph(self, spans: list[Span], step: DecodingStep, rows: list[SamplingRow]) -> _Launch:
        assert self._packed is not None
        assert self._packed.graphs is not None
        table = self._packed.graphs.forward_and_sample(step, rows)
        return _Launch(spans, rows, [], self._transfers.start_download([table]))

    def _run_passes(self, inputs: ModelInput) -> _Logits:
        """Launch the model without the sampler. Other threads draw the host's noise meanwhile."""
        needs_token = [self._output_processor.needs_token(span) for span in inputs.spans]
        rows = self._output_processor.sampling_rows(list(compress(inputs.spans, needs_token)))
        self._sampler.draw_ahead(rows)
        return _Logits(inputs.spans, self._last_logits(inputs.spans, self._passes.run(inputs)), needs_token, rows)

    def _launch_sampler(self, pending: _Logits) -> _Launch:
        spans, logits, needs_token, rows = pending
        sampled = list(compress(spans, needs_token))
        unsampled = [span for span, is_sampled in zip(spans, needs_token, strict=True) if not is_sampled]
        best_logits = []
        if unsampled:
            best_logits = [self._select(logits.amax(dim=-1), np.logical_not(needs_token))]
            logits = self._select(logits, np.array(needs_token))
        tables = self._sampler.sample(logits, rows)
        if tables and self._packed and self._packed.graphs and self._packed.graphs.sampler:
            self._packed.graphs.sampler.keep_tokens(tables[0][:, 0])
        return _Launch(sampled, rows, unsampled, self._transfers.start_download(tables + best_logits))

    def _last_logits(self, spans: list[Span], outputs: list[Tensor]) -> Tensor:
        """Return the logits after each span's last token, in float32, once any echo and the probes have seen them."""
        for index, (span, *_) in enumerate(self._passes.split(spans)):
            if span.needs_prompt_logprobs:
                outputs[index] = self._output_processor.add_prompt_logits(span, outputs[index])
        logits = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self._output_processor.probe_logits(spans, logits.float())

    def _select(self, values: Tensor, is_wanted: np.ndarray) -> Tensor:
        return values.index_select(0, self._transfers.upload(np.flatnonzero(is_wanted)))

    def _launch_ahead(self, spans: list[Span], launches: list[_Launch]) -> None:
        """Launch the next step of each sequence that will go on unless its token turns out to end it."""
        assert self._packed is not None
        next_spans = []
        token_ids = []
        for span, launch in zip(spans, launches, strict=True):
            index = launch.index_of[span.ticket]
            if index >= len(launch.rows) or not self._output_processor.room_after_next(span.ticket):
                continue
            next_spans.append(span._replace(start=span.end, end=span.end + 1, needs_prompt_logprobs=False))
            # Waiting for an earlier launch leaves the device busy with the latest.
            token_ids.append(-1 - index if launch is self._latest else launch.wait()[index].token)
        if not (
            next_spans and self._output_processor.may_run_ahead(next_spans) and self._packed.has_graph_for(next_spans)
        ):
            return
        try:
            step = self._packed.decoding_step(next_spans, token_ids, is_ahead=True)
        except (CacheFullError, DeviceOutOfMemoryError):
            return  # the step will say so when its turn comes
        self._latest = self._run_graph(
            next_spans, step, self._output_processor.sampling_rows(next_spans, is_ahead=True)
        )
        self._ahead.update(dict.fromkeys(self._latest.index_of, self._latest))
