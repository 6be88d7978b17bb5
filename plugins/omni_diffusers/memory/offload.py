"""Places a pipeline's weights: all on their devices, or on the host, from where they are brought over as needed.

diffusers has offload hooks too, but they are made to be switched on once, for one call at a time. Here the level
changes from job to job, and a forward pass may fail at any point. diffusers' group offload moves a block back only
after a pass that succeeds, so a failure leaves that block on the device. Its model offload puts its hooks on again
at the end of each call of the pipeline. The hooks here keep track of what is on the device, whatever fails.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from omni_core import RunnerSpec
from omni_diffusers.memory.pinning import pin_weights
from omni_diffusers.memory.placement import Layout, Offload, companions_of
from omni_diffusers.memory.prefetch import Prefetcher
from omni_diffusers.memory.weight_group import WeightGroup, split_into_blocks, weights_of
from omni_diffusers.model.components import is_denoiser


class Offloader:
    """Knows the device of each component, and moves the weights to match a level of offload.

    The weights get their host copies when they are first offloaded, and keep them from then on.
    """

    def __init__(self, components: Mapping[str, nn.Module], layout: Layout, pin_limit: int, spec: RunnerSpec) -> None:
        self.main_device = spec.platform.device(spec.device_index)
        self.devices = {name: spec.platform.device(layout[name]) for name in components}
        self.weight_bytes = sum(weight.nbytes for module in components.values() for weight in module.parameters())
        self._prefetcher = Prefetcher(spec.platform)
        self._components = components
        self._pin_limit = pin_limit
        self._spec = spec
        self._whole = {name: WeightGroup(module.modules(), self.devices[name]) for name, module in components.items()}

        self._offload: Offload | None = None  # None while the weights are in no known state
        self._may_prefetch = False
        self._has_host_copies = False
        self._hooks = ExitStack()
        self._blocks: list[WeightGroup] = []  # of all the components, under group offload
        # What offload has on the device now, such as a component's modules outside its blocks, and then one block.
        self._on_device: list[WeightGroup] = []

    @property
    def is_prefetching(self) -> bool:
        """Whether the next block is copied while the current one runs."""
        return self._may_prefetch and self._prefetcher.has_stream

    def arrange(self, offload: Offload, prefetch: bool) -> None:
        """Put the weights where this level of offload keeps them between jobs. `prefetch` applies to group offload."""
        self.evict()
        if offload is not self._offload:
            self._change_level(offload)
        self._may_prefetch = prefetch and offload is Offload.GROUP
        if self._may_prefetch:
            for block in self._blocks:
                self._prefetcher.open_stream(block)

    def evict(self, keep: int = 0) -> None:
        """Free what offload has brought to the device, except for the first `keep` groups."""
        if keep == 0:
            self._prefetcher.end_pass()
        while len(self._on_device) > keep:
            self._on_device[-1].unload(staying=self._on_device[:-1])
            self._on_device.pop()

    def _change_level(self, offload: Offload) -> None:
        self._offload = None
        self._hooks.close()
        self._blocks = []
        if offload:
            self._move_to_host()
        for name, component in self._components.items():
            if offload is Offload.GROUP:
                self._load_blocks_on_demand(name)
            elif offload is Offload.MODEL:
                companions = [self._whole[companion] for companion in companions_of(name, self._components)]
                self._load_on_demand([*companions, self._whole[name]])
            else:
                self._move_to_device(name)
            if offload or self.devices[name] != self.main_device:
                self._move_inputs_and_outputs(component, self.devices[name])
        self._offload = offload

    def _move_to_host(self) -> None:
        for component in self._components.values():
            self._spec.platform.kernels().untune(component)
        if not self._has_host_copies:
            self._has_host_copies = True
            # If only some can be pinned, it should be the denoisers, which move most often.
            names = sorted(self._components, key=is_denoiser, reverse=True)
            modules = [module for name in names for module in self._whole[name].modules]
            pin_weights(weights_of(modules), self._spec.platform, self._pin_limit)
        for group in self._whole.values():
            group.unload()

    def _move_to_device(self, name: str) -> None:
        component = self._components[name]
        if self._has_host_copies:
            self._whole[name].load()
        else:
            component.to(self.devices[name])
        if self._spec.settings.tuned:
            self._spec.platform.kernels().tune(component)
            self._whole[name].forget_changed()  # tuning may replace a weight, whose old copies would only take room

    def _move_inputs_and_outputs(self, component: nn.Module, device: torch.device) -> None:
        """Add hooks so that a component on another device takes and returns tensors on the main one."""

        def move_inputs(module: nn.Module, args: object, kwargs: object) -> Any:
            return moved_to((args, kwargs), device)

        def move_output(module: nn.Module, args: object, output: object) -> object:
            return moved_to(output, self.main_device)

        self._hooks.enter_context(component.register_forward_pre_hook(move_inputs, with_kwargs=True, prepend=True))
        self._hooks.enter_context(component.register_forward_hook(move_output))

    def _load_blocks_on_demand(self, name: str) -> None:
        modules_outside, modules_of_blocks = split_into_blocks(self._components[name])
        outside_blocks = WeightGroup(modules_outside, self.devices[name])
        self._load_on_demand([outside_blocks])
        for modules in modules_of_blocks:
            block = WeightGroup(modules, self.devices[name])
            self._blocks.append(block)
            self._load_on_demand([outside_blocks, block])

    def _load_on_demand(self, needed: list[WeightGroup]) -> None:
        """Add hooks that bring these groups to the device, just before a module of the last one runs."""
        # Every module gets the hook, since pipelines also call the parts of a component directly.
        for module in needed[-1].modules:
            self._hooks.enter_context(module.register_forward_pre_hook(partial(self._load, needed), prepend=True))

    def _load(self, needed: list[WeightGroup], *hook_arguments: object) -> None:
        """Bring these groups to the device, in place of the others that are there."""
        for depth, group in enumerate(needed):
            if depth < len(self._on_device) and self._on_device[depth] is group:
                continue
            self.evict(keep=depth)
            try:
                group.load(self._prefetcher.take(group))
            except BaseException:
                group.unload(staying=self._on_device)
                raise
            self._on_device.append(group)
            if self._may_prefetch and depth > 0:
                self._prefetcher.start_next(group)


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
