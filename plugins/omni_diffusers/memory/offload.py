"""Where a pipeline's weights are: all on their devices, or on the host and brought over as they are needed.

diffusers' own offload hooks cannot be taken off again between requests, and are left in disorder by a failed pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import nn

from omni_core import RunnerSpec, SetupError
from omni_diffusers.settings import PipelineSettings

HOST = torch.device("cpu")


class Offload(IntEnum):
    NONE = 0
    MODEL = 1  # one component on the device at a time
    GROUP = 2  # and of its repeated blocks, one


class Placement:
    def __init__(self, components: dict[str, nn.Module], spec: RunnerSpec) -> None:
        self._spec, self.main = spec, spec.platform.device(spec.device_index)
        indexes, count = spec.settings.section(PipelineSettings).component_devices or {}, len(spec.platform.discover())
        for name, index in indexes.items():
            if name not in components:
                raise SetupError(f"component_devices names {name!r}, and the pipeline has: {', '.join(components)}")
            if not 0 <= index < count:
                raise SetupError(f"component_devices: the indexes of {spec.platform.name} run from 0 to {count - 1}")
        self.devices = {part: spec.platform.device(indexes.get(n, spec.device_index)) for n, part in components.items()}
        self.weight_bytes = sum(weight.nbytes for part in components.values() for weight in part.parameters())
        self.offload: Offload | None = None  # None while the weights are in no known state
        self._hooks = ExitStack()
        self._loaded: list[list[nn.Module]] = []  # a component's own modules, then perhaps one block's

    def arrange(self, offload: Offload) -> None:
        if offload is self.offload:
            return self._unload(0)
        self.offload, self._loaded = None, []
        self._hooks.close()
        for component, device in self.devices.items():
            if offload:
                self._spec.platform.untune(component)
                component.to(HOST)
                self._add_loaders(component, device, offload)
            else:
                component.to(device)
                if self._spec.settings.tuned:
                    self._spec.platform.tune(component)
            if offload or device != self.main:
                hook = component.register_forward_pre_hook(partial(_inputs_to, device), with_kwargs=True, prepend=True)
                self._hooks.enter_context(hook)
                self._hooks.enter_context(component.register_forward_hook(lambda _, __, out: moved(out, self.main)))
        self.offload = offload

    def _add_loaders(self, component: nn.Module, device: torch.device, offload: Offload) -> None:
        blocks = [list(block.modules()) for block in _blocks(component)] if offload is Offload.GROUP else []
        in_blocks = {module for block in blocks for module in block}
        own = [module for module in component.modules() if module not in in_blocks]
        for units in ([own], *([own, block] for block in blocks)):
            for module in units[-1]:  # every one, as pipelines also call parts of a component
                hook = module.register_forward_pre_hook(partial(self._load, units, device), prepend=True)
                self._hooks.enter_context(hook)

    def _load(self, units: list[list[nn.Module]], device: torch.device, *_: Any) -> None:
        for depth, unit in enumerate(units):
            if depth >= len(self._loaded) or self._loaded[depth] is not unit:
                self._unload(depth)
                try:
                    _move_weights(unit, device)
                except BaseException:
                    _move_weights(unit, HOST)
                    raise
                self._loaded.append(unit)

    def _unload(self, depth: int) -> None:
        while len(self._loaded) > depth:
            _move_weights(self._loaded.pop(), HOST)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


def _move_weights(modules: list[nn.Module], device: torch.device) -> None:
    for module in modules:
        module._apply(lambda tensor: tensor.to(device), recurse=False)


def _inputs_to(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return moved((args, kwargs), device)


def moved(value: Any, device: torch.device) -> Any:
    """With its tensors on a device, also those in a model's output or a VAE's distribution."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    if isinstance(value, dict):
        items = {name: moved(item, device) for name, item in value.items()}
        return items if type(value) is dict else type(value)(**items)
    if isinstance(getattr(value, "parameters", None), torch.Tensor):
        vars(value).update(moved(vars(value), device))
    return value
