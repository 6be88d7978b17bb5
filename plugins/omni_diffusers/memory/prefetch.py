"""Copies the next block to the device on a side stream, while the device computes the current one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import DeviceOutOfMemoryError, Platform, SideStream
from omni_core.sdk import TrialError, record_fast_path, trial_failure
from omni_diffusers.memory.weight_group import Snapshot, WeightGroup, is_wrapper

PREFETCHING = "prefetching of blocks"  # its name in `result.fast_paths`


class _Transfer(NamedTuple):
    """The copying of one block, which may still be under way."""

    block: WeightGroup
    sources: list[Snapshot]
    wait: Callable[[], list[Tensor]]


class Prefetcher:
    """Learns from the forward passes which block follows which, as models do not always run them in their own order."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._streams: dict[torch.device, SideStream | None] = {}  # None for a device that has none that works
        self._successors: dict[WeightGroup, WeightGroup] = {}
        self._this_pass: list[WeightGroup] = []  # the blocks that have run so far
        self._transfer: _Transfer | None = None

    @property
    def has_stream(self) -> bool:
        return any(stream is not None for stream in self._streams.values())

    def open_stream(self, block: WeightGroup) -> None:
        """Open the side stream of a block's device, unless that is done, and test it on the block's weights."""
        if block.device in self._streams:
            return
        stream = None

        def open_and_check() -> None:
            nonlocal stream
            stream = self._platform.side_stream(block.device.index)
            if stream is not None:
                _check_stream(stream, block)

        try:
            failure = trial_failure(open_and_check)
        except Exception as error:
            if self._is_out_of_memory(error):
                return  # the next job tests the stream again
            raise
        if stream or failure:
            record_fast_path(PREFETCHING, failure)
        self._streams[block.device] = None if failure else stream

    def take(self, block: WeightGroup) -> list[tuple[Snapshot, Tensor]]:
        """The copies that were made ahead for a block, each with its source. Those of another block are dropped."""
        transfer = self._transfer
        if transfer is None or transfer.block is not block:
            self._drop_transfer()
            return []
        self._transfer = None
        return list(zip(transfer.sources, transfer.wait(), strict=True))

    def start_next(self, block: WeightGroup) -> None:
        """Note that a block is about to run, and begin to copy the one that followed it last time."""
        self._learn(block)
        successor = self._successors.get(block)
        stream = self._streams.get(block.device)
        if successor is None or stream is None:
            return
        sources = _sources_of(successor)
        try:
            with torch.inference_mode(False):
                self._transfer = _Transfer(successor, sources, stream.start_copy([each.values for each in sources]))
        except Exception as error:
            if not self._is_out_of_memory(error):  # without room for both blocks, the next one is copied in its turn
                raise

    def end_pass(self) -> None:
        """Note that the component is leaving the device."""
        self._close_order()
        self._drop_transfer()

    def _learn(self, block: WeightGroup) -> None:
        if block in self._this_pass:  # a new pass has begun
            self._close_order()
        elif self._this_pass:
            self._successors[self._this_pass[-1]] = block
        self._this_pass.append(block)

    def _close_order(self) -> None:
        """Note that no block follows the pass's last one, since there may be no further pass to prefetch for."""
        if self._this_pass:
            self._successors.pop(self._this_pass[-1], None)
            self._this_pass.clear()

    def _drop_transfer(self) -> None:
        transfer = self._transfer
        self._transfer = None
        if transfer is not None:
            transfer.wait()  # or its memory could be given to another tensor while the copy still writes to it

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(self._platform.translate_error(error), DeviceOutOfMemoryError)


def _sources_of(block: WeightGroup) -> list[Snapshot]:
    return [Snapshot(weight) for weight in block.weights_on_host() if not is_wrapper(weight)]


def _check_stream(stream: SideStream, block: WeightGroup) -> None:
    """Raise unless the stream's copies of a block's weights have the same bits as plain copies."""
    sources = [source.values for source in _sources_of(block)]
    expected = [source.to(block.device) for source in sources]
    copies = stream.start_copy(sources)()
    # The last copy is read first, as it is the likeliest to be unfinished if the stream does not wait.
    for copy, plain in reversed(list(zip(copies, expected, strict=True))):
        if not torch.equal(copy.flatten().view(torch.uint8), plain.flatten().view(torch.uint8)):
            raise TrialError("a copy on the side stream differs from a plain copy")
