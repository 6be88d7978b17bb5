"""Replays the steps in which every sequence reads one token. Each size of batch is recorded at its first use.

A replay is the model's own ops on fixed buffers. Between them attention runs live, because each step has other pasts.
"""

import logging
from collections.abc import Callable
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from omni_core import AttentionLayer, RunnerSpec, SetupError
from omni_core.sdk import RecordedCall, compiled_modules
from omni_transformers.attention.portable import ScoreChanges
from omni_transformers.replay.modes import LiftedModes, num_modes
from omni_transformers.replay.program import Function, build_program
from omni_transformers.replay.recorder import Recorder
from omni_transformers.settings import TextSettings
from omni_transformers.transfers import Transfers
from omni_transformers.trials import exact_kernels_of, require_same_work, trial_failure

_log = logging.getLogger("omni_transformers")

# `RowAttention.attend`, or something that stands for it.
AttendToPages = Callable[[AttentionLayer, Tensor, Tensor, Tensor, ScoreChanges], Tensor]
# One pass through the model. It takes a column of integers for each token, and the hidden states of the stage before,
# if there is one. It returns a row for each token.
RunPass = Callable[[Tensor, Tensor | None, AttendToPages], Tensor]


def why_not_replayed(model: nn.Module, spec: RunnerSpec) -> str | None:
    """Return what rules replaying out before it is tried, if anything does."""
    if spec.settings.section(TextSettings).enforce_eager:
        return "enforce_eager is set"
    if spec.is_bit_exact and not exact_kernels_of(spec):  # a recording would hold a rounded copy of every weight
        return "bit_exact has no fused kernels here"
    if not spec.platform.replays_steps:
        return f"{spec.platform.name} does not support it"
    if compiled_modules(model):
        return "part of the model is compiled"
    return None


class ReplayedSteps:
    """The recorded steps of one decoder."""

    def __init__(self, run_pass: RunPass, padding: list[int], spec: RunnerSpec, transfers: Transfers) -> None:
        """`padding` is the column of integers for a token that belongs to no sequence."""
        self._run_pass = run_pass
        self._padding = np.array(padding, dtype=np.int64)[:, None]
        self._spec = spec
        self._transfers = transfers
        self._steps: dict[int, _RecordedStep] = {}  # by the size of the batch
        self._has_failed = False
        self._num_own_modes = 2 if spec.is_bit_exact else 0

    def run(self, columns: np.ndarray, incoming: Tensor | None, attend: AttendToPages) -> Tensor | None:
        """Return what the pass would, or None if it cannot be replayed. The next replay may overwrite the result."""
        # Any other torch mode has been promised the model's own calls.
        if self._has_failed or num_modes() != self._num_own_modes:
            return None
        count = columns.shape[1]
        size = _padded_size(count)
        padded = np.concatenate([columns, self._padding.repeat(size - count, axis=1)], axis=1)
        inputs = self._transfers.upload(padded)
        if size not in self._steps:
            failure = trial_failure(self._spec, partial(self._record, inputs, count, incoming, attend))
            if failure:
                self._step_down(failure)
                return None
        return self._steps[size].run(inputs, count, incoming, attend)

    def _record(self, inputs: Tensor, count: int, incoming: Tensor | None, attend: AttendToPages) -> None:
        """Record a step on padding alone, and keep it if it gives what the model gives for these real inputs."""
        size = inputs.shape[1]
        padding = self._transfers.upload(self._padding.repeat(size, axis=1))
        step = _RecordedStep(self._run_pass, padding, incoming, self._fuse)
        replayed = step.run(inputs, count, incoming, attend)
        expected = self._run_pass(inputs[:, :count], incoming, attend)
        is_finite = expected.isfinite()  # a request that overflows is no fault of the replay
        replayed = torch.where(is_finite, replayed, 0)
        expected = torch.where(is_finite, expected, 0)
        require_same_work(replayed, expected, getattr(torch, self._spec.settings.dtype), self._spec)
        self._steps[size] = step

    def _fuse(self, calls: list[RecordedCall]) -> list[Function]:
        platform = self._spec.platform
        functions = platform.fuse(calls) if self._spec.settings.tuned else [call.run for call in calls]
        if self._spec.settings.section(TextSettings).device_graphs:
            return [platform.capture_graph(self._spec.device_index, partial(_call_each, functions))]
        return functions

    def _step_down(self, reason: str) -> None:
        if self._spec.settings.section(TextSettings).device_graphs and not self._steps:
            raise SetupError(f"device_graphs cannot be used, as the decoding step cannot be captured: {reason}")
        _log.warning("decoding steps are not replayed, so they are slower: %s", reason)
        self._has_failed = True
        self._steps.clear()


class _RecordedStep:
    """The step for one size of batch. Rows past the real sequences are padding, whose results nobody reads."""

    def __init__(
        self,
        run_pass: RunPass,
        padding: Tensor,
        incoming: Tensor | None,
        fuse: Callable[[list[RecordedCall]], list[Function]],
    ) -> None:
        self._size = padding.shape[1]
        self._inputs = padding
        self._incoming = None
        if incoming is not None:
            self._incoming = incoming.new_zeros((self._size, *incoming.shape[1:]))
        # These three belong to the step that is being replayed.
        self._count = 0
        self._attend: AttendToPages
        self._modes: LiftedModes

        recorder = Recorder()

        def note_attention(layer: AttentionLayer, query: Tensor, *others: object) -> Tensor:
            shape = (self._size, layer.num_heads, layer.value_size)
            return recorder.add_live_call(self._attend_into, (layer, query, *others), partial(query.new_zeros, shape))

        with LiftedModes() as modes:
            with recorder.recording(), modes.restored():
                output = run_pass(self._inputs, self._incoming, note_attention)
            inputs = [recorder.place_of(tensor) for tensor in (self._inputs, self._incoming) if tensor is not None]
            self._functions, self._output = build_program(recorder.calls, inputs, recorder.place_of(output), fuse)

    def run(self, inputs: Tensor, count: int, incoming: Tensor | None, attend: AttendToPages) -> Tensor:
        self._inputs.copy_(inputs)
        if self._incoming is not None and incoming is not None:
            self._incoming[:count].copy_(incoming)
        self._count = count
        self._attend = attend
        with LiftedModes() as self._modes:
            _call_each(self._functions)
        return self._output[:count]

    def _attend_into(
        self, output: Tensor, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, changes: ScoreChanges
    ) -> None:
        if self._count < self._size:
            output[self._count :].zero_()
            output = output[: self._count]
            query = query[: self._count]
        with self._modes.restored():
            result = self._attend(layer, query, keys, values, changes)
        output.copy_(result)


def _call_each(functions: list[Function]) -> None:
    for function in functions:
        function()


def _padded_size(count: int) -> int:
    """The size of batch that serves so many sequences. Each size costs a recording, and padding costs arithmetic."""
    if count <= 2:
        return count
    step = 4 if count <= 32 else 16
    return ceil(count / step) * step
