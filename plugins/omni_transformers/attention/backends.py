"""Chooses the kernel for each kind of layer and batch: the platform's if it passes its trial, or else plain torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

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
from omni_core.sdk import GraphInputs, PageBuffers, try_fast_path
from omni_transformers.attention.backend_trial import try_backend, try_write
from omni_transformers.attention.platform_ops import as_platform_op
from omni_transformers.attention.portable import PortableAttention
from omni_transformers.trials import exact_kernels_of

WriteToCache = Callable[[Tensor, Tensor, Tensor], None]  # as `AttentionBackend.write`


def page_size_of(platform: Platform, settings: Settings) -> int:
    """The number of tokens in a page of the KV cache."""
    backend = platform.kernels().attention_backend(settings) if settings.tuned else None
    return (backend or AttentionBackend).page_size


class Backends:
    """The attention backends of one worker."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.page_size = page_size_of(spec.platform, spec.settings)
        self._spec = spec
        self._own_backend = spec.platform.kernels().attention_backend(spec.settings)
        self._candidates: list[AttentionBackend] = []
        if spec.settings.tuned and self._own_backend:
            self._candidates.append(self._own_backend)
        exact_kernels = exact_kernels_of(spec)
        exact_backend = exact_kernels.attention_backend() if exact_kernels else None
        if exact_backend:
            self._candidates.append(exact_backend)
        self._writers: dict[AttentionLayer, WriteToCache] = {}
        self._trusted: dict[tuple[AttentionLayer, bool, bool, bool], list[AttentionBackend]] = {}

    def context(self) -> AbstractContextManager[object]:
        """The context in which the model must run, even if it computes its own attention."""
        return self._own_backend.context() if self._own_backend else nullcontext()

    def plan(self, layer: AttentionLayer, batch: AttentionBatch, has_changes: bool = False) -> AttentionKernel:
        """Return the fastest kernel that is right for the batch. With `has_changes`, it takes `ScoreChanges` too."""
        is_paged = batch.block_table is not None
        is_decoding = is_paged and max(batch.query_lengths) == 1
        for backend in self._trusted_for(layer, is_paged, is_decoding, has_changes):
            kernel = backend.plan(layer, batch)
            if kernel is None:
                continue
            if self._spec.probes or self._spec.transforms:  # only these can bring a torch mode that looks at ops
                return as_platform_op(kernel, layer, batch)
            return kernel
        return PortableAttention(layer, batch, self.page_size)

    def graph_buffers(self, inputs: GraphInputs) -> PageBuffers:
        """The platform's fixed buffers for one set of pages."""
        return self._own_backend.graph_buffers(inputs) if self._own_backend else PageBuffers(inputs)

    def plan_graph(
        self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int, has_changes: bool
    ) -> AttentionKernel | None:
        """Return the platform's decoding kernel that a graph can hold, if it has one and its backend is right."""
        if self._own_backend is None or self._own_backend not in self._trusted_for(layer, True, True, has_changes):
            return None
        return self._own_backend.plan_graph(layer, buffers, num_sequences)

    def cache_writer(self, layer: AttentionLayer) -> WriteToCache:
        """Return the fastest function that is right for storing such a layer's keys and values."""
        if layer not in self._writers:
            self._writers[layer] = write_to_slots
            backend = self._own_backend
            has_own_write = backend in self._candidates and type(backend).write is not AttentionBackend.write
            if backend and has_own_write and self._passes(backend, "the cache", partial(try_write, backend, layer)):
                self._writers[layer] = backend.write
        return self._writers[layer]

    def _trusted_for(
        self, layer: AttentionLayer, is_paged: bool, is_decoding: bool, has_changes: bool
    ) -> list[AttentionBackend]:
        """The backends that pass the trial for such a batch. The model's own start-up trial is the first to ask."""
        kind = (layer, is_paged, is_decoding, has_changes)
        if kind not in self._trusted:
            work = "decoding" if is_decoding else "prefill"
            able = [each for each in self._candidates if not has_changes or (is_paged and each.takes_score_changes)]
            self._trusted[kind] = [each for each in able if self._passes(each, work, partial(try_backend, each, *kind))]
        return self._trusted[kind]

    def _passes(self, backend: AttentionBackend, work: str, trial: Callable[[RunnerSpec], None]) -> bool:
        return try_fast_path(f"{backend.name}, for {work}", partial(trial, self._spec))
