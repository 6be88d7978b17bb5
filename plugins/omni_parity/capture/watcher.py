"""The probe through which parity sees a runner."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from omni_core import Probe
from omni_parity.capture.options import RunOptions
from omni_parity.capture.trace import Trace
from omni_parity.capture.watched_run import WatchedRun
from omni_parity.ops.intercept import Interceptor
from omni_parity.ops.patches import stored_patches_as_ops


class Watcher(Probe):
    """Records one run at a time, inside `watch`. Outside it, as while the model loads, the watcher does nothing."""

    name = "parity"

    def __init__(self, passes_are_steps: bool = False) -> None:
        """Set `passes_are_steps` for a script, which has no runner to report its steps."""
        self.modules: Mapping[str, torch.nn.Module] = {}
        self._passes_are_steps = passes_are_steps
        self._run: WatchedRun | None = None

    @contextmanager
    def watch(self, options: RunOptions) -> Iterator[Trace]:
        """Apply the options to the request that runs inside the block. The trace fills as it runs."""
        run = WatchedRun(options, self._passes_are_steps)
        with ExitStack() as hooks:
            hooks.enter_context(stored_patches_as_ops(self.modules.values()))
            if options.record_passes or options.jitter:
                self._hook_modules(run, hooks)
            self._run = run
            try:
                yield run.trace
            finally:
                self._run = None

    def _hook_modules(self, run: WatchedRun, hooks: ExitStack) -> None:
        for root_name, root in self.modules.items():
            for name, module in root.named_modules(prefix=root_name):
                before = partial(run.before_module, name)
                after = partial(run.after_module, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self.modules = modules

    def context(self) -> AbstractContextManager[object]:
        run = self._run
        if run and run.needs_ops:
            return Interceptor(run.on_op)
        return nullcontext()

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        if self._run is None:
            return noise
        return self._run.on_draw(noise)

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._run:
            self._run.on_step_input(inputs)
        return inputs

    def on_step_output(self, ticket: int, output: object) -> object:
        if self._run is None:
            return output
        return self._run.on_step_output(output)
