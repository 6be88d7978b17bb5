"""Watches the modules that all requests share, and puts them back as they were."""

from typing import Any

from omni_diffusers.model.loading import denoisers_of, modules_of


class SharedState:
    def __init__(self, pipeline: Any) -> None:
        self._dtypes = {module: module.dtype for module in modules_of(pipeline).values() if hasattr(module, "dtype")}
        self._layers = [layer for denoiser in denoisers_of(pipeline).values() for layer in denoiser.modules()]
        self._processors = {layer: layer.processor for layer in self._layers if hasattr(layer, "set_processor")}
        self.has_step_cache = bool(self._stateful_registries())

    def edited(self) -> bool:
        """Whether a pipeline has swapped the denoiser's attention processors, as perturbed guidance does."""
        return any(layer.processor is not processor for layer, processor in self._processors.items())

    def restore_vae(self) -> None:
        """A failure while decoding leaves an upcast VAE in float32, and a video VAE holding its last frames."""
        for module, dtype in self._dtypes.items():
            if hasattr(module, "clear_cache"):
                module.clear_cache()
            if module.dtype != dtype:
                module.to(dtype)

    def restore_denoisers(self) -> None:
        """A pipeline cleans up after itself only if it reaches its end."""
        for layer, processor in self._processors.items():
            if layer.processor is not processor:
                layer.set_processor(processor)
        for registry in self._stateful_registries():
            registry.reset_stateful_hooks(recurse=False)

    def _stateful_registries(self) -> list[Any]:
        registries = [vars(layer)["_diffusers_hook"] for layer in self._layers if "_diffusers_hook" in vars(layer)]
        return [registry for registry in registries if any(hook._is_stateful for hook in registry.hooks.values())]
