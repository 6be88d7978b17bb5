"""Pauses a stock pipeline, which runs on a thread of its own, at each call of a denoiser."""

import inspect

import torch

from omni_core.sdk import PausableThread, autocast_dtype, subclass_with
from omni_diffusers.batching.denoiser_call import DenoiserCall


def positional_names(module: torch.nn.Module) -> list[str] | None:
    """The names of a module's parameters, in order, or None if it takes `*args`, as a wrapper does."""
    parameters = inspect.signature(module.forward).parameters
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        return None
    return list(parameters)


def make_pausable(denoiser: torch.nn.Module, parameter_names: list[str], device_type: str) -> None:
    """Make a denoiser pause a `PausableThread` that calls it. On any other thread it works as before.

    The denoiser gets a subclass with its own `__call__`. Patching `forward` would not do: diffusers' hooks replace that
    method, and `compile` skips a patched one.
    """
    stock_class = type(denoiser)

    def __call__(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        thread = PausableThread.current()
        if thread is None:
            return stock_class.__call__(self, *args, **kwargs)
        arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
        return thread.pause(DenoiserCall(self, arguments, device_type, autocast_dtype(device_type)))

    denoiser.__class__ = subclass_with(stock_class, __call__=__call__)
