"""Chooses the kernel for each kind of layer and batch: the platform's if it passes its trial, or else plain torch."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, Platform, RunnerSpec, Settings
from omni_transformers.attention.backend_trial import try_backend
from omni_transformers.attention.method_backend import MethodBackend, overrides_attention_methods
from omni_transformers.attention.platform_ops import as_platform_op
from omni_transformers.attention.portable import PortableAttention
from omni_transformers.trials import exact_kernels_of, trial_failure

_log = logging.getLogger("omni_transformers")


def page_size_of(platform: Platform, settings: Settings) -> int:
    """The number of tokens in a page of the KV cache."""
    backend = platform.attention_backend(settings) if settings.tuned else None
    return (backend or AttentionBackend).page_size


class Backends:
    """The attention backends of one worker."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.page_size = page_size_of(spec.platform, spec.settings)
        self._spec = spec
        self._own_backend = spec.platform.attention_backend(spec.settings)
        self._candidates: list[AttentionBackend] = []
        if spec.settings.tuned and overrides_attention_methods(spec.platform):
            self._candidates.append(MethodBackend(spec.platform, self.page_size))
        if spec.settings.tuned and self._own_backend:
            self._candidates.append(self._own_backend)
        exact_kernels = exact_kernels_of(spec)
        exact_backend = exact_kernels.attention_backend() if exact_kernels else None
        if exact_backend:
            self._candidates.append(exact_backend)
        self._trusted: dict[tuple[AttentionLayer, bool, bool], list[AttentionBackend]] = {}

    def context(self) -> AbstractContextManager[object]:
        """The context in which the model must run, even if it computes its own attention."""
        return self._own_backend.context() if self._own_backend else nullcontext()

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel:
        """Return the fastest kernel that is right for the batch."""
        for backend in self._trusted_for(layer, batch):
            kernel = backend.plan(layer, batch)
            if kernel is None:
                continue
            if self._spec.probes or self._spec.transforms:  # only these can bring a torch mode that looks at ops
                return as_platform_op(kernel, layer, batch)
            return kernel
        return PortableAttention(layer, batch, self.page_size)

    def _trusted_for(self, layer: AttentionLayer, batch: AttentionBatch) -> list[AttentionBackend]:
        """The backends that pass the trial for such a batch. The model's own start-up trial is the first to ask."""
        is_paged = batch.block_table is not None
        is_decoding = is_paged and max(batch.query_lengths) == 1
        kind = (layer, is_paged, is_decoding)
        if kind not in self._trusted:
            self._trusted[kind] = [backend for backend in self._candidates if self._passes(backend, *kind)]
        return self._trusted[kind]

    def _passes(self, backend: AttentionBackend, layer: AttentionLayer, is_paged: bool, is_decoding: bool) -> bool:
        failure = trial_failure(self._spec, partial(try_backend, backend, layer, is_paged, is_decoding, self._spec))
        if failure:
            work = "replies" if is_decoding else "prompts and texts"
            _log.warning("%s is off for %s, so slower attention runs: %s", backend.name, work, failure)
        return failure is None
