"""The loaded model: its pipelines for each task, on one set of weights, in one state at a time."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_diffusers.memory.offload import HOST, Offload, Placement, moved
from omni_diffusers.memory.oom_policy import Fitting, Measures
from omni_diffusers.model.loading import denoisers_of, load_pipeline, modules_of, with_inner_pipelines
from omni_diffusers.model.lora import Adapters
from omni_diffusers.model.tasks import tasks_of
from omni_diffusers.run.pausing import make_pausable


class Model:
    def __init__(self, spec: RunnerSpec, make_room: Callable[[DeviceOutOfMemoryError], bool]) -> None:
        """`make_room` is asked when the VAE runs out of memory, and says whether to call it again."""
        self._platform, self._make_room = spec.platform, make_room
        self.pipeline = pipeline = load_pipeline(spec.model, spec.settings)
        self.adapters = Adapters(pipeline, spec.settings)
        self.components = modules_of(pipeline)
        for component in self.components.values():
            component.requires_grad_(False)
        self.placement = Placement(self.components, spec)
        device = self.placement.main
        self._vae: Any = self.components.get("vae")
        self.fitting = Fitting(spec.settings, device != HOST, hasattr(self._vae, "use_tiling"))
        self.tasks = tasks_of(pipeline)
        views = {view for task in self.tasks.values() for view in with_inner_pipelines(task)}
        for view in views:  # it would ask its weights, which may be elsewhere
            kind = type(view)
            fixed = {"_execution_device": device, "device": device, "__module__": kind.__module__}
            view.__class__ = type(kind.__name__, (kind,), fixed)
        for denoiser in denoisers_of(pipeline).values():
            make_pausable(denoiser, device.type)
        for name in ("encode", "decode") if self._vae else ():
            if hasattr(self._vae, name):
                setattr(self._vae, name, self._retried(getattr(self._vae, name)))
        self.rest()

    def take(self, measures: Measures) -> None:
        self.placement.arrange(measures.offload)
        if hasattr(self._vae, "use_tiling"):
            self._vae.use_tiling = measures.tiling

    def rest(self) -> None:
        """Go back to the usual measures. Weights that do not fit on the device make offload the usual one."""
        if not self._fits(lambda: self.take(self.fitting.usual)):
            self.fitting.usual = replace(self.fitting.usual, offload=Offload.MODEL)
            self.take(self.fitting.usual)

    def _fits(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            if not isinstance(self._platform.translate_error(error), DeviceOutOfMemoryError):
                raise
            return False
        return True

    def free_memory(self) -> None:
        gc.collect(1)  # the frames of the failed call
        self._platform.empty_cache()

    def _retried(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Decoding comes last and needs the most, so it is tried again where it stands, not from the first step."""

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            while True:
                try:
                    args, kwargs = moved((args, kwargs), self.placement.devices[self._vae])
                    return moved(method(*args, **kwargs), self.placement.main)
                except Exception as error:
                    full = self._platform.translate_error(error)
                    if not (isinstance(full, DeviceOutOfMemoryError) and self._make_room(full)):
                        raise
                self.free_memory()

        return call
