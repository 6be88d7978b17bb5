"""Gives each job its own step cache, from those that diffusers has.

diffusers installs a cache as hooks on the denoiser's layers, and the hooks hold its state. So each job installs its
own, which are on the layers only while that job runs. Dropping the job drops them.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import diffusers
from diffusers import DiffusionPipeline
from torch import nn

from omni_core import InvalidRequestError
from omni_core.sdk import describe
from omni_diffusers.model.components import denoisers_of

NO_CACHE = "none"
_DEFAULT_STRENGTHS = {"first_block": 0.1, "taylorseer": 3, "pyramid": 2}
_HOOK_ATTRIBUTES = ("forward", "_diffusers_hook", "_cache_config")  # all that `enable_cache` changes in a module
_Attributes = dict[nn.Module, dict[str, Any]]


class CacheChoice(NamedTuple):
    """A value of the field `step_cache`, which is written METHOD or METHOD:STRENGTH."""

    method: str
    strength: float

    @classmethod
    def parse(cls, text: str) -> "CacheChoice":
        method, colon, number = text.partition(":")
        if method not in _DEFAULT_STRENGTHS:
            raise InvalidRequestError(f"step_cache {text!r} is not one of: {', '.join(_DEFAULT_STRENGTHS)}, {NO_CACHE}")
        try:
            strength = float(number) if colon else float(_DEFAULT_STRENGTHS[method])
        except ValueError:
            strength = math.nan
        if method == "first_block" and not 0 <= strength < math.inf:
            raise InvalidRequestError(f"step_cache {text!r} needs a threshold of 0 or more, as in first_block:0.1")
        if method != "first_block" and not (strength.is_integer() and strength >= 1):
            raise InvalidRequestError(f"step_cache {text!r} needs a whole number of steps, as in {method}:3")
        return cls(method, strength)

    def __str__(self) -> str:
        return f"{self.method}:{self.strength:.10g}"

    def config(self, current_timestep: Callable[[], int]) -> object:
        if self.method == "first_block":
            return diffusers.FirstBlockCacheConfig(threshold=self.strength)
        if self.method == "taylorseer":
            return diffusers.TaylorSeerCacheConfig(cache_interval=int(self.strength))
        return diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=int(self.strength), current_timestep_callback=current_timestep
        )


def why_no_step_cache(pipeline: DiffusionPipeline, method: str) -> str | None:
    """What keeps a pipeline, whose models are on the meta device, from using a method; None if nothing does."""
    pipeline_name = type(pipeline).__name__
    for denoiser in denoisers_of(pipeline).values():
        if not hasattr(denoiser, "enable_cache"):
            return f"diffusers has no step cache for {type(denoiser).__name__}"
        trial = copy.deepcopy(denoiser)
        try:
            trial.enable_cache(CacheChoice.parse(method).config(lambda: 0))
        except (ValueError, LookupError) as error:
            return f"diffusers cannot apply it to {type(denoiser).__name__} ({describe(error):.200})"
        if not any(_has_hooks(layer) for layer in trial.modules()):
            return f"it finds no layer of {type(denoiser).__name__} to cache"
    if method == "pyramid" and not hasattr(type(pipeline), "current_timestep"):
        return f"{pipeline_name} does not tell a cache its timestep"
    if method != "pyramid" and "cache_context(" not in inspect.getsource(type(pipeline)):
        return f"{pipeline_name} does not tell a cache which of its calls is which"
    return None


class StepCache:
    """One job's hooks and their state."""

    def __init__(self, choice: CacheChoice, pipeline: DiffusionPipeline) -> None:
        """`pipeline` is the job's private copy."""
        denoisers = list(denoisers_of(pipeline).values())
        self._layers = [layer for denoiser in denoisers for layer in denoiser.modules()]
        if any(_has_hooks(layer) for layer in self._layers):
            raise InvalidRequestError("step_cache cannot be used, as the denoiser has hooks of diffusers already")

        shared = _attributes_of(self._layers)
        try:
            for layer in self._layers:
                vars(layer).pop("_diffusers_hook", None)  # an empty registry, which other jobs use
            for denoiser in denoisers:
                denoiser.enable_cache(choice.config(lambda: pipeline.current_timestep))
            self._own = _attributes_of(self._layers)
        finally:
            _set_attributes(shared)

    @contextmanager
    def installed(self) -> Iterator[None]:
        shared = _attributes_of(self._layers)
        _set_attributes(self._own)
        try:
            yield
        finally:
            self._own = _attributes_of(self._layers)
            _set_attributes(shared)


def _has_hooks(layer: nn.Module) -> bool:
    registry = vars(layer).get("_diffusers_hook")
    return bool(registry and registry.hooks)


def _attributes_of(layers: list[nn.Module]) -> _Attributes:
    return {layer: {name: vars(layer)[name] for name in _HOOK_ATTRIBUTES if name in vars(layer)} for layer in layers}


def _set_attributes(attributes: _Attributes) -> None:
    for layer, values in attributes.items():
        for name in _HOOK_ATTRIBUTES:
            vars(layer).pop(name, None)
        vars(layer).update(values)
