"""The fixed buffers of a captured decoding step, and the work that a graph does on them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from omni_core import AttentionKernel, AttentionLayer, RunnerSpec
from omni_core.sdk import GraphInputs, LiveOp
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.pass_attention import PassAttention, planned_for_graph, step_attention
from omni_transformers.decoding.step import DecodingStep, RunPass
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.graph_sampler import GraphSampler, SamplerVariant


class StepModel(NamedTuple):
    """What must be known about a model to capture its step."""

    module: nn.Module
    run_pass: RunPass
    padding: list[int]  # the columns of a row that belongs to no sequence
    trial: DecodingStep  # one short sequence, a token to a row, in pages that no other sequence has
    max_pages: int  # that one row can have, over all its pasts
    sample_input: Tensor | None = None  # hidden states of one token, if they come from the stage before


class StepBuffers:
    """All that a model's graphs read and write, besides its weights and its cache. A graph uses the first rows."""

    def __init__(
        self, model: StepModel, max_rows: int, backends: Backends, spec: RunnerSpec, sampler: BatchSampler | None
    ) -> None:
        self._model = model
        self._backends = backends
        self._is_on_host = spec.platform.is_host

        self._inputs = GraphInputs(
            spec.platform.device(spec.device_index), spec.platform.pin, max_rows, max_rows * model.max_pages
        )
        self._columns = self._inputs.add_columns(len(model.padding), np.int64)
        self._padding = np.array(model.padding)[:, None]
        self._page_buffers = [backends.graph_buffers(self._inputs) for _ in model.trial.pasts]
        self._step_attention: PassAttention  # of the step that has been loaded, for a graph on the host
        self.sampler = GraphSampler(sampler, self._inputs, max_rows, spec.platform) if sampler else None
        self._incoming = None if model.sample_input is None else model.sample_input.repeat_interleave(max_rows, dim=0)
        first_row = self.run_eagerly(model.trial.first_rows(1))
        self.output = first_row.new_zeros((max_rows, *first_row.shape[1:]))

    def load(self, step: DecodingStep, incoming: Tensor | None) -> None:
        """Put a step into the buffers. The rows after its own become padding."""
        self._columns.host[:, : step.num_rows] = step.columns
        self._columns.host[:, step.num_rows :] = self._padding
        if self._is_on_host:
            self._step_attention = step_attention(step.pasts, self._backends)
        else:
            for buffers, pasts in zip(self._page_buffers, step.pasts, strict=True):
                buffers.update(pasts.key_lengths, pasts.pages)
        self._inputs.send()
        if self._incoming is not None and incoming is not None:
            self._incoming[: step.num_rows].copy_(incoming)

    def work(self, size: int, variant: SamplerVariant, attend: PassAttention) -> None:
        """Take the first rows of the buffers through the model and the sampler. This is all that a graph does."""
        ids, *other_columns = self._columns.device[:, :size].unbind()
        if self.sampler:
            ids = self.sampler.input_tokens(ids)
        incoming = None if self._incoming is None else self._incoming[:size]
        output = self._model.run_pass([ids, *other_columns], incoming, attend)
        self.output[:size].copy_(output)
        if self.sampler:
            self.sampler.sample(output, variant)

    def graph_attention(self, size: int) -> PassAttention:
        """Attention for a graph of this size, which follows whatever step has been loaded."""
        if self._is_on_host:
            return LiveOp(lambda *arguments: self._step_attention(*arguments))

        def plan(number: int, layer: AttentionLayer, has_changes: bool) -> AttentionKernel | None:
            return self._backends.plan_graph(layer, self._page_buffers[number], size, has_changes)

        return planned_for_graph(plan)

    def run_eagerly(self, step: DecodingStep) -> Tensor:
        """Run the model's own pass on a made-up step, with none of the buffers."""
        columns = list(self._backends.upload(np.ascontiguousarray(step.columns)).unbind())
        sample_input = self._model.sample_input
        incoming = None if sample_input is None else sample_input.repeat_interleave(step.num_rows, dim=0)
        return self._model.run_pass(columns, incoming, step_attention(step.pasts, self._backends))
