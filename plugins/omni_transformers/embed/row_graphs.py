"""Runs an encoder's pass as one device graph. There is a graph for each of a few sizes of row, made at its first use.

A row is padded to the next size with texts of its own, so no real text attends to the padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import QuantizedWeight, is_watched, record_fast_path, trial_failure
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.pass_attention import PassAttention, encoder_attention, planned_for_graph
from omni_transformers.limits import embedding_batch_limits
from omni_transformers.trials import perturbed_results, require_same_work

ENCODER_GRAPHS = "encoder graphs"
_SMALLEST_ROW = 16
_SHORTEST_BOUND = 512  # on the length of a graph's texts; each further bound is four times the last

# Takes the table of a row, which has a column for each token, and returns a vector for each token.
RunRow = Callable[[Tensor, PassAttention], Tensor]


class _Shape(NamedTuple):
    """What a graph fixes."""

    num_tokens: int
    max_length: int  # of a text
    num_fields: int  # the table's rows: ids, positions and perhaps token types


class _Graph(NamedTuple):
    inputs: Tensor  # the table, and then where each text starts
    launch: Callable[[], object]


class RowGraphs:
    """The captured passes of one encoder."""

    def __init__(self, model: nn.Module, run_row: RunRow, backends: Backends, spec: RunnerSpec) -> None:
        self._model = model
        self._run_row = run_row
        self._backends = backends
        self._spec = spec
        self._max_texts, self._max_tokens = embedding_batch_limits(spec.platform, spec.settings)
        self._graphs: dict[_Shape, _Graph] = {}
        self._output: Tensor | None = None  # of whichever graph ran last
        self.failure: str | None = None  # why there are no graphs any more

    def forward(self, table: np.ndarray, lengths: Sequence[int]) -> Tensor | None:
        """Return a row's vectors, which the next call overwrites, or None if the model's own code must run."""
        num_tokens = table.shape[1]
        if self.failure or num_tokens > self._max_tokens or len(lengths) > self._max_texts or is_watched(self._spec):
            return None
        size = min(row_size(num_tokens), self._max_tokens)
        shape = _Shape(size, min(_length_bound(max(lengths)), size), len(table))
        inputs = self._backends.upload(self._padded(shape, table, lengths))
        if shape not in self._graphs:
            self._try_capture(shape, inputs, table, lengths)
        return self._launch(self._graphs[shape], inputs)[:num_tokens] if shape in self._graphs else None

    def _padded(self, shape: _Shape, table: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
        """A graph's inputs. The padding repeats the first token."""
        num_tokens = table.shape[1]
        padding = np.repeat(table[:, :1], shape.num_tokens - num_tokens, axis=1)
        max_texts = min(self._max_texts + shape.num_tokens // shape.max_length + 1, shape.num_tokens)
        padding_ends = num_tokens + shape.max_length * np.arange(1, max_texts - len(lengths) + 1)
        starts = np.concatenate([[0], np.cumsum(lengths), padding_ends.clip(max=shape.num_tokens)])
        return np.concatenate([np.hstack([table, padding]).ravel(), starts], dtype=np.int32)

    def _launch(self, graph: _Graph, inputs: Tensor) -> Tensor:
        assert self._output is not None
        graph.inputs.copy_(inputs)
        graph.launch()
        return self._output

    def _try_capture(self, shape: _Shape, inputs: Tensor, table: np.ndarray, lengths: Sequence[int]) -> None:
        try:
            self.failure = trial_failure(partial(self._capture, shape, inputs, table, lengths))
        except Exception as error:
            if not isinstance(self._spec.platform.translate_error(error), DeviceOutOfMemoryError):
                raise
            self.failure = "the device has no room for them"
        record_fast_path(ENCODER_GRAPHS, self.failure)
        if self.failure:
            self._spec.platform.synchronize(self._spec.device_index)  # a launch may still be queued
            self._graphs.clear()
            self._output = None
            self._spec.platform.empty_cache()

    def _capture(self, shape: _Shape, inputs: Tensor, table: np.ndarray, lengths: Sequence[int]) -> None:
        """Capture a pass, and keep it if it gives for this row what the model gives with no padding."""
        attention = encoder_attention(list(lengths), self._backends)
        run_plain = partial(self._run_row, self._backends.upload(table), attention)
        expected = run_plain()
        if not expected.isfinite().all():  # this row can prove nothing, and must not spoil the graphs of others
            return
        if self._output is None:
            self._output = expected.new_empty((self._max_tokens, expected.shape[1]))
        output = self._output[: shape.num_tokens]

        buffer = inputs.clone()
        buffered_table = buffer[: shape.num_fields * shape.num_tokens].view(shape.num_fields, -1)
        starts = buffer[buffered_table.numel() :]
        plan = self._backends.plan_row_graph
        attend = planned_for_graph(lambda number, layer, changes: plan(layer, starts, shape.max_length, changes))

        def work() -> None:
            output.copy_(self._run_row(buffered_table.long(), attend))

        graph = _Graph(buffer, self._spec.platform.kernels().capture_graph(self._spec.device_index, work))
        output.zero_()  # so that a graph that writes nothing cannot pass
        precision = QuantizedWeight.precision_of(self._model, getattr(torch, self._spec.settings.dtype))
        perturbed = perturbed_results(self._model, run_plain, precision)
        require_same_work(self._launch(graph, inputs)[: len(expected)], expected, precision, self._spec, perturbed)
        self._graphs[shape] = graph


def row_size(num_tokens: int) -> int:
    """The size of row that holds so many tokens. The larger a row, the less of it may be padding."""
    power = max(1 << (num_tokens - 1).bit_length(), _SMALLEST_ROW)
    step = power // (1 if power <= 256 else 4 if power <= 2048 else 8)
    return num_tokens + -num_tokens % step


def _length_bound(longest: int) -> int:
    bound = _SHORTEST_BOUND
    while bound < longest:
        bound *= 4
    return bound
