"""Runs a whole decoding step as one graph: the model, its attention and, on an accelerator, the sampler.

There is a graph for each of a few sizes of batch, and a step is padded to the next. All of them read one set of fixed
buffers. Each is compared with the model's own pass before it is used.

An accelerator captures them all at start-up. The CPU's graphs are recordings of its ops, and each is made at its first
use, since a large batch takes a CPU long.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core import AttentionKernel, AttentionLayer, DeviceOutOfMemoryError, RunnerSpec, ScoreChanges, SetupError
from omni_core.sdk import GraphInputs, LiveOp, describe
from omni_transformers.attention.backends import Backends
from omni_transformers.cache.block_tables import Pasts
from omni_transformers.decoding.step import AttendToPages, DecodingStep, RunPass, StepAttention
from omni_transformers.sampling.batch_sampler import GREEDY, BatchSampler, features_of
from omni_transformers.sampling.graph_sampler import VARIANTS, GraphSampler, Variant
from omni_transformers.sampling.sampler import SampledRow
from omni_transformers.settings import TextSettings
from omni_transformers.transfers import Transfers
from omni_transformers.trials import TrialError, require_same_work, trial_failure

_log = logging.getLogger("omni_transformers")


class StepModel(NamedTuple):
    """What must be known about a model to capture its step."""

    run_pass: RunPass
    padding: list[int]  # the columns of a row that belongs to no sequence
    trial: DecodingStep  # one short sequence, a token to a row, in pages that no other sequence has
    max_pages: int  # that one row can have, over all its pasts
    sample_input: Tensor | None = None  # hidden states of one token, if they come from the stage before


class StepGraphs:
    """The captured steps of one model."""

    def __init__(
        self, model: StepModel, max_rows: int, backends: Backends, spec: RunnerSpec, sampler: BatchSampler | None = None
    ) -> None:
        """With a `sampler`, the graphs end by choosing tokens."""
        self._model = model
        self._backends = backends
        self._spec = spec
        self._transfers = Transfers(spec)
        self.sizes = batch_sizes(max_rows, spec.platform.is_host)
        self._launches: dict[tuple[int, Variant], Callable[[], object]] = {}
        self._variants = list(VARIANTS) if sampler else [GREEDY]  # those that have not failed
        self._num_own_modes = 2 if spec.is_bit_exact else 0

        self._inputs = GraphInputs(spec.platform, spec.device_index, max_rows, max_rows * model.max_pages)
        self._columns = self._inputs.add_columns(len(model.padding), np.int64)
        self._padding = np.array(model.padding)[:, None]
        self._page_buffers = [backends.graph_buffers(self._inputs) for _ in model.trial.pasts]
        self._step_attention: AttendToPages  # of the step that a graph on the host is running
        self.sampler = GraphSampler(sampler, self._inputs, max_rows, spec.platform) if sampler else None
        self._incoming = None
        if model.sample_input is not None:
            self._incoming = model.sample_input.repeat_interleave(max_rows, dim=0)
        self._output: Tensor | None = None

    def capture_all(self) -> None:
        """Capture every graph now. The largest comes first, so that the others fit in the memory that it has used."""
        for size in reversed(self.sizes):
            for variant in list(self._variants):
                self._launch_of(size, variant)

    def can_run(self, num_rows: int) -> bool:
        """Whether a step of this size has a graph, which is captured now if it has not been yet."""
        # Any torch mode but the bit-exact ones has been promised the model's own calls.
        num_modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
        if num_modes != self._num_own_modes or num_rows > self.sizes[-1]:
            return False
        return self._launch_of(self._size_for(num_rows), GREEDY) is not None

    def forward(self, step: DecodingStep, incoming: Tensor | None = None) -> Tensor:
        """Return what the pass would, for a step that `can_run`. The next launch overwrites the result."""
        if self._incoming is not None and incoming is not None:
            self._incoming[: step.num_rows].copy_(incoming)
        return self._run(self._launches[self._size_for(step.num_rows), GREEDY], step)

    def forward_and_sample(self, step: DecodingStep, rows: Sequence[SampledRow]) -> Tensor:
        """Return the table of choices, for a step that `can_run`. The next launch overwrites the result."""
        assert self.sampler is not None
        size = self._size_for(step.num_rows)
        features = features_of(rows)
        variant = next((each for each in self._variants if features <= each and (size, each) in self._launches), GREEDY)
        self.sampler.load(rows, features)
        logits = self._run(self._launches[size, variant], step)
        return self.sampler.finish(logits, rows, features, variant)

    def _size_for(self, num_rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, num_rows)]

    def _run(self, launch: Callable[[], object], step: DecodingStep) -> Tensor:
        self._load(step)
        launch()
        assert self._output is not None
        return self._output[: step.num_rows]

    def _load(self, step: DecodingStep) -> None:
        """Put a step into the fixed buffers."""
        self._columns.host[:, : step.num_rows] = step.columns
        self._columns.host[:, step.num_rows :] = self._padding
        if self._spec.platform.is_host:
            self._step_attention = StepAttention(step.pasts, self._backends, self._transfers)
        else:
            for buffers, pasts in zip(self._page_buffers, step.pasts, strict=True):
                buffers.update(pasts.key_lengths, pasts.pages)
        self._inputs.send()

    # Capturing

    def _launch_of(self, size: int, variant: Variant) -> Callable[[], object] | None:
        if variant in self._variants and (size, variant) not in self._launches:
            try:
                failure = trial_failure(self._spec, partial(self._capture, size, variant))
            except Exception as error:
                if not isinstance(self._spec.platform.core_error(error), DeviceOutOfMemoryError):
                    raise
                failure = f"the device has no room for it ({describe(error)})"
            if failure:
                self._step_down(variant, failure)
        return self._launches.get((size, variant))

    def _capture(self, size: int, variant: Variant) -> None:
        """Capture a step on padding alone, and keep it if it gives what the model gives for a made-up sequence."""
        self._load(_first_rows(self._model.trial, 0))
        if self._incoming is not None and self._model.sample_input is not None:
            self._incoming.copy_(self._model.sample_input)
        if self._output is None:  # a graph's results must be in memory that was taken before the capture
            row = self._run_eagerly(_first_rows(self._model.trial, 1))
            self._output = row.new_zeros((self.sizes[-1], *row.shape[1:]))
        attend = self._attention_of_graph(size)
        launch = self._spec.platform.capture_graph(self._spec.device_index, partial(self._work, size, variant, attend))

        trial = _first_rows(self._model.trial, size)
        if self.sampler:
            self.sampler.load_trial(trial.num_rows)
        output = self._run(launch, trial)
        if self.sampler:
            self.sampler.check_trial(output, variant)
        require_same_work(output, self._run_eagerly(trial), getattr(torch, self._spec.settings.dtype), self._spec)
        self._launches[size, variant] = launch

    def _work(self, size: int, variant: Variant, attend: AttendToPages) -> None:
        """All that a graph does."""
        assert self._output is not None
        ids, *other_columns = self._columns.device[:, :size].unbind()
        if self.sampler:
            ids = self.sampler.input_tokens(ids)
        incoming = None if self._incoming is None else self._incoming[:size]
        output = self._model.run_pass([ids, *other_columns], incoming, attend)
        self._output[:size].copy_(output)
        if self.sampler:
            self.sampler.sample(output, variant)

    def _attention_of_graph(self, size: int) -> AttendToPages:
        if self._spec.platform.is_host:
            return LiveOp(lambda *arguments: self._step_attention(*arguments))
        kernels: dict[tuple[int, AttentionLayer, bool], AttentionKernel] = {}

        def attend(
            number: int, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
        ) -> Tensor:
            has_changes = not changes.is_empty
            if (number, layer, has_changes) not in kernels:
                kernel = self._backends.plan_graph(layer, self._page_buffers[number], size, has_changes)
                if kernel is None:
                    raise TrialError("the platform has no attention kernel for it that a graph can hold")
                kernels[number, layer, has_changes] = kernel
            kernel = kernels[number, layer, has_changes]
            return kernel(query, keys, values, changes) if has_changes else kernel(query, keys, values)

        return attend

    def _run_eagerly(self, step: DecodingStep) -> Tensor:
        columns = list(self._transfers.upload(np.ascontiguousarray(step.columns)).unbind())
        incoming = None if self._incoming is None else self._incoming[: step.num_rows]
        return self._model.run_pass(columns, incoming, StepAttention(step.pasts, self._backends, self._transfers))

    def _step_down(self, variant: Variant, reason: str) -> None:
        if variant != GREEDY:
            _log.warning("sampling runs outside the decoding step's graph, so it is slower: %s", reason)
            self._variants.remove(variant)
            return
        is_start_up = not (self._spec.platform.is_host and self._launches)
        if self._spec.settings.section(TextSettings).device_graphs and is_start_up:
            raise SetupError(f"device_graphs cannot be used, as the decoding step cannot be captured: {reason}")
        _log.warning("decoding steps are not replayed, so they are slower: %s", reason)
        self._variants.clear()
        self._launches.clear()


def batch_sizes(max_rows: int, is_host: bool) -> list[int]:
    """The sizes of batch that get a graph. Padding costs a CPU arithmetic, and an accelerator next to nothing."""
    if is_host:
        sizes = [1, 2, *range(4, 32, 4), *range(32, max_rows, 16)]
    else:
        sizes = [1, 2, 4, 8, 16, 32, 64, 96, *range(128, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]


def _first_rows(step: DecodingStep, count: int) -> DecodingStep:
    pasts = [Pasts(*(values[:count] for values in each)) for each in step.pasts]
    return DecodingStep(step.columns[:, :count], pasts)
