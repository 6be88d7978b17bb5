"""Decides whether a model's weights fit a device, and what would help if they do not. No weight is read for this."""

import math

from torch import nn

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import format_bytes, stored_bytes

# When a model is split, its weights get this share of each device. The rest is for the KV cache and for uneven stages.
_SHARE_FOR_WEIGHTS = 0.8


def weight_bytes(model: nn.Module) -> int:
    """Return the size of a model's weights. The model may be on the meta device."""
    return sum(stored_bytes(tensor) for tensor in (*model.parameters(), *model.buffers()))


def devices_needed(size: int, free_bytes: int) -> int:
    """Return 1 if weights of this size fit one device, or else the number of pipeline stages to advise."""
    if size <= free_bytes:
        return 1
    return math.ceil(size / (_SHARE_FOR_WEIGHTS * max(free_bytes, 1)))


def require_fit(size: int, spec: RunnerSpec, max_stages: int) -> None:
    """Raise `DeviceOutOfMemoryError` unless a stage's weights fit its device. A model has at most `max_stages`."""
    memory = spec.platform.memory(spec.device_index)
    if devices_needed(size, memory.free) == 1:
        return
    index, num_stages = spec.stage
    owner = spec.model if num_stages == 1 else f"stage {index} of {spec.model}"
    if spec.layout.ranks > 1:
        owner = f"rank {spec.rank} of {owner}"
    remedies = _remedies(size, memory.free, spec, max_stages)
    error = DeviceOutOfMemoryError(
        f"the weights of {owner} take {format_bytes(size)} in {spec.settings.dtype}, and "
        f"{spec.platform.name}:{spec.device_index} has {format_bytes(memory.free)} free; use {', or '.join(remedies)}"
    )
    error.requested_bytes = size
    error.free_bytes = memory.free
    error.total_bytes = memory.total
    raise error


def _remedies(size: int, free_bytes: int, spec: RunnerSpec, max_stages: int) -> list[str]:
    """List the changes that would make the weights fit, the simplest first."""
    sizes = {"": size}  # by the change of dtype
    if spec.settings.dtype == "float32":
        sizes = {"dtype='bfloat16'": size // 2, "": size}

    remedies = []
    for dtype_change, new_size in sizes.items():
        factor = devices_needed(new_size, free_bytes)
        num_stages = factor * spec.stage[1]
        changes = [dtype_change] if dtype_change else []
        if factor > 1 and spec.layout.ranks > 1:
            changes.append(f"tensor_parallel_size={spec.layout.ranks * 2 ** math.ceil(math.log2(factor))}")
        elif factor > 1:
            changes.append(f"pipeline_parallel_size={num_stages}")
        if num_stages <= max_stages:
            remedies.append(" with ".join(changes))
    return [*remedies, "a device with more memory"]
