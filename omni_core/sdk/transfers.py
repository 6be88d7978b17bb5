"""Pinned memory and side streams, for a platform whose module works as `torch.cuda` does."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from omni_core.errors import describe
from omni_core.platform import SideStream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_log = logging.getLogger("omni_core")
_has_warned_of_pinning = False


def pin_if_possible(tensor: Tensor) -> Tensor:
    """A page-locked copy of a host tensor. If the host refuses, this gives the tensor itself, and warns once."""
    global _has_warned_of_pinning
    try:
        return tensor.pin_memory()
    except RuntimeError as error:
        if not _has_warned_of_pinning:
            _has_warned_of_pinning = True
            _log.warning("host memory cannot be pinned, so copies to the device will be slower: %s", describe(error))
        return tensor


class TorchSideStream(SideStream):
    """Copies on a second stream of the vendor's `module`, such as `torch.cuda`.

    The copies' memory belongs to the computing stream, so it can be used again as soon as they are dropped. Memory of
    the side stream would be free only once the device had caught up, and the host runs many layers ahead of it.
    """

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._stream = module.Stream(device)

    def start_copy(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        import torch

        owner = self._module.current_stream(self._device)
        copies = [torch.empty_like(tensor, device=self._device) for tensor in tensors]
        self._stream.wait_stream(owner)  # work that is queued already may still read what this memory held before
        try:
            with self._module.stream(self._stream), torch.no_grad():
                for copy, tensor in zip(copies, tensors, strict=True):
                    copy.copy_(tensor, non_blocking=True)
        except BaseException:
            owner.wait_stream(self._stream)  # the memory is about to be freed, and earlier copies still write to it
            raise
        return _PendingCopies(copies, self._stream.record_event(), owner, self._current_stream)

    def _current_stream(self) -> Any:
        return self._module.current_stream(self._device)


class _PendingCopies:
    """Copies that are under way. Calling this makes the current stream wait for them, and gives them."""

    def __init__(self, copies: list[Tensor], done: Any, owner: Any, current_stream: Callable[[], Any]) -> None:
        """`done` is the event that follows the copies, and `owner` is the stream on which they were allocated."""
        self._copies = copies
        self._done = done
        self._owner = owner
        self._current_stream = current_stream
        # If nobody waits for the copies, their memory must still not be used again while they are being written.
        self._make_owner_wait = weakref.finalize(self, _wait_before_freeing, owner, done, copies)
        self._make_owner_wait.atexit = False

    def __call__(self) -> list[Tensor]:
        self._make_owner_wait()
        reader = self._current_stream()
        if reader != self._owner:
            reader.wait_event(self._done)
            for copy in self._copies:
                copy.record_stream(reader)  # the allocator must now wait for this stream too before it reuses them
        return self._copies


def _wait_before_freeing(owner: Any, done: Any, copies: list[Tensor]) -> None:
    """Make a stream wait for an event. `copies` is passed only to keep it alive until then."""
    owner.wait_event(done)
