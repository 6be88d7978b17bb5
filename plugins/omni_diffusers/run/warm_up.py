"""Makes one call of a compiled denoiser at start-up, so that the first request does not wait for the compiler."""

import logging
from concurrent.futures import Future
from contextlib import suppress

from omni_core import InvalidRequestError, PreparerSpec, RunnerSpec
from omni_core.sdk import compiled_modules, record_fast_path
from omni_diffusers.payload import PreparedRequest
from omni_diffusers.prepare.preparer import PipelinePreparer
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.pipeline_run import PipelineRun
from omni_diffusers.run.thread_pool import RequestThreads

_log = logging.getLogger("omni_core")


def warm_up(model: LoadedPipeline, spec: RunnerSpec, threads: RequestThreads) -> None:
    """Compile for the pipeline's default size. This does nothing if no module is compiled.

    A pipeline is compiled only if the user asks for it, so a failure is raised, and there is no fallback.
    """
    if not any(compiled_modules(module) for module in model.modules.values()):
        return
    record_fast_path("compiled blocks", None)
    prepared = _default_request(spec)
    if prepared is None:
        _log.warning("the pipeline has no default request to warm up with, so its first request waits for the compiler")
        return
    _log.info("compiling for the default size")
    run = PipelineRun.without_probes(prepared, spec, threads)
    try:
        run.start(model.by_task[prepared.payload.task])
        if run.error:
            raise run.error
        if run.call:
            run.call.forward()
    finally:
        run.cancel()


def _default_request(spec: RunnerSpec) -> PreparedRequest | None:
    preparer = PipelinePreparer(PreparerSpec(spec.model, spec.settings, spec.platform, lambda request: None, Future()))
    for fields in ({"prompt": "a picture"}, {}):
        with suppress(InvalidRequestError):
            return preparer.prepare(preparer.request_type(seed=0, **fields))
    return None
