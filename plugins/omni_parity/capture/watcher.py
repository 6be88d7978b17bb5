"""The probe through which parity sees a runner."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from omni_core import Platform, Probe, Request
from omni_parity.capture import compiled
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.stored.weight_sketches import Weights, sketch_weights
from omni_parity.capture.watched_run import WatchedRun
from omni_parity.ops.backend import Backend
from omni_parity.ops.intercept import Watch
from omni_parity.ops.patches import stored_patches_as_ops


class Watcher(Probe):
    """Records runs inside `watch` or `watch_batch`. Outside those, the watcher touches no tensor of any run."""

    name = "parity"
    max_cached_tokens = 1024  # or the cache, and with it the memory, would grow with the number of cases

    def __init__(self, passes_are_steps: bool = False) -> None:
        """Set `passes_are_steps` for a script, which has no runner to report its steps."""
        self.modules: Mapping[str, torch.nn.Module] = {}
        self.weights = Weights({}, {})
        self.backend = Backend()
        self._passes_are_steps = passes_are_steps
        self._run: WatchedRun | None = None  # if just one request runs
        self._ticket: int | None = None  # of that run, once it is known
        self._runs_by_id: dict[str, WatchedRun] = {}  # if several do
        self._runs_by_ticket: dict[int, WatchedRun] = {}

    @contextmanager
    def watch(self, options: RunOptions) -> Iterator[WatchedRun]:
        """Apply the options to the request that runs inside the block. Its trace is complete when the block ends."""
        run = WatchedRun(self.modules, options, self._passes_are_steps)
        with ExitStack() as contexts:
            contexts.enter_context(self.backend.in_use())
            if run.needs_ops:
                contexts.enter_context(stored_patches_as_ops(self.modules.values()))
            if run.needs_own_code:
                contexts.enter_context(compiled.compiler(on=False))
            if options.record_passes or options.jitter or options.inspection:
                contexts.enter_context(run.hooks)
            self._run = run
            self._ticket = None
            try:
                yield run
            finally:
                self._run = None

    @contextmanager
    def watch_batch(self, options: Mapping[str, RunOptions]) -> Iterator[dict[str, WatchedRun]]:
        """Watch the noise and the steps of the requests that have these ids, while they run beside any others."""
        self._runs_by_id = {name: WatchedRun({}, own, self._passes_are_steps) for name, own in options.items()}
        try:
            with self.backend.in_use():
                yield self._runs_by_id
        finally:
            self._runs_by_id = {}
            self._runs_by_ticket = {}

    @property
    def trace(self) -> Trace:
        """What the run that is being watched has done so far."""
        assert self._run is not None
        return self._run.trace

    def use_platform(self, platform: Platform, index: int) -> None:
        self.backend = Backend(platform, index)

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Sketch the weights now, since only the worker's thread is ready to use the device."""
        self.modules = modules
        with self.backend.in_use():
            self.weights = sketch_weights(modules)

    @contextmanager
    def context(self) -> Iterator[None]:
        run = self._run
        with ExitStack() as contexts:
            contexts.enter_context(self.backend.in_use())
            if run and run.needs_ops:
                contexts.enter_context(Watch(run.on_op, only=run.only_ops))
            yield

    def needs_every_pass(self) -> bool:
        """A run that only copies the noise and the steps is left as deployed, with its steps replayed."""
        return self._run is not None and self._run.needs_own_code

    def needs_every_token(self) -> bool:
        return bool(self._run or self._runs_by_id)

    def start(self, ticket: int, request: Request) -> None:
        if request.request_id in self._runs_by_id:
            self._runs_by_ticket[ticket] = self._runs_by_id[request.request_id]

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        run = self._run_at_work(ticket)
        return run.on_draw(noise) if run else noise

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        run = self._run_at_work(ticket)
        if run:
            run.on_step_input(inputs)
        return inputs

    def on_step_output(self, ticket: int, output: object) -> object:
        run = self._run_at_work(ticket)
        return run.on_step_output(output) if run else output

    def finish(self, ticket: int) -> None:
        run = self._run if self._ticket in (None, ticket) else None
        run = self._runs_by_ticket.get(ticket, run)
        if run:
            run.on_finish()

    def _run_at_work(self, ticket: int) -> WatchedRun | None:
        self._ticket = ticket
        return self._run or self._runs_by_ticket.get(ticket)
