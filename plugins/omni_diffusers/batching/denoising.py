"""Answers the denoiser calls of paused runs: joined where that is safe, otherwise one at a time."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import Probes, global_rng_state
from omni_diffusers.batching.arguments import Path, growing_paths, is_plain
from omni_diffusers.batching.joining import Joinable, JoinCheck, forward_joined
from omni_diffusers.model.tasks import parameters_of
from omni_diffusers.run.loaded_pipeline import Model
from omni_diffusers.run.pipeline_run import Run

T = TypeVar("T")
_BATCH_SIZE_PARAMETERS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")


class Denoising:
    def __init__(self, model: Model, spec: RunnerSpec) -> None:
        self._model, self._spec = model, spec
        self._join_check = JoinCheck(spec.platform, spec.settings.allow_tf32)
        self._batched_paths: dict[Hashable, frozenset[Path]] = {}

    def answer(self, runs: Sequence[Run], exclusive: bool) -> None:
        """Set `reply` or `error` on each run. Only the failure of a joined call raises, as it is nobody's yet."""
        may_join = len(runs) > 1 and not (exclusive or self._spec.settings.deterministic)
        for group in self._groups(runs) if may_join else ():
            calls = list(group.values())
            self._model.adapters.use(next(iter(group)).lora)
            if len(calls) > 1 and (replies := self._without_noise(self._join, calls)):
                for run, reply in zip(group, replies, strict=True):
                    run.reply = reply
        for run in runs:
            if run.reply is None:
                try:
                    self._model.adapters.use(run.lora)
                    run.reply = self._alone(run, exclusive)
                    self._spec.platform.synchronize(self._spec.device_index)
                except Exception as error:
                    run.fail(error)

    def _alone(self, run: Run, exclusive: bool) -> Any:
        assert run.call is not None
        # The noise mode costs every op some time, so go without it where the call could be made again.
        repeatable = not exclusive and is_plain(run.call.arguments)
        if repeatable and (reply := self._without_noise(run.call.forward)) is not None:
            return reply
        with run.noise.own_global_state(), run.noise:
            return run.call.forward()

    def _without_noise(self, forward: Callable[..., T], *args: Any) -> T | None:
        """None if the model drew random numbers, which must then come from each request's own source."""
        platform, index = self._spec.platform, self._spec.device_index
        before = global_rng_state(platform, index)
        result = forward(*args)
        return result if all(map(torch.equal, before, global_rng_state(platform, index))) else None

    def _join(self, calls: list[Joinable]) -> list[Any] | None:
        if not self._join_check.allows(calls):
            return None
        replies = forward_joined(calls)
        self._spec.platform.synchronize(self._spec.device_index)
        return replies

    def _groups(self, runs: Sequence[Run]) -> list[dict[Run, Joinable]]:
        groups: list[dict[Run, Joinable]] = []
        for run in runs:
            assert run.call is not None
            call = Joinable(run.call, self._find_batched_paths(run))
            for group in groups:
                leader = next(iter(group))
                if leader.lora == run.lora and call.matches(group[leader]):
                    group[run] = call
                    break
            else:
                groups.append({run: call})
        return groups

    def _find_batched_paths(self, run: Run) -> frozenset[Path]:
        """Start the same request for two outputs and for three, and see what grows. `shape[0]` alone can mislead."""
        assert run.call is not None
        pipeline = self._model.tasks[run.prepared.payload.task]
        key = (pipeline, frozenset(name for name, value in run.call.arguments.items() if value is not None))
        if key not in self._batched_paths:
            accepted = parameters_of(pipeline)
            parameter = next((name for name in _BATCH_SIZE_PARAMETERS if name in accepted), None)
            calls = []
            for size in (2, 3) if parameter else ():
                trial = Run(run.ticket, run.prepared, self._spec, Probes(()))
                with warnings.catch_warnings(action="ignore"):  # about a call that the user never made
                    trial.start(pipeline, **{str(parameter): size})
                calls.append(trial.call.arguments if trial.call else None)
                trial.cancel()
                if isinstance(trial.error, DeviceOutOfMemoryError):
                    return frozenset()  # a smaller request may yet tell
            self._batched_paths[key] = frozenset(growing_paths(calls[0], calls[1]) if calls else ())
        return self._batched_paths[key]
