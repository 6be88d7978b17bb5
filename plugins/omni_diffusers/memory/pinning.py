"""Moves weights into pinned host memory, from which a device can copy quickly and while it computes.

torch's pinned allocator rounds each size up to a power of two, which would take 1.8 times the memory for layers that
are 3072 wide. So the weights are packed into slabs, whose sizes are powers of two already.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core import Platform
from omni_core.sdk import describe, format_bytes, record_fast_path
from omni_diffusers.memory.weight_group import is_wrapper, set_data

_FAST_PATH = "pinned weights"
_SLAB_BYTES = 2**30
_ALIGNMENT = 64  # as torch's own allocator has

_log = logging.getLogger("omni_core")


@torch.inference_mode(False)
def pin_weights(weights: Sequence[Tensor], platform: Platform, limit: int) -> None:
    """Move weights, from the host or from a device, into pinned memory. Each gives up its old memory as it moves.

    They are taken in order, for as long as the pinned ones and the others together need at most `limit` bytes.
    """
    weights = [weight for weight in weights if not is_wrapper(weight)]
    total = sum(map(_aligned_size, weights))
    unpinned = total
    allocated = 0
    free_spaces: list[Tensor] = []  # the unused end of each slab
    for weight in weights:
        size = _aligned_size(weight)
        slab = next((index for index, space in enumerate(free_spaces) if len(space) >= size), None)
        if slab is None:
            slab_size = _slab_size(size, unpinned)
            if allocated + slab_size + unpinned > limit:
                record_fast_path(_FAST_PATH, "the host has too little memory to pin all the weights", logging.INFO)
                break
            space = _allocate(slab_size, platform)
            if space is None:
                break
            allocated += slab_size
            slab = len(free_spaces)
            free_spaces.append(space)
        _move_into(free_spaces[slab], weight)
        free_spaces[slab] = free_spaces[slab][size:]
        unpinned -= size
    _log.info("offload: %s of the %s on the host are pinned", format_bytes(total - unpinned), format_bytes(total))


def _aligned_size(weight: Tensor) -> int:
    return (weight.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _slab_size(needed: int, remaining: int) -> int:
    """The largest power of two that the `remaining` bytes can fill, or a larger one if `needed` is over that."""
    size = _SLAB_BYTES
    while size > max(remaining, _ALIGNMENT):
        size //= 2
    while size < needed:
        size *= 2
    return size


def _allocate(size: int, platform: Platform) -> Tensor | None:
    """A slab of pinned bytes, or None if the platform gives none."""
    try:
        pageable = torch.empty(size, dtype=torch.uint8, device="cpu")  # it is never written, so it takes no memory
        pinned = platform.pin(pageable)
    except (RuntimeError, MemoryError) as error:  # unlike a trial, this gives way to a lack of memory too
        record_fast_path(_FAST_PATH, f"no more host memory can be pinned: {describe(error)}")
        return None
    if pinned is pageable:
        return None
    record_fast_path(_FAST_PATH, None)
    return pinned


def _move_into(space: Tensor, weight: Tensor) -> None:
    strides = torch.empty_like(weight.data, device="meta").stride()  # a kernel's rounding can depend on the layout
    pinned = space[: weight.nbytes].view(weight.dtype).as_strided(weight.shape, strides)
    pinned.copy_(weight.data)
    set_data(weight, pinned)
