"""Chooses the kernel for each kind of layer and batch: the platform's if it passes its trial, or else plain torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

from torch import Tensor

from omni_core import (
    AttentionBackend,
    AttentionBatch,
    AttentionKernel,
    AttentionLayer,
    Platform,
    RunnerSpec,
    Settings,
    write_to_slots,
)
from omni_core.sdk import GraphInputs, PageBuffers, Transfers, record_fast_path, trial_failure, try_fast_path
from omni_transformers.attention.backend_trial import try_backend, try_write
from omni_transformers.attention.platform_ops import as_platform_op
from omni_transformers.attention.portable import PortableAttention

WriteToCache = Callable[[Tensor, Tensor, Tensor], None]  # as `AttentionBackend.write`


def page_size_of(platform: Platform, settings: Settings) -> int:
    """The number of tokens in a page of the KV cache."""
    backend = platform.kernels().attention_backend(settings) if settings.tuned else None
    return (backend or AttentionBackend).page_size


class Backends:
    """The attention of one worker: the platform's backend, or the one for `bit_exact`, or else the portable code."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.page_size = page_size_of(spec.platform, spec.settings)
        self.upload = Transfers(spec).upload  # for the metadata of a batch
        self._spec = spec
        self._platforms_backend = spec.platform.kernels().attention_backend(spec.settings)
        self._backend = self._platforms_backend if spec.settings.tuned else None
        if spec.exact_kernels:
            self._backend = spec.exact_kernels.attention_backend()
        self._tried_backend = cache(partial(_try_backend, self._backend, spec))
        self.cache_writer = cache(partial(_choose_writer, self._backend, spec))

    @property
    def obstacle_to_graphs(self) -> str | None:
        """Why no device graph can hold this attention, if that is known before any is tried."""
        return None if self._backend else "a graph needs the platform's attention kernel, which is absent or not tuned"

    def context(self) -> AbstractContextManager[object]:
        """The context in which the model must run, even if it computes its own attention."""
        return self._platforms_backend.context() if self._platforms_backend else nullcontext()

    def plan(self, layer: AttentionLayer, batch: AttentionBatch, has_changes: bool = False) -> AttentionKernel:
        """Return the fastest kernel that is right for the batch. With `has_changes`, it takes `ScoreChanges` too."""
        is_paged = batch.block_table is not None
        is_decoding = is_paged and max(batch.query_lengths) == 1
        backend = self._tried_backend(layer, is_paged, is_decoding, has_changes)
        kernel = backend.plan(layer, batch) if backend else None
        if backend is None or kernel is None:
            return PortableAttention(layer, batch, self.page_size)
        record_fast_path(_fast_path_name(backend, is_decoding), None)
        if self._spec.probes or self._spec.transforms:  # only these can bring a torch mode that looks at ops
            return as_platform_op(kernel, layer, batch)
        return kernel

    def graph_buffers(self, inputs: GraphInputs) -> PageBuffers:
        """The backend's fixed buffers for one set of pages."""
        return self._backend.graph_buffers(inputs) if self._backend else PageBuffers(inputs)

    def plan_graph(
        self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int, has_changes: bool
    ) -> AttentionKernel | None:
        """Return the backend's decoding kernel that a graph can hold, if it has one and has passed its trial."""
        backend = self._tried_backend(layer, True, True, has_changes)
        return backend.plan_graph(layer, buffers, num_sequences) if backend else None

    def plan_row_graph(
        self, layer: AttentionLayer, starts: Tensor, max_length: int, has_changes: bool
    ) -> AttentionKernel | None:
        """The same for an encoder's row of whole texts."""
        backend = self._tried_backend(layer, False, False, has_changes)
        return backend.plan_row_graph(layer, starts, max_length) if backend else None


def _choose_writer(backend: AttentionBackend | None, spec: RunnerSpec, layer: AttentionLayer) -> WriteToCache:
    """Return the fastest function that is right for storing such a layer's keys and values."""
    if backend is None or type(backend).write is AttentionBackend.write:
        return write_to_slots
    is_right = try_fast_path(f"{backend.name}, for the cache", partial(try_write, backend, layer, spec), together=True)
    return backend.write if is_right else write_to_slots


def _try_backend(
    backend: AttentionBackend | None,
    spec: RunnerSpec,
    layer: AttentionLayer,
    is_paged: bool,
    is_decoding: bool,
    has_changes: bool,
) -> AttentionBackend | None:
    """Return the backend if it passes the trial for such a batch. The model's start-up is the first to ask."""
    if backend is None or (has_changes and not (is_paged and backend.takes_score_changes)):
        return None
    trial = partial(try_backend, backend, layer, is_paged, is_decoding, has_changes, spec)
    failure = trial_failure(trial, together=True)
    if failure:
        record_fast_path(_fast_path_name(backend, is_decoding), failure)
    return None if failure else backend


def _fast_path_name(backend: AttentionBackend, is_decoding: bool) -> str:
    return f"{backend.name}, for {'decoding' if is_decoding else 'prefill'}"
