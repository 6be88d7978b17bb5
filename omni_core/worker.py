"""Holds one runner and answers messages. Every executor's workers are this class."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from omni_core.errors import DeviceLostError, DeviceOutOfMemoryError, GenerationError, OmniError, SetupError, describe
from omni_core.executor import BatchResult, Release
from omni_core.precision import precision_of
from omni_core.probe import Probes
from omni_core.runner import Batch, RunnerSpec, StageOutput


class Worker:
    def __init__(self, spec: RunnerSpec) -> None:
        self._spec = spec
        self._live: set[int] = set()
        platform, index = spec.platform, spec.device_index
        try:
            platform.activate(spec.settings)
            platform.set_device(index)
            platform.check_health(index)
            if spec.settings.dtype not in (dtypes := platform.dtypes(index)):
                raise SetupError(f"{platform.name}:{index} has no {spec.settings.dtype}; use {' or '.join(dtypes)}")
            self.runner = spec.family.runner(spec)
            platform.park_thread()
            return
        except Exception as error:
            failure = platform.core_error(error)
        if isinstance(failure, GenerationError):
            failure = SetupError(f"cannot load {spec.model} on {platform.name}:{index}: {failure}")
        raise failure

    def handle(self, message: Batch | Release) -> BatchResult | StageOutput | None:
        if isinstance(message, Release):
            self._release(message)
            return None
        spec = self._spec
        self._live.update(work.ticket for work in message.work)
        try:
            with self._computing():
                stepped = self.runner.step(message)
                spec.platform.synchronize(spec.device_index)  # or a kernel's error would land on the next batch
            if isinstance(stepped, StageOutput):
                return stepped
            result = BatchResult(tuple(stepped))
        except Exception as error:
            result = BatchResult(error=spec.platform.core_error(error))
        errors = [error for error in (result.error, *(outcome.error for outcome in result.outcomes)) if error]
        if errors and (lost := self._recover(errors)):
            return BatchResult(error=lost)
        return result

    def _release(self, message: Release) -> None:
        for ticket in message.tickets:
            self._live.discard(ticket)
            try:
                with self._computing():
                    self.runner.release(ticket)
            except Exception:
                logging.getLogger("omni_core").exception("the runner failed to release ticket %d", ticket)
        if not self._live:
            self._spec.platform.park_thread()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.no_grad(), precision_of(self._spec), Probes(self._spec.probes).context():
            yield

    def _recover(self, errors: list[OmniError]) -> DeviceLostError | None:
        """Make the device ready for the next batch, or say that it is lost."""
        platform = self._spec.platform
        if lost := next((error for error in errors if isinstance(error, DeviceLostError)), None):
            return lost
        try:
            if any(isinstance(error, DeviceOutOfMemoryError) for error in errors):
                gc.collect()
                platform.empty_cache()
            platform.check_health(self._spec.device_index)  # a harmless text can hide a fatal fault
        except Exception as error:
            return DeviceLostError(f"{describe(error)}, after: {describe(errors[0])}")
        return None
