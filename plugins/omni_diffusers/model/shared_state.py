"""Notices when a pipeline changes the modules that all jobs share, and puts them back as they were."""

from __future__ import annotations

from typing import TYPE_CHECKING

from omni_diffusers.model.components import denoisers_of, modules_of

if TYPE_CHECKING:
    import torch
    from diffusers import DiffusionPipeline, ModelMixin
    from diffusers.hooks import HookRegistry


class SharedState:
    """Remembers the dtypes of a pipeline's modules, and the attention processors of its denoisers."""

    def __init__(self, pipeline: DiffusionPipeline) -> None:
        modules: list[ModelMixin] = list(modules_of(pipeline).values())
        self._dtypes: dict[ModelMixin, torch.dtype] = {
            module: module.dtype for module in modules if hasattr(module, "dtype")
        }
        self._layers = [layer for denoiser in denoisers_of(pipeline).values() for layer in denoiser.modules()]
        self._processors = {layer: layer.processor for layer in self._layers if hasattr(layer, "set_processor")}

    def has_step_cache(self) -> bool:
        """Whether a denoiser keeps results from one step for the next, so that it can serve only one job at a time."""
        return bool(self._stateful_registries())

    def has_swapped_processors(self) -> bool:
        """Whether a pipeline has swapped the denoiser's attention processors, as perturbed guidance does."""
        return any(layer.processor is not processor for layer, processor in self._processors.items())

    def restore_vae(self) -> None:
        """Undo what a failure in decoding leaves behind: a VAE upcast to float32, or a video VAE's last frames."""
        for module, dtype in self._dtypes.items():
            if hasattr(module, "clear_cache"):
                module.clear_cache()
            if module.dtype != dtype:
                module.to(dtype)

    def restore_denoisers(self) -> None:
        """Put the attention processors back, and empty the step caches. A pipeline does so only at its end."""
        for layer, processor in self._processors.items():
            if layer.processor is not processor:
                layer.set_processor(processor)
        for registry in self._stateful_registries():
            registry.reset_stateful_hooks(recurse=False)

    def _stateful_registries(self) -> list[HookRegistry]:
        """The registries of diffusers' hooks, on the denoisers' layers, that have a hook with state."""
        registries = []
        for layer in self._layers:
            registry = vars(layer).get("_diffusers_hook")
            if registry is not None and any(hook._is_stateful for hook in registry.hooks.values()):
                registries.append(registry)
        return registries
