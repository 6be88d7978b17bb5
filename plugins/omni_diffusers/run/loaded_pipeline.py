"""The model as a worker holds it: one set of weights, and a pipeline on them for each task."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import torch
from diffusers import DiffusionPipeline, ModelMixin

from omni_core import DeviceOutOfMemoryError, RunnerSpec, SetupError
from omni_core.sdk import Transforms, describe, record_fast_path, require_quantization_kernels, subclass_with
from omni_diffusers.graphs.denoiser_graphs import DenoiserGraphs
from omni_diffusers.memory.offload import Offloader, moved_to
from omni_diffusers.memory.oom_policy import MemoryPlan, OomPolicy
from omni_diffusers.memory.placement import Layout, Offload
from omni_diffusers.memory.planning import choose_placement, inspect_machine, measure_loaded, measure_skeleton
from omni_diffusers.model.checkpoint import PipelineCheckpoint, find_checkpoint
from omni_diffusers.model.components import denoisers_of, modules_of, with_inner_pipelines
from omni_diffusers.model.loading import load_pipeline, load_without_weights
from omni_diffusers.model.lora import LoraAdapters
from omni_diffusers.model.tasks import pipelines_by_task
from omni_diffusers.run.pausing import make_pausable, positional_names
from omni_diffusers.run.sequence_parallel import split_calls

_DIRECT_LOADING = "loading onto the device"
_log = logging.getLogger("omni_core")
_OFFLOADED = "the weights are offloaded"


class LoadedPipeline:
    """Loads the weights, and makes them ready for jobs to share. One memory plan is in effect at a time.

    The order is: plan, load, transform, add the LoRA adapters, place, tune. So a transform sees the checkpoint's own
    layers under their own names, with or without adapters. It never changes an adapter's weights, and an adapter is
    added on top of the layer that the transform has left. A module that replaces a component must have the attributes
    that the pipeline reads, such as `config` and `dtype`, and keep its shapes, since requests are checked against the
    checkpoint's own configs.
    """

    def __init__(self, spec: RunnerSpec, make_room_for_vae: Callable[[DeviceOutOfMemoryError], bool]) -> None:
        """`make_room_for_vae` is called when the VAE runs out of memory, and says whether to try the VAE again."""
        self._platform = spec.platform
        self._has_ranks = spec.layout.ranks > 1
        self._make_room_for_vae = make_room_for_vae

        checkpoint = find_checkpoint(spec.model, spec.settings)
        with spec.platform.host_context():
            skeleton = modules_of(load_without_weights(checkpoint.files, spec.settings))
        machine = inspect_machine(skeleton, spec)
        placement = None
        self.warnings = checkpoint.single_file.warnings if checkpoint.single_file else []  # for every output
        for warning in self.warnings:
            _log.warning("%s", warning)
        quantization = checkpoint.quantization
        for name, method in quantization.items():
            require_quantization_kernels(f"the {name} of {spec.model}", method, spec.platform, spec.device_index)
        if not spec.transforms and not quantization:  # otherwise the sizes are known only after loading
            dtype = getattr(torch, spec.settings.dtype)
            sizes = {name: measure_skeleton(module, dtype) for name, module in skeleton.items()}
            placement = choose_placement(sizes, machine, spec)

        can_load_onto_devices = not (spec.platform.is_host or spec.platform.loads_on_host)
        if can_load_onto_devices and placement and placement.offload is Offload.NONE:
            self.pipeline = self._load_onto_devices(checkpoint, spec, machine.layout)
            self.adapters = _load_adapters(self.pipeline, spec)
        else:
            with spec.platform.host_context():
                self.pipeline = load_pipeline(checkpoint, spec.settings, Transforms(spec.transforms))
                self.adapters = _load_adapters(self.pipeline, spec)
        self.modules = modules_of(self.pipeline)
        for module in self.modules.values():
            module.requires_grad_(False)

        if placement is None:
            sizes = {name: measure_loaded(module) for name, module in self.modules.items()}
            placement = choose_placement(sizes, machine, spec)
        self.offloader = Offloader(self.modules, machine.layout, placement.pin_limit, spec)
        self._vae: ModelMixin = self.modules.get("vae")
        self._can_tile = hasattr(self._vae, "use_tiling")
        device_bytes = max(memory.total for memory in machine.devices.values())
        self.oom_policy = OomPolicy(spec.settings, placement, device_bytes, self._can_tile)
        self.by_task = pipelines_by_task(self.pipeline)

        device = self.offloader.main_device
        pipelines = {part for outer in self.by_task.values() for part in with_inner_pipelines(outer)}
        for pipeline in pipelines:
            _fix_device(pipeline, device)
        for name, denoiser in denoisers_of(self.pipeline).items():
            if self._has_ranks:
                split_calls(name, denoiser, spec)
            # A transform's wrapper may take `*args`, which then stand for those of the module that it wraps.
            make_pausable(denoiser, positional_names(denoiser) or positional_names(skeleton[name]) or [], device.type)
        # A rank that encoded a picture in tiles by itself would have other latents than the rest.
        for name in ("decode",) if self._has_ranks else ("encode", "decode"):
            if hasattr(self._vae, name):
                setattr(self._vae, name, self._with_oom_retry(getattr(self._vae, name)))
        self.graphs = DenoiserGraphs(spec, self._obstacle_to_graphs(device))
        self._apply_default_plan()

    def apply(self, plan: MemoryPlan) -> None:
        """Put a memory plan's measures into effect."""
        if plan.offload:
            self.graphs.forbid(_OFFLOADED)
        elif not plan.graphs:
            self.graphs.forbid("a request has needed their memory")
        else:
            self.graphs.allow()
        self.offloader.arrange(plan.offload, plan.prefetch)
        if self._can_tile:
            self._vae.use_tiling = plan.tiling

    def next_plan(self, plan: MemoryPlan, num_running: int, error: DeviceOutOfMemoryError) -> MemoryPlan | None:
        """The plan to try after this one has run out of memory, or None if none is left."""
        if plan.graphs and self.graphs.holds_memory:
            return replace(plan, graphs=False)
        return self.oom_policy.next_plan(plan, num_running, error, self.offloader.is_prefetching)

    def free_memory(self) -> None:
        """Give back the memory of a call that has just failed."""
        gc.collect(1)  # its frames hold tensors
        self._platform.empty_cache()

    def _load_onto_devices(self, checkpoint: PipelineCheckpoint, spec: RunnerSpec, layout: Layout) -> DiffusionPipeline:
        """Load the weights straight onto their devices, or on the host if another program has taken the room."""
        devices = {name: spec.platform.device(index) for name, index in layout.items()}
        try:
            pipeline = load_pipeline(checkpoint, spec.settings, Transforms(()), devices=devices)
            record_fast_path(_DIRECT_LOADING, None)
            return pipeline
        except Exception as error:
            if not self._is_out_of_memory(error):
                raise
            record_fast_path(_DIRECT_LOADING, "the device filled up meanwhile, so the weights are loaded on the host")
        gc.collect()
        self._platform.empty_cache()
        with self._platform.host_context():
            return load_pipeline(checkpoint, spec.settings, Transforms(()))

    def _obstacle_to_graphs(self, device: torch.device) -> str | None:
        if self._has_ranks:
            return "the ranks tell each other their numbers of tokens in the middle of a call"
        if any(self.offloader.devices[name] != device for name in denoisers_of(self.pipeline)):
            return "a denoiser is on another device"
        return _OFFLOADED if self.oom_policy.default_plan.offload else None

    def _apply_default_plan(self) -> None:
        """Place the weights. If they do not fit on the device after all, offload becomes the default."""
        plan = self.oom_policy.default_plan
        try:
            self.apply(plan)
            return
        except Exception as error:
            if plan.offload or not self.oom_policy.can_offload or not self._is_out_of_memory(error):
                raise
        _log.warning("placement: model offload, as the weights did not fit on the device after all")
        self.oom_policy.offload_by_default()
        self.apply(self.oom_policy.default_plan)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(self._platform.translate_error(error), DeviceOutOfMemoryError)

    def _with_oom_retry(self, vae_method: Callable[..., object]) -> Callable[..., object]:
        """Wrap the VAE's `encode` or `decode`, so that it is called again under a stricter plan if memory runs out.

        Decoding comes last and often needs the most memory. Restarting the job would repeat all its denoising steps.
        """

        @wraps(vae_method)
        def call(*args: object, **kwargs: object) -> object:
            while True:
                try:
                    args, kwargs = moved_to((args, kwargs), self.offloader.devices["vae"])
                    return moved_to(vae_method(*args, **kwargs), self.offloader.main_device)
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
    pipeline.__class__ = subclass_with(type(pipeline), _execution_device=device, device=device)
