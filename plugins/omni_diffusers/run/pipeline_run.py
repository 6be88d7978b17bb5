"""One job on its way through a stock pipeline."""

from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Self

from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from PIL import Image
from torch.utils._pytree import tree_map_only

from omni_core import GenerationError, InvalidRequestError, OmniError, RunnerSpec
from omni_core.sdk import PausableThread, Probes, RequestThreads, compute_context
from omni_diffusers.batching.arguments import tensors_in
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.model.components import denoisers_of, private_copy, replace_component, with_inner_pipelines
from omni_diffusers.model.samplers import make_scheduler
from omni_diffusers.model.step_caches import NO_CACHE, CacheChoice, StepCache
from omni_diffusers.payload import Arguments, PreparedRequest
from omni_diffusers.pictures.lazy import Decoding, LazyPicture
from omni_diffusers.run.finite_check import FiniteCheck
from omni_diffusers.run.pipeline_scope import PipelineScope
from omni_diffusers.run.step_counter import StepCounter


class PipelineRun:
    """One call of a pipeline, with its own thread, scheduler and noise.

    After `start` or `resume`, the run is in one of four states. It is paused at a denoiser's `call`, or paused while an
    input picture is decoded, or it has ended with what the pipeline `returned`, or it has an `error`.
    """

    def __init__(
        self,
        ticket: int,
        prepared: PreparedRequest,
        spec: RunnerSpec,
        probes: Probes,
        threads: RequestThreads,
        picture_decoder: Executor | None = None,
    ) -> None:
        """With a `picture_decoder`, large input pictures are decoded there while other runs go on."""
        request = prepared.request
        assert request.seed is not None
        source = spec.platform.noise(request.seed, request.generator_device, spec.device_index)

        self.ticket = ticket
        self.prepared = prepared
        self.lora = request.lora
        self.noise = PipelineScope(source, request.seed, spec, on_draw=partial(probes.filter, "on_draw", ticket))
        self.steps = StepCounter(prepared.cost.steps)
        self.denoiser_output: object = None  # for `call`; a retried batch does not compute it again
        self.decoding: Future[Image.Image] | None = None  # the input picture that the run waits for
        self.returned: BaseOutput = None
        self.error: OmniError | None = None
        self.step_cache: StepCache | None = None

        self._spec = spec
        self._probes = probes
        self._picture_decoder = picture_decoder
        self._finite_check = FiniteCheck(spec)
        self._lazy_pictures: list[LazyPicture] = []
        self._thread = PausableThread(threads, on_pause=spec.platform.park_thread)

    @classmethod
    def without_probes(cls, prepared: PreparedRequest, spec: RunnerSpec, threads: RequestThreads) -> Self:
        """A run for the runner's own use, such as warming up. It belongs to no job, so no probe sees it."""
        return cls(-1, prepared, replace(spec, probes=()), Probes(()), threads)

    @property
    def call(self) -> DenoiserCall | None:
        """The denoiser call that the run is paused at, if it is paused at one."""
        return self._thread.call

    @property
    def is_paused(self) -> bool:
        return self._thread.is_paused

    @property
    def is_waiting_for_picture(self) -> bool:
        """Whether the run cannot be resumed yet, because an input picture is still being decoded."""
        return self.decoding is not None and not self.decoding.done()

    def start(self, pipeline: DiffusionPipeline, **overrides: object) -> None:
        """Run a private copy of the pipeline until its first pause. `overrides` replace some of its arguments."""
        request = self.prepared.request
        pipeline = private_copy(pipeline)
        for part in with_inner_pipelines(pipeline):
            # The steps of an inner pipeline that has no denoiser, such as a prior, do not count as progress.
            part.progress_bar = self.steps if denoisers_of(part) else StepCounter(0)
        if request.sampler or request.flow_shift:
            replace_component(pipeline, "scheduler", make_scheduler(pipeline, request.sampler, request.flow_shift))
        if request.step_cache and request.step_cache != NO_CACHE:
            self.step_cache = StepCache(CacheChoice.parse(request.step_cache), pipeline)
        with self.step_cache_installed():
            self._thread.start(partial(self._call_pipeline, pipeline, overrides))
        self._after_turn()

    def resume(self) -> None:
        """Give the pipeline the `denoiser_output`, and run it until its next pause."""
        output = self.denoiser_output
        self.denoiser_output = None
        if self.call:
            output = self._probes.filter("on_step_output", self.ticket, output)
        self._finite_check.add(tensors_in(output), self.steps.done + 1)
        with self.step_cache_installed():
            self._thread.resume(output)
        if not self.is_paused:
            self._finite_check.finish()
        self._after_turn()

    def cancel(self) -> None:
        """End the pipeline's call, and let go of its tensors and pictures."""
        self.denoiser_output = None
        if self.decoding:
            self.decoding.cancel()
        self._thread.cancel()
        self._lazy_pictures.clear()
        self.step_cache = None

    def step_cache_installed(self) -> AbstractContextManager[object]:
        """A context in which the shared denoiser has the hooks of this run's step cache, if the run has one."""
        return self.step_cache.installed() if self.step_cache else nullcontext()

    def fail(self, cause: Exception) -> None:
        """Set `error`. It is an `InvalidRequestError` if the request's `extra_params` are the likely cause."""
        self.error = self._spec.platform.core_error(cause)
        extra_params = self.prepared.request.extra_params
        if extra_params and isinstance(self.error, GenerationError) and self._arguments_can_cause(cause):
            names = ", ".join(extra_params)
            self.error = InvalidRequestError(f"extra_params: the pipeline failed with this {names}: {self.error}")

    def _arguments_can_cause(self, cause: Exception) -> bool:
        if isinstance(cause, GenerationError):  # an output holds NaN, which float16 can cause by itself
            return self._spec.settings.dtype != "float16"
        if isinstance(cause, RuntimeError):  # torch raised it, and after one whole step the shapes are known to fit
            return self.steps.done == 0
        return True

    def _after_turn(self) -> None:
        if not self.call:
            return
        for picture in self._lazy_pictures:  # the pipeline has encoded its input pictures by now
            picture.unload()
        self.call.arguments = self._probes.filter("on_step_input", self.ticket, self.call.arguments)

    # The methods below run on the pipeline's thread.

    def _call_pipeline(self, pipeline: DiffusionPipeline, overrides: Arguments) -> None:
        payload = self.prepared.payload
        try:
            self._spec.platform.set_device(self._spec.device_index)
            arguments = tree_map_only(LazyPicture, self._own_view, payload.arguments) | overrides
            with compute_context(self._spec), self.noise.own_global_state(), self.noise:
                self.returned = pipeline(**arguments, generator=self.noise.generator, output_type=payload.output_type)
        except Exception as error:
            self.fail(error)

    def _own_view(self, picture: LazyPicture) -> LazyPicture:
        """This run's own view of a lazy picture, since the jobs of a request share the picture."""
        view = picture.view(self._decode_picture)
        self._lazy_pictures.append(view)
        return view

    def _decode_picture(self, decoding: Decoding) -> Image.Image:
        """Decode a picture on the decoder's thread, and pause until it is there."""
        if self._picture_decoder is None:
            return decoding()
        future = self._picture_decoder.submit(decoding)
        self.decoding = future
        self._thread.pause(None)
        self.decoding = None
        return future.result()
