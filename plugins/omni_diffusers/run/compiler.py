"""Compiles a pipeline's denoisers at start-up, so that the first request does not wait for the compiler."""

import logging
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from omni_core import InvalidRequestError, PreparerSpec, RunnerSpec
from omni_core.sdk import (
    COMPILED_BLOCKS,
    QuantizedWeight,
    RequestThreads,
    TrialError,
    compile_blocks,
    compiled_modules,
    compiles_by_default,
    current_ranks,
    describe,
    record_fast_path,
    trial_failure,
)
from omni_diffusers.batching.arguments import cloned, tensors_in
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.model.components import denoisers_of
from omni_diffusers.payload import PreparedRequest
from omni_diffusers.prepare.preparer import PipelinePreparer
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.pipeline_run import PipelineRun

_log = logging.getLogger("omni_core")
_EPSILONS = 16  # by which a compiled denoiser may differ; FLUX.1-dev in bfloat16 differed by two
_LEAST_TOLERANCE = 2**-7  # it allows for TF32


class Compiler:
    """Warms up the blocks that `compile` has compiled, or compiles them itself under `auto_compile`.

    What the user has asked for raises if it fails. What is compiled here is undone instead.
    """

    def __init__(self, model: LoadedPipeline, spec: RunnerSpec, threads: RequestThreads) -> None:
        self._model = model
        self._spec = spec
        self._threads = threads
        self._own_blocks: list[nn.Module] = []

    def warm_up(self) -> None:
        """Compile for the pipeline's default size. This does nothing if no module is to be compiled."""
        denoisers = denoisers_of(self._model.pipeline).values()
        if any(compiled_modules(module) for module in self._model.modules.values()):
            record_fast_path(COMPILED_BLOCKS, None)
            call = self._default_call()
            if call:
                call.forward()
        elif self._spec.settings.auto_compile and all(compiles_by_default(each, self._spec) for each in denoisers):
            failure = trial_failure(partial(self._compile_and_compare, list(denoisers)), together=True)
            if failure:
                self._undo(failure)
            record_fast_path(COMPILED_BLOCKS, None)

    def gives_way(self, error: Exception) -> bool:
        """If the error is that of a compiler which the user did not ask for, undo the compiling and return True."""
        if not self._own_blocks or not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            return False
        self._undo(f"{describe(error):.300}")
        return True

    def _undo(self, reason: str) -> None:
        self._model.graphs.drop()
        while self._own_blocks:
            del self._own_blocks.pop().forward
        record_fast_path(COMPILED_BLOCKS, reason)

    def _compile_and_compare(self, denoisers: list[nn.Module]) -> None:
        if any(current_ranks().exchange("compiling", self._model.oom_policy.default_plan.offload)):
            raise TrialError("the weights are offloaded")
        call = self._default_call()
        expected = tensors_in(call.forward(cloned(call.arguments))) if call else []
        self._own_blocks = [block for each in denoisers for block in compile_blocks(each, dynamic=None)]
        if not self._own_blocks:
            raise TrialError("the denoiser names no repeated blocks")
        if call is None:
            return
        precision = QuantizedWeight.precision_of(call.module, getattr(torch, self._spec.settings.dtype))
        tolerance = max(_EPSILONS * torch.finfo(precision).eps, _LEAST_TOLERANCE)
        for ours, plain in zip(tensors_in(call.forward()), expected, strict=True):
            if not (ours - plain).float().norm() <= tolerance * plain.float().norm():
                raise TrialError("the compiled denoiser gives another output")

    def _default_call(self) -> DenoiserCall | None:
        """The first denoiser call of a request that gives only a prompt."""
        prepared = _default_request(self._spec)
        if prepared is None:
            _log.warning("the pipeline has no default request, so its first request waits for the compiler")
            return None
        _log.info("compiling for the default size")
        run = PipelineRun.without_probes(prepared, self._spec, self._threads)
        try:
            run.start(self._model.by_task[prepared.payload.task])
            if run.error:
                raise run.error
            return run.call
        finally:
            run.cancel()


def _default_request(spec: RunnerSpec) -> PreparedRequest | None:
    preparer = PipelinePreparer(PreparerSpec(spec.model, spec.settings, spec.platform, lambda request: None, Future()))
    for fields in ({"prompt": "a picture"}, {}):
        with suppress(InvalidRequestError):
            return preparer.prepare(preparer.request_type(seed=0, **fields))
    return None
