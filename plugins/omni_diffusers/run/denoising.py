"""Makes the denoiser calls of paused runs: in one forward pass where that is safe, and otherwise one at a time."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from diffusers import DiffusionPipeline

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_diffusers.batching.arguments import ArgumentPath, find_batched_paths, is_plain
from omni_diffusers.batching.join_check import JoinCheck, record_joining
from omni_diffusers.batching.joining import JoinableCall, forward_joined
from omni_diffusers.batching.tokens import DEFAULT_MAX_JOINED_TOKENS, count_tokens
from omni_diffusers.model.tasks import first_parameter
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.pipeline_run import PipelineRun
from omni_diffusers.run.randomness_check import RandomnessCheck
from omni_diffusers.run.thread_pool import RequestThreads

_BATCH_SIZE_PARAMETERS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")


@dataclass
class _JoinGroup:
    """Runs that have the same LoRA adapter, and their calls, which can all be joined."""

    runs: list[PipelineRun]
    calls: list[JoinableCall]


class Denoising:
    """Makes the forward passes of a step. It runs on the worker's own thread."""

    def __init__(self, model: LoadedPipeline, spec: RunnerSpec, threads: RequestThreads) -> None:
        self._model = model
        self._spec = spec
        self._threads = threads
        self._max_tokens = spec.settings.max_num_batched_tokens or DEFAULT_MAX_JOINED_TOKENS
        self._join_check = JoinCheck(spec.settings.allow_tf32)
        self._randomness = RandomnessCheck(spec)
        self._batched_paths: dict[Hashable, frozenset[ArgumentPath]] = {}
        if spec.settings.deterministic:
            record_joining("deterministic is set")

    def run_calls(self, runs: Sequence[PipelineRun], is_exclusive: bool) -> None:
        """Set `denoiser_output` or `error` on each run, all of which are paused at a call.

        If a joined pass fails, this raises, because no one run is known to be the cause. The engine then retries the
        step in smaller batches.
        """
        if len(runs) > 1 and not is_exclusive and not self._spec.settings.deterministic:
            for group in self._group_joinable(runs):
                if len(group.runs) > 1:
                    self._run_joined(group)
        for run in runs:
            if run.denoiser_output is None:
                self._run_alone(run, is_exclusive)

    def _run_joined(self, group: _JoinGroup) -> None:
        """Make a group's calls in one forward pass. If that turns out not to be safe, the runs get no outputs."""
        first = group.runs[0]
        assert first.call is not None
        self._model.adapters.use(first.lora)
        outputs = self._randomness.unless_random(first.call.module, lambda: self._forward_if_safe(group.calls))
        if outputs:
            record_joining(None)
            for run, output in zip(group.runs, outputs, strict=True):
                run.denoiser_output = output

    def _forward_if_safe(self, calls: list[JoinableCall]) -> list[object] | None:
        if not self._join_check.allows(calls):
            return None
        outputs = forward_joined(calls)
        self._spec.platform.synchronize(self._spec.device_index)
        return outputs

    def _run_alone(self, run: PipelineRun, is_exclusive: bool) -> None:
        try:
            self._model.adapters.use(run.lora)
            run.denoiser_output = self._forward_alone(run, is_exclusive)
            self._spec.platform.synchronize(self._spec.device_index)
        except Exception as error:
            run.fail(error)

    def _forward_alone(self, run: PipelineRun, is_exclusive: bool) -> object:
        assert run.call is not None
        # The noise scope slows every op, and few denoisers draw noise. So try without it if the call can be repeated.
        if not is_exclusive and not run.step_cache and is_plain(run.call.arguments):
            output = self._randomness.unless_random(run.call.module, run.call.forward)
            if output is not None:
                return output
        with run.step_cache_installed(), run.noise.own_global_state(), run.noise:
            return run.call.forward()

    def _group_joinable(self, runs: Sequence[PipelineRun]) -> list[_JoinGroup]:
        """Sort the runs into groups that stay within the limit on tokens. A call that is too large is left out."""
        groups: list[_JoinGroup] = []
        for run in runs:
            assert run.call is not None
            max_calls = self._max_tokens // max(count_tokens(run.call), 1)  # only calls of one size are ever joined
            if max_calls < 2 or run.step_cache:
                continue
            call = JoinableCall(run.call, self._batched_paths_of(run))
            if call.num_rows == 0 and not is_plain(run.call.arguments):
                record_joining("the denoiser takes objects other than tensors and plain values")
            for group in groups:
                if len(group.calls) < max_calls and group.runs[0].lora == run.lora and call.can_join(group.calls[0]):
                    group.runs.append(run)
                    group.calls.append(call)
                    break
            else:
                groups.append(_JoinGroup([run], [call]))
        return groups

    def _batched_paths_of(self, run: PipelineRun) -> frozenset[ArgumentPath]:
        """Which arguments of the run's call carry the batch. It is found once for each pipeline and set of names."""
        assert run.call is not None
        pipeline = self._model.by_task[run.prepared.payload.task]
        given_names = frozenset(name for name, value in run.call.arguments.items() if value is not None)
        key = (pipeline, given_names)
        if key not in self._batched_paths:
            paths = self._find_by_trial(run, pipeline)
            if paths is None:
                return frozenset()  # it is not remembered, since a smaller request may yet tell
            if not paths:
                record_joining("none of the denoiser's arguments was found to carry the batch")
            self._batched_paths[key] = paths
        return self._batched_paths[key]

    def _find_by_trial(self, run: PipelineRun, pipeline: DiffusionPipeline) -> frozenset[ArgumentPath] | None:
        """Start the run's request for two outputs and for three, and see which arguments of the first call grow.

        A tensor's first dimension alone can mislead, as it may equal the batch size by chance. This returns None if a
        trial runs out of memory.
        """
        parameter = first_parameter(pipeline, *_BATCH_SIZE_PARAMETERS)
        if parameter is None:
            return frozenset()
        arguments = []
        for num_outputs in (2, 3):
            trial = PipelineRun.without_probes(run.prepared, self._spec, self._threads)
            with warnings.catch_warnings(action="ignore"):  # they would be about a call that the user never made
                trial.start(pipeline, **{parameter: num_outputs})
            arguments.append(trial.call.arguments if trial.call else None)
            trial.cancel()
            if isinstance(trial.error, DeviceOutOfMemoryError):
                return None
        for_two, for_three = arguments
        return frozenset(find_batched_paths(for_two, for_three))
