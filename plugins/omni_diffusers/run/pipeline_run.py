"""One output on its way through a pipeline."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import torch
from PIL import Image

from omni_core import GenerationError, InvalidRequestError, OmniError, Prepared, RunnerSpec
from omni_core.sdk import Probes, not_finite
from omni_diffusers.batching.arguments import tensors_in
from omni_diffusers.model.loading import denoisers_of, private_copy, replace_component, with_inner_pipelines
from omni_diffusers.model.samplers import make_scheduler
from omni_diffusers.pictures.lazy import Decoding, LazyPicture
from omni_diffusers.run.pausing import Call, PausableThread
from omni_diffusers.run.pipeline_scope import PipelineScope


class StepCounter:
    """Stands in for the pipeline's progress bar, which counts steps. Pauses do not: guidance can make two a step."""

    def __init__(self, total: int) -> None:
        self.done, self.total = 0, total
        self._items: Iterable[Any] = ()

    def __call__(self, iterable: Any = None, total: int | None = None, **looks: object) -> "StepCounter":
        self._items, self.done = iterable, 0
        self.total = len(iterable) if hasattr(iterable, "__len__") else total or self.total
        return self

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def update(self, steps: int = 1) -> None:
        self.done += steps

    def __enter__(self) -> "StepCounter":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Run:
    """Paused at `call` or for `decoding`, or ended with `returned` or `error`."""

    def __init__(
        self, ticket: int, prepared: Prepared, spec: RunnerSpec, probes: Probes, decoder: Executor | None = None
    ) -> None:
        """With a `decoder`, large input pictures are decoded there while other runs go on."""
        self.ticket, self.prepared, self._spec, self._probes = ticket, prepared, spec, probes
        request, platform = prepared.request, spec.platform
        source = platform.noise(request.seed, request.generator_device, spec.device_index)
        on_draw = partial(probes.filter, "on_draw", ticket)
        self.noise = PipelineScope(source, request.seed, spec, on_draw)
        self.lora = request.lora
        self.steps = StepCounter(prepared.cost.steps)
        self.reply: Any = None  # the denoiser's answer to `call`, kept if the batch is retried
        self.decoding: Future[Image.Image] | None = None
        self.returned: Any = None
        self.error: OmniError | None = None
        self._decoder = decoder
        self._lazy_pictures: list[LazyPicture] = []
        self._thread = PausableThread(on_pause=platform.park_thread)

    @property
    def call(self) -> Call | None:
        return self._thread.call

    @property
    def paused(self) -> bool:
        return self._thread.paused

    def start(self, pipeline: Any, **overrides: Any) -> None:
        pipeline, request = private_copy(pipeline), self.prepared.request
        for part in with_inner_pipelines(pipeline):
            counts_denoising = bool(denoisers_of(part))
            part.progress_bar = self.steps if counts_denoising else StepCounter(0)
        if request.sampler or request.flow_shift:
            replace_component(pipeline, "scheduler", make_scheduler(pipeline, request.sampler, request.flow_shift))
        with self.noise.own_global_state():
            self._thread.start(partial(self._main, pipeline, overrides))
        self._after_turn()

    def resume(self) -> None:
        reply, self.reply = self.reply, None
        if self.call:
            reply = self._probes.filter("on_step_output", self.ticket, reply)
        if not all(tensor.isfinite().all() for tensor in tensors_in(reply)):
            raise not_finite(f"the denoiser's output at step {self.steps.done + 1}", self._spec.settings.dtype)
        with self.noise.own_global_state():
            self._thread.resume(reply)
        self._after_turn()

    def cancel(self) -> None:
        self.reply = None
        if self.decoding:
            self.decoding.cancel()
        self._thread.cancel()
        self._lazy_pictures.clear()

    def fail(self, cause: Exception) -> None:
        """End the run with an error. It is the request's own if its `extra_params` are the likely cause."""
        self.error = self._spec.platform.core_error(cause)
        extra_params = self.prepared.request.extra_params
        if extra_params and isinstance(self.error, GenerationError) and self._arguments_can_cause(cause):
            self.error = InvalidRequestError(
                f"extra_params: the pipeline failed with this {', '.join(extra_params)}: {self.error}"
            )

    def _arguments_can_cause(self, cause: Exception) -> bool:
        if isinstance(cause, GenerationError):  # NaN, which float16 makes unaided
            return self._spec.settings.dtype != "float16"
        if isinstance(cause, RuntimeError):  # torch's: after one whole step, the shapes are known to fit
            return self.steps.done == 0
        return True

    def _after_turn(self) -> None:
        if self.call:
            for picture in self._lazy_pictures:
                picture.unload()
            self.call.arguments = self._probes.filter("on_step_input", self.ticket, self.call.arguments)

    def _main(self, pipeline: Any, overrides: dict[str, Any]) -> None:
        try:
            self._spec.platform.set_device(self._spec.device_index)
            plan = self.prepared.payload
            arguments = {name: self._with_own_pictures(value) for name, value in plan.arguments.items()} | overrides
            with torch.no_grad(), self._probes.context(), self.noise:
                self.returned = pipeline(**arguments, generator=self.noise.generator, output_type=plan.output_type)
        except Exception as error:
            self.fail(error)

    def _with_own_pictures(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._with_own_pictures(item) for item in value]
        if isinstance(value, LazyPicture):
            value = value.view(self._decode)
            self._lazy_pictures.append(value)
        return value

    def _decode(self, decoding: Decoding) -> Image.Image:
        """Called on the pipeline's thread, which gives up its turn until the picture is there."""
        if self._decoder is None:
            return decoding()
        future = self.decoding = self._decoder.submit(decoding)
        self._thread.pause(None)
        self.decoding = None
        return future.result()
