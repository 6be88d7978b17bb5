"""Runs a whole decoding step as one graph: the model, its attention and, on an accelerator, the sampler.

There is a graph for each of a few sizes of batch, and a step is padded to the next. All of them read one set of fixed
buffers. Each is compared with the model's own pass before it is used.

An accelerator captures them all at start-up. The CPU's graphs are recordings of its ops, and each is made at its first
use, since a large batch takes a CPU long.

The sampler is captured in a few variants. `top_k`, `top_p`, `min_p` or a seed need the one that sorts each row of
logits. The kernels for penalties, masks and logprobs are launched after the graph. A model whose code looks at its
values, as a few mixtures of experts do, cannot be captured.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from omni_core import DeviceOutOfMemoryError, RunnerSpec, SetupError
from omni_core.sdk import QuantizedWeight, describe, is_watched, record_fast_path, trial_failure
from omni_transformers.attention.backends import Backends
from omni_transformers.decoding.step import DecodingStep
from omni_transformers.decoding.step_buffers import StepBuffers, StepModel
from omni_transformers.sampling.batch_sampler import GREEDY, BatchSampler, features_of
from omni_transformers.sampling.graph_sampler import VARIANTS, GraphSampler, SamplerVariant
from omni_transformers.sampling.state import SamplingRow
from omni_transformers.trials import perturbed_results, require_same_work

# The names of the fast paths.
DECODING_GRAPHS = "decoding graphs"
_SAMPLING_IN_GRAPHS = "sampling in the graphs"


class StepGraphs:
    """The captured steps of one model."""

    def __init__(
        self, model: StepModel, max_rows: int, backends: Backends, spec: RunnerSpec, sampler: BatchSampler | None = None
    ) -> None:
        """With a `sampler`, the graphs end by sampling tokens."""
        self._model = model
        self._spec = spec
        self._sizes = batch_sizes(max_rows, spec.platform.is_host)
        self._make_buffers = partial(StepBuffers, model, max_rows, backends, spec, sampler)
        self._buffers: StepBuffers | None = None  # they are made with the first graph
        self._launches: dict[tuple[int, SamplerVariant], Callable[[], object]] = {}
        self._expected: dict[int, Tensor] = {}  # the model's own output for each size of the trial
        self._variants = list(VARIANTS) if sampler else [GREEDY]  # those that have not failed

    @property
    def sampler(self) -> GraphSampler | None:
        """The buffers of sampling, if there are graphs and they end by sampling tokens."""
        return self._buffers.sampler if self._buffers else None

    def capture_at_start(self) -> None:
        """Capture the graphs that are not left to their first use.

        The largest comes first, so that the others fit in the memory that it has used.
        """
        if is_watched(self._spec):
            self._fall_back(GREEDY, "a torch mode must see the model's own calls")
        for size in [1] if self._spec.platform.is_host else reversed(self._sizes):
            for variant in list(self._variants):
                self._launch_of(size, variant)
        self._expected.clear()

    def can_run(self, num_rows: int) -> bool:
        """Whether a step of this size has a graph, which is captured now if it has not been yet."""
        if num_rows > self._sizes[-1] or is_watched(self._spec):
            return False
        return self._launch_of(self._size_for(num_rows), GREEDY) is not None

    def forward(self, step: DecodingStep, incoming: Tensor | None = None) -> Tensor:
        """Return what the pass would, for a step that `can_run`. The next launch overwrites the result."""
        return self._run(self._launches[self._size_for(step.num_rows), GREEDY], step, incoming)

    def forward_and_sample(self, step: DecodingStep, rows: Sequence[SamplingRow]) -> Tensor:
        """Return the table of sampled tokens, for a step that `can_run`. The next launch overwrites the result."""
        assert self.sampler is not None
        features = features_of(rows)
        variant = next((each for each in self._variants if features <= each), GREEDY)
        self.sampler.load(rows, features)
        logits = self._run(self._launches[self._size_for(step.num_rows), variant], step)
        return self.sampler.finish(logits, rows, features, variant)

    def _size_for(self, num_rows: int) -> int:
        return self._sizes[bisect_left(self._sizes, num_rows)]

    def _run(self, launch: Callable[[], object], step: DecodingStep, incoming: Tensor | None = None) -> Tensor:
        assert self._buffers is not None
        self._buffers.load(step, incoming)
        launch()
        return self._buffers.output[: step.num_rows]

    # Capturing

    def _launch_of(self, size: int, variant: SamplerVariant) -> Callable[[], object] | None:
        if variant in self._variants and (size, variant) not in self._launches:
            try:
                failure = trial_failure(partial(self._capture, size, variant), together=True)
            except Exception as error:
                if not isinstance(self._spec.platform.core_error(error), DeviceOutOfMemoryError):
                    raise
                failure = f"the device has no room for it ({describe(error)})"
            if failure:
                self._fall_back(variant, failure)
        return self._launches.get((size, variant))

    def _capture(self, size: int, variant: SamplerVariant) -> None:
        """Capture a step on padding alone, and keep it if it gives what the model gives for a made-up sequence."""
        buffers = self._buffers = self._buffers or self._make_buffers()
        buffers.load(self._model.trial.first_rows(0), None)
        work = partial(buffers.work, size, variant, buffers.graph_attention(size))
        launch = self._spec.platform.kernels().capture_graph(self._spec.device_index, work)

        trial = self._model.trial.first_rows(size)
        if buffers.sampler:
            buffers.sampler.load_trial(trial.num_rows)
        output = self._run(launch, trial, self._model.sample_input)
        if buffers.sampler:
            buffers.sampler.check_trial(output, variant)
        run_plain = partial(buffers.run_eagerly, trial)
        dtype = QuantizedWeight.precision_of(self._model.module, getattr(torch, self._spec.settings.dtype))
        if trial.num_rows not in self._expected or self._spec.platform.is_host:  # which captures long after start-up
            self._expected[trial.num_rows] = run_plain()
        perturbed = perturbed_results(self._model.module, run_plain, dtype)
        require_same_work(output, self._expected[trial.num_rows], dtype, self._spec, perturbed)
        self._launches[size, variant] = launch
        record_fast_path(DECODING_GRAPHS if variant == GREEDY else _SAMPLING_IN_GRAPHS, None)

    def _fall_back(self, variant: SamplerVariant, reason: str) -> None:
        if variant != GREEDY:
            record_fast_path(_SAMPLING_IN_GRAPHS, reason)
            self._variants.remove(variant)
            return
        is_start_up = not (self._spec.platform.is_host and self._launches)
        if self._spec.settings.device_graphs and is_start_up:
            raise SetupError(f"device_graphs cannot be used, as the decoding step cannot be captured: {reason}")
        record_fast_path(DECODING_GRAPHS, reason)
        self._variants.clear()
        self._launches.clear()
        self._buffers = None


def batch_sizes(max_rows: int, is_host: bool) -> list[int]:
    """The sizes of batch that get a graph. Padding costs a CPU arithmetic, and an accelerator next to nothing."""
    if is_host:
        sizes = [1, 2, *range(4, 32, 4), *range(32, max_rows, 16)]
    else:
        sizes = [1, 2, 4, 8, 16, 32, 64, 96, *range(128, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]
