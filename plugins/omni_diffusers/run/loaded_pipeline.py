"""The model as a worker holds it: one set of weights, and a pipeline on them for each task."""

import gc
from collections.abc import Callable
from functools import wraps

import torch
from diffusers import DiffusionPipeline, ModelMixin

from omni_core import DeviceOutOfMemoryError, RunnerSpec, SetupError
from omni_core.sdk import Transforms, describe
from omni_diffusers.memory.offload import WeightPlacement, moved_to
from omni_diffusers.memory.oom_policy import MemoryPlan, OomPolicy
from omni_diffusers.model.components import denoisers_of, modules_of, replace_component, with_inner_pipelines
from omni_diffusers.model.loading import load_pipeline
from omni_diffusers.model.lora import LoraAdapters
from omni_diffusers.model.tasks import pipelines_by_task
from omni_diffusers.run.pausing import make_pausable, positional_names


class LoadedPipeline:
    """Loads the weights, and makes them ready for jobs to share. One memory plan is in effect at a time.

    The order is: load, transform, add the LoRA adapters, place, tune. So a transform sees the checkpoint's own layers
    under their own names, with or without adapters. It never changes an adapter's weights, and an adapter is added on
    top of the layer that the transform has left.
    """

    def __init__(self, spec: RunnerSpec, make_room_for_vae: Callable[[DeviceOutOfMemoryError], bool]) -> None:
        """`make_room_for_vae` is called when the VAE runs out of memory, and says whether to try the VAE again."""
        self._platform = spec.platform
        self._make_room_for_vae = make_room_for_vae

        transforms = Transforms(spec.transforms)
        self.pipeline = load_pipeline(spec.model, spec.settings, transforms)
        stock_names = {name: positional_names(denoiser) for name, denoiser in denoisers_of(self.pipeline).items()}
        for name, module in modules_of(self.pipeline).items():
            replace_component(self.pipeline, name, transforms.apply(name, module))
        self.adapters = _load_adapters(self.pipeline, spec)
        self.modules = modules_of(self.pipeline)
        for module in self.modules.values():
            module.requires_grad_(False)

        self.placement = WeightPlacement(self.modules, spec)
        self._vae: ModelMixin = self.modules.get("vae")
        self._can_tile = hasattr(self._vae, "use_tiling")
        self.oom_policy = OomPolicy(spec.settings, can_offload=not spec.platform.is_host, can_tile=self._can_tile)
        self.by_task = pipelines_by_task(self.pipeline)

        device = self.placement.main_device
        pipelines = {part for outer in self.by_task.values() for part in with_inner_pipelines(outer)}
        for pipeline in pipelines:
            _fix_device(pipeline, device)
        for name, denoiser in denoisers_of(self.pipeline).items():
            # A transform's wrapper may take `*args`, which then stand for those of the module that it wraps.
            make_pausable(denoiser, positional_names(denoiser) or stock_names[name] or [], device.type)
        for name in ("encode", "decode"):
            if hasattr(self._vae, name):
                setattr(self._vae, name, self._with_oom_retry(getattr(self._vae, name)))
        self.reset()

    def apply(self, plan: MemoryPlan) -> None:
        """Put a memory plan's offload and tiling into effect."""
        self.placement.arrange(plan.offload)
        if self._can_tile:
            self._vae.use_tiling = plan.tiling

    def reset(self) -> None:
        """Go back to the default memory plan. If the weights do not fit on the device, offload becomes the default."""
        try:
            self.apply(self.oom_policy.default_plan)
            return
        except Exception as error:
            if not isinstance(self._platform.translate_error(error), DeviceOutOfMemoryError):
                raise
        self.oom_policy.offload_by_default()
        self.apply(self.oom_policy.default_plan)

    def free_memory(self) -> None:
        """Give back the memory of a call that has just failed."""
        gc.collect(1)  # its frames hold tensors
        self._platform.empty_cache()

    def _with_oom_retry(self, vae_method: Callable[..., object]) -> Callable[..., object]:
        """Wrap the VAE's `encode` or `decode`, so that it is called again under a stricter plan if memory runs out.

        Decoding comes last and often needs the most memory. Restarting the job would repeat all its denoising steps.
        """

        @wraps(vae_method)
        def call(*args: object, **kwargs: object) -> object:
            while True:
                try:
                    args, kwargs = moved_to((args, kwargs), self.placement.devices[self._vae])
                    return moved_to(vae_method(*args, **kwargs), self.placement.main_device)
                except Exception as error:
                    translated = self._platform.translate_error(error)
                    if not isinstance(translated, DeviceOutOfMemoryError) or not self._make_room_for_vae(translated):
                        raise
                self.free_memory()

        return call


def _load_adapters(pipeline: DiffusionPipeline, spec: RunnerSpec) -> LoraAdapters:
    try:
        return LoraAdapters(pipeline, spec.settings)
    except ValueError as error:  # peft raises this for a layer whose class it does not know
        if not spec.transforms:
            raise
        raise SetupError(
            "the LoRA adapters could not be added to the transformed model; a transform that replaces a linear layer "
            f"must use a subclass of torch.nn.Linear, or another class that peft knows. {describe(error):.300}"
        ) from None


def _fix_device(pipeline: DiffusionPipeline, device: torch.device) -> None:
    """Make a pipeline compute on this device. It would ask where its weights are, and they may be offloaded."""
    stock_class = type(pipeline)
    attributes = {"_execution_device": device, "device": device, "__module__": stock_class.__module__}
    pipeline.__class__ = type(stock_class.__name__, (stock_class,), attributes)
