"""Copies a step's inputs to the device and its results back, so that the host waits only once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from omni_core.runner import RunnerSpec


class Transfers:
    """The copies of one worker. On a platform that has no side streams they are ordinary, blocking copies."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.device = spec.platform.device(spec.device_index)
        self._platform = spec.platform
        self._index = spec.device_index
        self._stream = spec.platform.side_stream(spec.device_index)

    def upload(self, values: np.ndarray | Tensor) -> Tensor:
        """Return the values on the device. The caller must not change them afterwards."""
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        if self._stream is None or not tensor.is_cpu:
            return tensor.to(self.device)
        wait_for_copies = self._stream.start_copy([self._platform.pin(tensor)])
        return wait_for_copies()[0]

    def download(self, tensors: list[Tensor]) -> list[Tensor]:
        """Wait until the device has done the work that is queued, and return the tensors on the host."""
        return self.start_download(tensors)()

    def start_download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Queue copies to the host, and return a function that waits for them, but not for any later work."""
        if self._stream is None:
            self._platform.synchronize(self._index)
            copies = [tensor.cpu() for tensor in tensors]
            return lambda: copies
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        wait_for_event = self._platform.record_event(self._index)

        def wait() -> list[Tensor]:
            wait_for_event()
            return copies

        return wait
