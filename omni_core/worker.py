"""A worker holds one runner and answers the engine's messages. Every executor's workers are of this class."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from omni_core.errors import (
    CacheFullError,
    DeviceLostError,
    DeviceOutOfMemoryError,
    GenerationError,
    OmniError,
    SetupError,
    UnsupportedDtypeError,
    describe,
)
from omni_core.executor import BatchResult, Release
from omni_core.executors.precision import precision_of
from omni_core.kernels.fast_paths import recording_fast_paths
from omni_core.noise import host_seed_warning
from omni_core.ranks.group import current_ranks
from omni_core.result import Output
from omni_core.runner import Batch, Runner, RunnerSpec, StageOutput, Work

_log = logging.getLogger("omni_core")


class Worker:
    """One stage of one replica, or one rank of it, on one device. Build it and call it on the same thread."""

    def __init__(self, spec: RunnerSpec) -> None:
        """Prepare the device and load the model. Every failure is raised as an `OmniError`."""
        self._spec = replace(spec)  # with a record of fast paths of its own
        self._platform = spec.platform
        self._open_tickets: dict[int, str | None] = {}  # each with the warning about its seed, if it needs one
        try:
            self._open_device()
            self.runner = self._load()
            return
        except Exception as error:
            failure = self._platform.core_error(error)
        # It is raised out here so that it does not refer to the first exception, whose frames hold the weights.
        if isinstance(failure, GenerationError):
            failure = SetupError(f"cannot load {spec.model} on {self._platform.name}:{spec.device_index}: {failure}")
        raise failure

    def handle(self, message: Batch | Release) -> BatchResult | StageOutput | None:
        """Answer one message. The runner's exceptions come back as errors in a `BatchResult`.

        A batch gives its result or, before the last stage, a `StageOutput` for the next. A release gives None.
        """
        if isinstance(message, Release):
            self._release(message)
            return None
        return _agreed(self._step(message))

    def _open_device(self) -> None:
        settings = self._spec.settings
        index = self._spec.device_index
        self._platform.activate(settings)
        self._platform.set_device(index)
        with self._platform.context():
            self._platform.check_health(index)
        dtypes = self._platform.dtypes(index)
        if settings.dtype not in dtypes:
            raise UnsupportedDtypeError(
                f"{self._platform.name}:{index} has no {settings.dtype}; use {' or '.join(dtypes)}"
            )
        if self._spec.layout.ranks > 1:
            from omni_core.ranks.collectives import connect_devices

            connect_devices(self._platform, index)

    def _load(self) -> Runner:
        """Build the runner in the contexts of a step, so that its start-up trials compute as its steps will."""
        for probe in self._spec.probes:
            probe.use_platform(self._platform, self._spec.device_index)
        with ExitStack() as contexts:
            contexts.enter_context(precision_of(self._spec))
            contexts.enter_context(_device_context(self._spec))
            for transform in self._spec.transforms:
                transform.before_loading(self._spec)
            for transform in self._spec.transforms:
                contexts.enter_context(transform.context())
            for probe in self._spec.probes:
                try:
                    contexts.enter_context(probe.context())
                except Exception as error:  # it may need what `attach` gives it
                    _log.warning("the model loads outside the context of probe %r: %s", probe.name, describe(error))
            runner = self._spec.family.runner(self._spec)
        for transform in self._spec.transforms:
            transform.after_loading()
        self._platform.park_thread()
        return runner

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with precision_of(self._spec), compute_context(self._spec):
            yield

    def _step(self, batch: Batch) -> BatchResult | StageOutput:
        try:
            for work in batch.work:
                if work.ticket not in self._open_tickets:
                    self._start(work)
            with self._computing():
                answer = self.runner.step(batch)
                if not self.runner.synchronizes:
                    # Without this, a kernel's error would be blamed on the next batch.
                    self._platform.synchronize(self._spec.device_index)
            if isinstance(answer, StageOutput):
                return answer
            for outcome in answer:
                if outcome.output:
                    self._finish_output(outcome.ticket, outcome.output)
            result = BatchResult(tuple(answer))
        except CacheFullError as error:  # nothing is wrong with the device
            return BatchResult(error=self._platform.core_error(error))
        except Exception as error:
            result = BatchResult(error=self._platform.core_error(error))

        errors = [outcome.error for outcome in result.outcomes if outcome.error]
        if result.error:
            errors.append(result.error)
        if errors:
            device_loss = self._recover(errors)
            if device_loss:
                return BatchResult(error=device_loss)
        return result

    def _start(self, work: Work) -> None:
        if work.start:
            for probe in self._spec.probes:
                probe.start(work.ticket, work.start.request)
        self._open_tickets[work.ticket] = host_seed_warning(work.start and work.start.request)

    def _finish_output(self, ticket: int, output: Output) -> None:
        warning = self._open_tickets.get(ticket)
        if warning and output.generator_device == "host" and warning not in output.warnings:
            output.warnings.append(warning)
        output.fast_paths = self._spec.fast_paths.copy()
        for transform in self._spec.transforms:
            transform.finish_output(output)

    def _recover(self, errors: list[OmniError]) -> DeviceLostError | None:
        """Make the device ready for the next batch. If it is lost, return the error that says so."""
        for error in errors:
            if isinstance(error, DeviceLostError):
                return error
        try:
            if any(isinstance(error, DeviceOutOfMemoryError) for error in errors):
                gc.collect()
                self._platform.empty_cache()
            with self._platform.context():
                self._platform.check_health(self._spec.device_index)  # a harmless message can hide a fatal fault
        except Exception as error:
            return DeviceLostError(f"{describe(error)}, after: {describe(errors[0])}")
        return None

    def _release(self, message: Release) -> None:
        free = self.runner.suspend if message.keep_state else self.runner.release
        if not message.keep_state:
            for ticket in message.tickets:
                self._open_tickets.pop(ticket, None)
        with _logging_failure(message.tickets), self._computing():
            for ticket in message.tickets:
                with _logging_failure((ticket,)):
                    free(ticket)
        if not self._open_tickets:
            self._platform.park_thread()


def _agreed(answer: BatchResult | StageOutput) -> BatchResult | StageOutput:
    """The answer to a batch if every rank has come to the same, and otherwise the loss of the replica."""
    ranks = current_ranks()
    if ranks.count == 1:
        return answer
    result = answer if isinstance(answer, BatchResult) else BatchResult()
    jobs = [(each.ticket, each.position, each.text, each.output is None, type(each.error)) for each in result.outcomes]
    gist = (jobs, type(result.error))
    failure = describe(result.error) if result.error else None
    try:
        for rank, (other_gist, other_failure) in enumerate(ranks.exchange("a step's end", (gist, failure), failure)):
            if other_gist != gist:
                cause = other_failure or failure or "their results differ"
                raise ranks.disagreement(f"ranks {ranks.index} and {rank} end a step apart: {cause}")
    except DeviceLostError as error:
        return BatchResult(error=DeviceLostError(str(error)))
    return answer


@contextmanager
def _logging_failure(tickets: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.exception("the runner failed to release ticket %s", ", ".join(map(str, tickets)))


@contextmanager
def compute_context(spec: RunnerSpec) -> Iterator[None]:
    """Turn gradients off, and enter the contexts of the spec's platform, transforms and probes.

    The worker does this around every call of a runner. These contexts belong to one thread. So a runner that computes
    on a thread of its own must call `Platform.set_device` there, and then enter this.
    """
    with _device_context(spec), ExitStack() as contexts:
        for transform in spec.transforms:
            contexts.enter_context(transform.context())
        for probe in spec.probes:
            contexts.enter_context(probe.context())
        yield


@contextmanager
def _device_context(spec: RunnerSpec) -> Iterator[None]:
    import torch

    platform = spec.platform
    with torch.no_grad(), platform.context(), recording_fast_paths(spec.fast_paths, platform.translate_error):
        yield
