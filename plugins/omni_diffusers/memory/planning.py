"""Measures a pipeline and the worker's machine, asks `placement.py` where the weights go, and logs the answer."""

import gc
import logging
from collections.abc import Collection, Iterable, Mapping

import torch
from diffusers import ModelMixin
from torch import nn
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError, get_platform
from omni_core.sdk import format_bytes, record_fast_path, stored_bytes
from omni_diffusers.memory.placement import (
    ACTIVATION_SHARE,
    ComponentSize,
    Layout,
    Machine,
    Offload,
    Placement,
    check_host_can_hold,
    plan_placement,
    total_bytes,
)
from omni_diffusers.memory.prefetch import PREFETCHING
from omni_diffusers.memory.weight_group import split_into_blocks, weights_of
from omni_diffusers.settings import PipelineSettings

_log = logging.getLogger("omni_core")


def inspect_machine(names: Collection[str], spec: RunnerSpec) -> Machine:
    """Find the device of each of these components, and read how much memory is free. Call it before loading."""
    platform = spec.platform
    indexes = spec.settings.section(PipelineSettings).component_devices or {}
    _check_component_devices(indexes, names, spec)

    def layout_of(own_index: int) -> Layout:
        return {name: indexes.get(name, own_index) for name in names}

    if not platform.is_host:
        gc.collect()  # an engine that was closed in this process may still hold its weights
        platform.empty_cache()
    layout = layout_of(spec.device_index)
    return Machine(
        layout,
        devices={index: platform.memory(index) for index in sorted(set(layout.values()))},
        host=get_platform("cpu").memory(0),
        other_layouts=[layout_of(index) for index in _devices_of_other_workers(spec)],
    )


def choose_placement(sizes: Mapping[str, ComponentSize], machine: Machine, spec: RunnerSpec) -> Placement:
    """Decide where the weights go, and log it. This raises a `SetupError` for a model that cannot fit."""
    settings = spec.settings
    requested = _requested_offload(settings.section(PipelineSettings))
    parts = ", ".join(f"{name} {format_bytes(size.total)}" for name, size in sizes.items())
    weights = f"{format_bytes(total_bytes(sizes))} of weights ({parts})"

    if spec.platform.is_host:
        if requested:
            raise SetupError("offload moves weights to the host's memory, and this platform computes there already")
        if settings.tuned:  # weights that are not tuned can stay in their files, and be paged in
            check_host_can_hold(sizes, machine, settings.dtype)
        _log.info("placement: all on the host, for %s", weights)
        return Placement(Offload.NONE)

    placement = plan_placement(sizes, machine, requested, settings.dtype)
    if placement.offload is Offload.GROUP and not placement.can_prefetch:
        record_fast_path(PREFETCHING, "the device has no room for a second block", logging.INFO)
    devices = [
        f"{spec.platform.name}:{index} has {format_bytes(memory.free)} free, "
        f"and keeps {format_bytes(int(ACTIVATION_SHARE * memory.total))} for activations"
        for index, memory in machine.devices.items()
    ]
    _log.info("placement: %s, for %s; %s", placement.offload.describe(), weights, "; ".join(devices))
    return placement


def measure_loaded(component: nn.Module) -> ComponentSize:
    """The size of a component's weights as they are."""
    return _measure(component, {id(weight): stored_bytes(weight) for weight in weights_of(component.modules())})


def measure_skeleton(component: nn.Module, dtype: torch.dtype) -> ComponentSize:
    """The size that the weights of a component on the meta device will have, once they are loaded in `dtype`."""
    if isinstance(component, PreTrainedModel):
        component.tie_weights()  # building a model without weights unties them
    kept_in_float32 = _layers_kept_in_float32(component, dtype)
    num_bytes = {id(buffer): buffer.nbytes for buffer in component.buffers()}
    for name, weight in component.named_parameters():
        item_size = dtype.itemsize
        if not weight.is_floating_point():
            item_size = weight.element_size()
        elif kept_in_float32.intersection(name.split(".")):
            item_size = torch.float32.itemsize
        num_bytes[id(weight)] = weight.numel() * item_size
    return _measure(component, num_bytes)


def _measure(component: nn.Module, num_bytes: Mapping[int, int]) -> ComponentSize:
    """Add up `num_bytes`, which has the size of each weight by its id."""

    def size_of(modules: Iterable[nn.Module]) -> int:
        return sum(num_bytes[id(weight)] for weight in weights_of(modules))

    outside_blocks, blocks = split_into_blocks(component)
    return ComponentSize(sum(num_bytes.values()), size_of(outside_blocks), max(map(size_of, blocks), default=0))


def _layers_kept_in_float32(component: nn.Module, dtype: torch.dtype) -> set[str]:
    """The names of the layers that the component's library does not cast. transformers does cast most to bfloat16."""
    names = set(getattr(component, "_keep_in_fp32_modules_strict", None) or ())
    if isinstance(component, ModelMixin) or dtype is torch.float16:
        names.update(getattr(component, "_keep_in_fp32_modules", None) or ())
    return names


def _requested_offload(section: PipelineSettings) -> Offload:
    if section.enable_layerwise_offload:
        return Offload.GROUP
    if section.enable_cpu_offload:
        return Offload.MODEL
    return Offload.NONE


def _check_component_devices(indexes: Mapping[str, int], names: Collection[str], spec: RunnerSpec) -> None:
    if indexes and spec.layout.ranks > 1:
        raise SetupError("component_devices cannot be used with sequence_parallel_size; set only one")
    for name, index in indexes.items():
        if name not in names:
            raise SetupError(f"component_devices names {name!r}, and the pipeline has: {', '.join(names)}")
        num_devices = len(spec.platform.discover())
        if 0 <= index < num_devices:
            continue
        message = f"component_devices: the indexes of {spec.platform.name} run from 0 to {num_devices - 1}"
        if spec.settings.distributed_executor_backend == "ray" and not spec.platform.is_host:
            message += (
                ", because a worker under Ray sees only the devices that Ray gives it; "
                "use distributed_executor_backend='process', or leave component_devices unset"
            )
        raise SetupError(message)


def _devices_of_other_workers(spec: RunnerSpec) -> list[int]:
    """The device indexes of the other workers that are known to be on this machine. Ray may put them anywhere."""
    settings = spec.settings
    if settings.distributed_executor_backend != "process":
        return []
    if spec.platform.is_host:
        return [spec.device_index] * (spec.layout.num_workers - 1)
    _, _, first_index = settings.platform.partition(":")
    first = int(first_index or 0)
    return [index for index in range(first, first + spec.layout.num_workers) if index != spec.device_index]
