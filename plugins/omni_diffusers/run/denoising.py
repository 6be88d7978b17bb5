"""Makes the denoiser calls of paused runs: in one forward pass where that is safe, and otherwise one at a time."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from diffusers import DiffusionPipeline

from omni_core import DeviceOutOfMemoryError, RunnerSpec
from omni_core.sdk import RequestThreads, current_ranks, listed_loras
from omni_diffusers.batching.arguments import ArgumentPath, find_batched_paths, is_plain
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.batching.join_check import JoinCheck, record_joining
from omni_diffusers.batching.joining import JoinableCall, join, split_output
from omni_diffusers.batching.tokens import count_tokens, max_joined_tokens
from omni_diffusers.model.components import denoisers_of
from omni_diffusers.model.tasks import first_parameter
from omni_diffusers.run.compiler import Compiler
from omni_diffusers.run.loaded_pipeline import LoadedPipeline
from omni_diffusers.run.pipeline_run import PipelineRun
from omni_diffusers.run.randomness_check import RandomnessCheck

T = TypeVar("T")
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
        self._max_tokens = {
            denoiser: spec.settings.max_num_batched_tokens or max_joined_tokens(denoiser, spec.platform.is_host)
            for denoiser in denoisers_of(model.pipeline).values()
        }
        self._compiler = Compiler(model, spec, threads)
        self._compiler.warm_up()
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
                    self._with_compiler_fallback(partial(self._run_joined, group))
        for run in runs:
            if run.denoiser_output is None:
                self._run_alone(run, is_exclusive)

    def _with_compiler_fallback(self, forward: Callable[[], T]) -> T:
        """Make a pass. If a compiler that the user did not ask for fails on it, make it again without."""
        try:
            return forward()
        except Exception as error:
            if not self._compiler.gives_way(error):
                raise
        return forward()

    def _run_joined(self, group: _JoinGroup) -> None:
        """Make a group's calls in one forward pass. If that turns out not to be safe, the runs get no outputs."""
        first = group.runs[0]
        assert first.call is not None
        self._model.adapters.use(first.lora)
        try:
            is_safe = self._randomness.unless_random(first.call.module, partial(self._try_joining, group.calls))
            output = self._forward_unless_random(join(group.calls), first) if is_safe else None
        except Exception as error:
            if isinstance(self._spec.platform.translate_error(error), DeviceOutOfMemoryError):
                self._model.graphs.drop()
            raise
        if output is not None:
            record_joining(None)
            outputs = split_output(output, len(group.calls), group.calls[0].num_rows)
            for run, own_output in zip(group.runs, outputs, strict=True):
                run.denoiser_output = own_output

    def _try_joining(self, calls: list[JoinableCall]) -> bool | None:
        return self._join_check.allows(calls) or None  # None tells the check of randomness that no pass may have run

    def _run_alone(self, run: PipelineRun, is_exclusive: bool) -> None:
        try:
            self._model.adapters.use(run.lora)
            run.denoiser_output = self._with_compiler_fallback(partial(self._forward_alone, run, is_exclusive))
        except Exception as error:
            run.fail(error)

    def _forward_alone(self, run: PipelineRun, is_exclusive: bool) -> object:
        assert run.call is not None
        # The noise scope slows every op, and few denoisers draw noise. So try without it if the call can be repeated.
        if not is_exclusive and not run.step_cache and is_plain(run.call.arguments):
            output = self._forward_unless_random(run.call, run)
            if output is not None:
                return output
        with run.step_cache_installed(), run.noise.own_global_state(), run.noise:
            return run.call.forward()

    def _forward_unless_random(self, call: DenoiserCall, run: PipelineRun) -> object | None:
        """The output of a call with the run's adapters, by its graph if it has one. None if it draws random numbers."""
        run_plain = partial(self._randomness.unless_random, call.module, call.forward)
        return self._model.graphs.forward(call, repr(listed_loras(run.lora)), run_plain)

    def _group_joinable(self, runs: Sequence[PipelineRun]) -> list[_JoinGroup]:
        """Sort the runs into groups that stay within the limit on tokens. A call that is too large is left out."""
        groups: list[_JoinGroup] = []
        for run in runs:
            assert run.call is not None
            # Only calls of one size are ever joined.
            max_calls = self._max_tokens[run.call.module] // max(count_tokens(run.call), 1)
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
            if any(current_ranks().exchange("a trial's memory", isinstance(trial.error, DeviceOutOfMemoryError))):
                return None
        for_two, for_three = arguments
        return frozenset(find_batched_paths(for_two, for_three))
