"""Places a pipeline's weights: all on their devices, or on the host, from where they are brought over as needed.

diffusers has offload hooks too, but they are made to be switched on once, for one call at a time. Here the level
changes from job to job, and a forward pass may fail at any point. diffusers' group offload moves a block back only
after a pass that succeeds, so a failure leaves that block on the device. Its model offload puts its hooks on again
at the end of each call of the pipeline. The hooks here keep track of what is on the device, whatever fails.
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

ModuleGroup = list[nn.Module]  # modules whose weights move together

_HOST = torch.device("cpu")


class Offload(IntEnum):
    """How much of the model stays on the host. Each level needs less device memory than the one before."""

    NONE = 0
    MODEL = 1  # one component is on the device at a time
    GROUP = 2  # as MODEL, and only one of that component's repeated blocks is there at a time


class WeightPlacement:
    """Knows the device of each component, and moves the weights to match a level of offload."""

    def __init__(self, components: dict[str, nn.Module], spec: RunnerSpec) -> None:
        self.main_device = spec.platform.device(spec.device_index)
        self.devices = _devices_of(components, spec)
        self.weight_bytes = sum(weight.nbytes for module in components.values() for weight in module.parameters())
        self._spec = spec
        self._offload: Offload | None = None  # None while the weights are in no known state
        self._hooks = ExitStack()
        # What offload has on the device now: a component's modules outside its blocks, and then perhaps one block.
        self._on_device: list[ModuleGroup] = []

    def arrange(self, offload: Offload) -> None:
        """Put the weights where this level of offload keeps them between jobs."""
        if offload is self._offload:
            self.evict()
            return
        self._offload = None
        self._on_device = []
        self._hooks.close()
        for component, device in self.devices.items():
            if offload:
                self._spec.platform.untune(component)
                component.to(_HOST)
                self._load_on_demand(component, device, offload)
            else:
                component.to(device)
                if self._spec.settings.tuned:
                    self._spec.platform.tune(component)
            if offload or device != self.main_device:
                self._move_inputs_and_outputs(component, device)
        self._offload = offload

    def evict(self, keep: int = 0) -> None:
        """Move what offload has brought to the device back to the host, except for the first `keep` groups."""
        while len(self._on_device) > keep:
            _move_weights(self._on_device.pop(), _HOST)

    def _move_inputs_and_outputs(self, component: nn.Module, device: torch.device) -> None:
        """Add hooks so that a component on another device takes and returns tensors on the main one."""

        def move_inputs(module: nn.Module, args: object, kwargs: object) -> Any:
            return moved_to((args, kwargs), device)

        def move_output(module: nn.Module, args: object, output: object) -> object:
            return moved_to(output, self.main_device)

        self._hooks.enter_context(component.register_forward_pre_hook(move_inputs, with_kwargs=True, prepend=True))
        self._hooks.enter_context(component.register_forward_hook(move_output))

    def _load_on_demand(self, component: nn.Module, device: torch.device, offload: Offload) -> None:
        """Add hooks that bring a component's weights to the device just before they are used."""
        blocks: list[ModuleGroup] = []
        if offload is Offload.GROUP:
            blocks = [list(block.modules()) for block in _repeated_blocks(component)]
        in_blocks = {module for block in blocks for module in block}
        outside_blocks = [module for module in component.modules() if module not in in_blocks]

        self._load_before(outside_blocks, [outside_blocks], device)
        for block in blocks:
            self._load_before(block, [outside_blocks, block], device)

    def _load_before(self, modules: ModuleGroup, needed: list[ModuleGroup], device: torch.device) -> None:
        # Every module gets the hook, since pipelines also call the parts of a component directly.
        for module in modules:
            hook = module.register_forward_pre_hook(partial(self._load, needed, device), prepend=True)
            self._hooks.enter_context(hook)

    def _load(self, needed: list[ModuleGroup], device: torch.device, *hook_arguments: object) -> None:
        """Bring these groups to the device, in place of the others that are there."""
        for depth, group in enumerate(needed):
            if depth < len(self._on_device) and self._on_device[depth] is group:
                continue
            self.evict(keep=depth)
            try:
                _move_weights(group, device)
            except BaseException:
                _move_weights(group, _HOST)
                raise
            self._on_device.append(group)


def moved_to(value: Any, device: torch.device) -> Any:
    """The value with its tensors on a device, including those in a model's output or in a VAE's distribution."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (list, tuple):
        return type(value)(moved_to(item, device) for item in value)
    if isinstance(value, dict):
        items = {name: moved_to(item, device) for name, item in value.items()}
        if type(value) is dict:
            return items
        return type(value)(**items)
    is_distribution = isinstance(getattr(value, "parameters", None), torch.Tensor)
    if is_distribution:
        vars(value).update(moved_to(vars(value), device))
    return value


def _devices_of(components: dict[str, nn.Module], spec: RunnerSpec) -> dict[nn.Module, torch.device]:
    """The device of each component, which is the worker's own unless `component_devices` names another."""
    platform = spec.platform
    indexes = spec.settings.section(PipelineSettings).component_devices or {}
    for name, index in indexes.items():
        if name not in components:
            raise SetupError(f"component_devices names {name!r}, and the pipeline has: {', '.join(components)}")
        num_devices = len(platform.discover())
        if not 0 <= index < num_devices:
            raise SetupError(f"component_devices: the indexes of {platform.name} run from 0 to {num_devices - 1}")
    return {module: platform.device(indexes.get(name, spec.device_index)) for name, module in components.items()}


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the module's outermost `ModuleList`s, such as the layers of a transformer."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _repeated_blocks(child)


def _move_weights(group: ModuleGroup, device: torch.device) -> None:
    for module in group:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
