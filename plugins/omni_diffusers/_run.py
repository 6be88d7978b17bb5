"""One output on its way through a pipeline."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from omni_core import OmniError, Prepared, RunnerSpec
from omni_core.errors import not_finite
from omni_core.noise_scope import NoiseScope
from omni_core.probe import Probes
from omni_diffusers._arguments import tensors_in
from omni_diffusers._loading import private_copy
from omni_diffusers._pausing import Call, PausableThread
from omni_diffusers._samplers import make_scheduler


class StepCounter:
    """Stands in for the pipeline's progress bar, which counts steps. Pauses do not: guidance can make two a step."""

    def __init__(self, total: int) -> None:
        self.done, self.total = 0, total
        self._items: Iterable[Any] = ()

    def __call__(self, iterable: Any = None, total: int | None = None) -> "StepCounter":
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
    """Paused at `call`, or ended with `returned` or `error`."""

    def __init__(self, ticket: int, prepared: Prepared, spec: RunnerSpec, probes: Probes) -> None:
        self.ticket, self.prepared, self._spec, self._probes = ticket, prepared, spec, probes
        request, platform = prepared.request, spec.platform
        source = platform.noise(request.seed, request.generator_device, spec.device_index)
        on_draw = partial(probes.filter, "on_draw", ticket)
        self.noise = NoiseScope(source, request.seed, platform, spec.device_index, on_draw)
        self.lora = request.lora
        self.steps = StepCounter(prepared.cost.steps)
        self.reply: Any = None  # the denoiser's answer to `call`, kept if the batch is retried
        self.returned: Any = None
        self.error: OmniError | None = None
        self._thread = PausableThread(on_pause=platform.park_thread)

    @property
    def call(self) -> Call | None:
        return self._thread.call

    def start(self, pipeline: Any, **overrides: Any) -> None:
        pipeline = private_copy(pipeline)
        pipeline.progress_bar, request = self.steps, self.prepared.request
        if request.sampler or request.flow_shift:
            vars(pipeline)["scheduler"] = make_scheduler(pipeline, request.sampler, request.flow_shift)
        with self.noise.own_global_state():
            self._thread.start(partial(self._main, pipeline, overrides))
        self._show_input()

    def resume(self) -> None:
        reply, self.reply = self._probes.filter("on_step_output", self.ticket, self.reply), None
        if not all(tensor.isfinite().all() for tensor in tensors_in(reply)):
            raise not_finite(f"the denoiser's output at step {self.steps.done + 1}", self._spec.settings.dtype)
        with self.noise.own_global_state():
            self._thread.resume(reply)
        self._show_input()

    def cancel(self) -> None:
        self.reply = None
        self._thread.cancel()

    def _show_input(self) -> None:
        if self.call:
            self.call.arguments = self._probes.filter("on_step_input", self.ticket, self.call.arguments)

    def _main(self, pipeline: Any, overrides: dict[str, Any]) -> None:
        try:
            self._spec.platform.set_device(self._spec.device_index)
            with torch.no_grad(), self._probes.context(), self.noise:
                # Tensors, not PIL: some pipelines cannot convert bfloat16, and all would turn NaN into black.
                arguments = {**self.prepared.payload.arguments, **overrides}
                self.returned = pipeline(**arguments, generator=self.noise.generator, output_type="pt")
        except Exception as error:
            self.error = self._spec.platform.core_error(error)
