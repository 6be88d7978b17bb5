"""Records one run as it happens, and steers it as its `RunOptions` ask."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from omni_core.sdk import current_ranks
from omni_parity.capture import compiled
from omni_parity.capture.hooks import Arguments, ModuleHooks
from omni_parity.capture.likely_tokens import TokenRow, keep_rows, summarise_logits, token_rows
from omni_parity.capture.module_sketches import Row, SketchCollector
from omni_parity.capture.options import Inspection, RunOptions
from omni_parity.capture.side_runs import run_as_deployed, sketch_with_compiler_off_and_on, spare_arguments
from omni_parity.capture.stored.tensor_store import (
    ARGUMENT_SKETCHES,
    ESSENTIAL,
    NOISE,
    SKETCHES,
    TensorStore,
    thinning_priority,
)
from omni_parity.capture.stored.trace import Draw, Pass, PassKey, PassSketches, TensorInfo, Trace
from omni_parity.ops.backend import overwrite, plain_torch, to_device, unwatched
from omni_parity.ops.checks.collectives import is_collective, run_collective_on_host
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.checks.transfers import is_transfer
from omni_parity.ops.jitter import Jitter
from omni_parity.ops.op_call import OpCall, tensors_in, with_replacements
from omni_parity.ops.sketch import sketch_distance

_CERTAIN_LOGIT = 1e4  # with 0 for every other token, any sampler chooses the token that has this
_CLOSE_LOOK_EFFORT = 256
_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout(\dd|_)?")


class WatchedRun:
    """Receives a run's draws, steps, module calls and ops from the watcher, and fills `trace`."""

    def __init__(self, roots: Mapping[str, torch.nn.Module], options: RunOptions, passes_are_steps: bool) -> None:
        self.hooks = ModuleHooks(roots, self._before_module, self._after_module)
        self.has_unknown_compiled_caller = False  # whether compiled code ran outside the passes, or called one
        self._options = options
        self._passes_are_steps = passes_are_steps
        self._reference_rows = token_rows(options.reference)
        self._reference_passes: dict[PassKey, Pass] = {}
        if options.reference:
            self._reference_passes = {model_pass.key: model_pass for model_pass in options.reference.passes}
        self._last_pass_of_step = {each.step: key for key, each in self._reference_passes.items()}

        self._module_stack: list[str] = []  # the modules that are running, outermost first
        self._collector = SketchCollector(with_arguments=False)  # of the pass that is running
        self._is_sampled_pass = False
        self._is_calibrating = False
        self._jitter = options.jitter  # also set for the second half of a calibration
        self._start_over()

    def _start_over(self) -> None:
        self.trace = Trace().with_store(TensorStore(self._options.budget))
        self._step = 0
        self._token_rows: list[TokenRow] = []
        self._num_passes: Counter[str] = Counter()  # by module
        self._has_finished = False
        self._last_pass_failed = False
        self._reference_draws: dict[tuple[int, tuple[int, ...]], list[TensorInfo]] = defaultdict(list)
        if self._options.reference:
            for draw in self._options.reference.draws:
                self._reference_draws[draw.after_step, tuple(draw.noise.shape)].append(draw.noise)

    @property
    def is_in_pass(self) -> bool:
        return bool(self._module_stack)

    def finished_trace(self) -> Trace:
        if self._token_rows:
            keep_rows(self.trace, self._token_rows)
        return self.trace

    def on_finish(self) -> None:
        """The request has ended or, as after running out of memory, it starts over. Any further work tells which."""
        self._has_finished = True

    def _forget_abandoned_try(self) -> None:
        if self._has_finished:
            self._start_over()

    # Noise and steps

    def on_draw(self, noise: torch.Tensor) -> torch.Tensor:
        """Record a draw, and return the reference's draw of the same step and shape if there is one."""
        if self._is_calibrating:
            return noise
        self._forget_abandoned_try()
        after_step = len(self.trace.passes if self._passes_are_steps else self.trace.steps)
        priority = ESSENTIAL if after_step - 1 == self._options.kept_step else NOISE
        self.trace.draws.append(Draw(after_step, self.trace.keep(noise, priority)))
        recorded = self._reference_draws.get((after_step, tuple(noise.shape)))
        if not recorded:
            return noise
        next_draw = recorded[0]
        if len(recorded) > 1:  # the last one stays, for a run that draws more often than the reference
            recorded.pop(0)
        return self._recorded_or(noise, next_draw)

    def on_step_input(self, inputs: Mapping[str, object]) -> None:
        """Count the step. The first step of a text model also shows the prompt's tokens."""
        self._forget_abandoned_try()
        self._step += 1
        tokens = inputs.get("input_ids")
        if self._step == 1 and isinstance(tokens, list) and all(isinstance(token, int) for token in tokens):
            self.trace.prompt_ids = tokens
            self.trace.num_beams = int(str(inputs.get("num_beams", 0)))

    def on_step_output(self, output: object) -> object:
        """Record the step's first tensor. If the reply must follow given tokens, return logits that force the next."""
        tensors = tensors_in(output)
        if not tensors:
            return output
        index = len(self.trace.steps)
        priority = ESSENTIAL if index == self._options.kept_step else thinning_priority(index)
        self.trace.steps.append(self.trace.keep(tensors[0], priority))
        if self._options.is_reply:
            ids = self._reference_rows[index].ids if index < len(self._reference_rows) else None
            self._token_rows.append(summarise_logits(tensors[0], ids))
        reference = self._options.reference
        if self._options.forces_steps and reference and index < len(reference.steps):
            return self._recorded_or(tensors[0], reference.steps[index])
        tokens = self._options.tokens
        if tokens is None or index >= len(tokens):
            return output
        with plain_torch():
            forced_logits = (torch.arange(self.trace.steps[-1].shape[0]) == tokens[index]) * _CERTAIN_LOGIT
        return to_device(forced_logits, tensors[0].device)

    def _recorded_like(self, own: torch.Tensor, info: TensorInfo | None) -> torch.Tensor | None:
        """The reference's tensor, on the host and in the dtype of `own`, or None if none fits."""
        recorded = self._options.reference.tensor(info) if self._options.reference else None
        shape, dtype = own.shape, own.dtype
        if recorded is None or recorded.shape != shape:
            return None
        with plain_torch():
            return recorded.to(dtype, copy=True)

    def _recorded_or(self, own: torch.Tensor, info: TensorInfo | None) -> torch.Tensor:
        """The reference's tensor, on the device and in the dtype of `own`. If none fits, this returns `own` itself."""
        recorded = self._recorded_like(own, info)
        if recorded is None:
            return own
        return to_device(recorded, own.device)

    # Ops

    @property
    def needs_ops(self) -> bool:
        """Whether ops must go through `on_op`, which slows the run."""
        options = self._options
        return bool(options.inspection or options.host_ops or options.jitter or options.bit_check)

    @property
    def needs_own_code(self) -> bool:
        """Whether the model's Python code must run, and neither compiled code nor a replayed step in its place."""
        return self.needs_ops or self._options.record_passes or self._options.without_compiler

    @property
    def only_ops(self) -> frozenset[str] | None:
        """The names of the ops that `on_op` must see, or None if it must see all."""
        if self._options.inspection or self._options.jitter or self._options.bit_check:
            return None
        return self._options.host_ops

    def on_op(self, call: OpCall) -> object:
        """Run an op and return its result. On the way it may be checked, moved to the host or perturbed."""
        if is_collective(call):
            return self._on_collective(call)
        if self._options.bit_check:
            return self._options.bit_check.run(call, self._place())
        inspection = self._options.inspection
        if inspection and not self._is_calibrating and is_transfer(call):
            return inspection.auditor.run_transfer(call, self._place())
        if self._is_calibrating and not self._passes_are_steps and _DROPOUT.fullmatch(call.name) and call.args:
            # A runner's generator cannot be rewound, and another mask would pass for the effect of jitter.
            return call.args[0]
        if not call.computes:
            result = call.run()
            is_active_dropout = "dropout" in call.name and call.args and result is not call.args[0]
            if inspection and is_active_dropout and _is_training(call):
                inspection.auditor.hazards.note_unseeded_draw(call, self._place())
            return result

        if inspection is None:
            result = call.run_on_host() if call.name in self._options.host_ops else call.run()
        elif self._is_calibrating:
            result = inspection.auditor.run_corrected(call)
        elif self._is_sampled_pass or not self.is_in_pass or call.name in inspection.auditor.suspects:
            return inspection.auditor.run_and_check(call, self._place(), self._effort(inspection))
        else:
            return call.run()
        if self._jitter and self.is_in_pass:
            return self._jitter.perturb_result(call, result)
        return result

    def _on_collective(self, call: OpCall) -> object:
        """Nothing that one rank has found may decide what happens here, since all must do the same."""
        if self._options.bit_check:
            return self._options.bit_check.run_collective(call, self._place())
        if self._options.inspection:
            return self._options.inspection.auditor.run_collective(call, self._place())
        return run_collective_on_host(call) if call.name in self._options.host_ops else call.run()

    def _place(self) -> Place:
        module = self._module_stack[-1] if self._module_stack else None
        return Place(module, self._step)

    def _effort(self, inspection: Inspection) -> int:
        if not (self.is_in_pass and inspection.close_look):
            return inspection.effort
        is_close = (self.trace.passes[-1].key, self._module_stack[-1]) in inspection.close_look
        return _CLOSE_LOOK_EFFORT if is_close else inspection.effort

    # Modules and passes

    def _before_module(self, name: str, module: torch.nn.Module, arguments: Arguments) -> Arguments | None:
        """At the start of a pass, this returns the arguments to use."""
        self._module_stack.append(name)
        if len(self._module_stack) > 1:
            self._collector.add_arguments(name, module, arguments)
            return None
        if self._options.record_passes:
            return self._start_pass(name, module, arguments)
        return self._perturb(arguments)

    def _after_module(self, name: str, output: object) -> object:
        """At the end of a pass, this returns the output to use."""
        self._module_stack.pop()
        if not self._options.record_passes:
            return None
        self._collector.add_output(name, output)
        if self.is_in_pass:
            return None
        self._last_pass_failed = output is None and sys.exception() is not None
        with unwatched():
            return self._finish_pass(output)

    def _start_pass(self, name: str, module: torch.nn.Module, arguments: Arguments) -> Arguments:
        self._forget_abandoned_try()
        if self._last_pass_failed:  # the run goes on, so the runner is trying that pass again
            self._num_passes[self.trace.passes.pop().module] -= 1
        ordinal = self._num_passes[name]
        self._num_passes[name] += 1
        if self._passes_are_steps:
            self._step = ordinal + 1
        current = Pass(module=name, ordinal=ordinal, step=self._step)
        self.trace.passes.append(current)
        self._collector = SketchCollector(with_arguments=False)

        args, kwargs = arguments
        args = tuple(self._force_input(current, str(position), value) for position, value in enumerate(args))
        kwargs = {keyword: self._force_input(current, keyword, value) for keyword, value in kwargs.items()}

        inspection = self._options.inspection
        self._is_sampled_pass = inspection is not None and current.key in inspection.sampled_passes
        if inspection:
            self._make_side_runs(inspection, current.key, module, (args, kwargs))
        # Arguments double the sketches, and only place a fault that the outputs have shown. So few passes have them.
        is_power_of_two = ordinal & (ordinal - 1) == 0
        self._collector = SketchCollector(with_arguments=is_power_of_two)
        return args, kwargs

    def _force_input(self, current: Pass, argument: str, value: object) -> object:
        """Record an argument of a pass, and return the reference's value for it if there is one."""
        if type(value) is dict:
            return {key: self._force_input(current, f"{argument}.{key}", item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value  # even a list is left alone, as it may be a cache that the module fills
        own = self.trace.keep(value, thinning_priority(current.ordinal))
        current.inputs[argument] = own

        reference_pass = self._reference_passes.get(current.key)
        if reference_pass is None:
            return value
        recorded = reference_pass.inputs.get(argument)
        if recorded and recorded.digest == own.digest:
            return value
        forced = self._recorded_or(value, recorded)
        if forced is value and self._options.inspection:
            self._options.inspection.unforced_passes.add(current.key)
        return forced

    def _finish_pass(self, output: object) -> object:
        """Record the sketches and outputs of a pass, and then put the reference's outputs in their place."""
        current = self.trace.passes[-1]
        priority = thinning_priority(current.ordinal)
        current.inner, current.sketches = self._keep_rows(self._collector.outputs, SKETCHES + priority)
        current.arguments, current.argument_sketches = self._keep_rows(self._collector.arguments, ARGUMENT_SKETCHES)
        tensors = tensors_in(output)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        current.outputs = [self.trace.keep(tensor, priority) for tensor in floats]
        integers = [tensor for tensor in tensors if not (tensor.is_floating_point() or tensor.is_complex())]
        current.other_outputs = [self.trace.keep(tensor, priority) for tensor in integers]

        reference_pass = self._reference_passes.get(current.key)
        if reference_pass is None:
            return output
        # Forced tokens already hold a reply to the reference's path, so its logits can stay its own. A search needs
        # the recorded ones, and a decoder the recorded output of its encoder.
        gives_logits = self._last_pass_of_step[reference_pass.step] == current.key
        if gives_logits and self._options.tokens and self.trace.num_beams < 2:
            return output
        forced = []
        for tensor, info in zip(floats, reference_pass.outputs, strict=False):
            recorded = self._recorded_like(tensor, info)
            forced.append(tensor if recorded is None else overwrite(tensor, recorded))
        return with_replacements(output, floats, forced)

    def _keep_rows(self, rows: list[Row], priority: int) -> tuple[list[str], str]:
        """Store sketches as one table. Return their names, and the table's digest."""
        if not rows:
            return [], ""
        with plain_torch():
            table = torch.from_numpy(np.stack([row for _, row in rows]))
            return [name for name, _ in rows], self.trace.store.add(table, priority)

    # Side runs

    def _make_side_runs(
        self, inspection: Inspection, key: PassKey, module: torch.nn.Module, arguments: Arguments
    ) -> None:
        if inspection.runs_as_deployed:
            num_own = int(module._compiled_call_impl is not None)  # its hooks run inside its compiled call
            self.has_unknown_compiled_caller |= compiled.num_compiled_callers() > num_own
            output = run_as_deployed(module, arguments, self.hooks)
            if isinstance(output, Mapping) and next(iter(output), None) == "logits":
                inspection.passes_with_logits.add(key)
            outputs = [tensor for tensor in tensors_in(output) if not tensor.is_complex()]
            priority = thinning_priority(key.ordinal)
            inspection.deployed_outputs[key] = [self.trace.keep(tensor, priority) for tensor in outputs]
        if not self._is_sampled_pass:
            return
        plain = self._calibration_pass(key.module, module, arguments, jitter=None)
        jittered = self._calibration_pass(key.module, module, arguments, inspection.jitter)
        distances = inspection.jitter_distances.setdefault(key.module, {})
        _note_distances(distances, plain.outputs | plain.arguments, jittered.outputs | jittered.arguments)
        if any(current_ranks().exchange("compiled code", compiled.has_compiled())):  # all must make the same runs
            inspection.compiled_passes[key] = sketch_with_compiler_off_and_on(key.module, module, arguments, self.hooks)

    def _calibration_pass(
        self, name: str, module: torch.nn.Module, arguments: Arguments, jitter: Jitter | None
    ) -> PassSketches:
        """Run a pass with the hooks on, with or without jitter, and return its sketches."""
        self._is_calibrating = True
        self._jitter = jitter
        self._collector = SketchCollector(with_arguments=True)
        try:
            with spare_arguments(arguments) as spare, torch.no_grad():
                args, kwargs = self._perturb(spare)
                self._collector.add_output(name, module.forward(*args, **kwargs))
        finally:
            self._is_calibrating = False
            self._jitter = self._options.jitter
        return self._collector.by_call()

    def _perturb(self, arguments: Arguments) -> Arguments:
        """The arguments of a pass, perturbed if jitter is on."""
        if self._jitter is None:
            return arguments
        perturb = self._jitter.perturb
        args, kwargs = arguments
        return tuple(perturb(value) for value in args), {keyword: perturb(value) for keyword, value in kwargs.items()}


def _is_training(dropout: OpCall) -> bool:
    """Whether a dropout is on. Some backends return a copy of the input even when it is off."""
    return bool(dropout.kwargs.get("training", True) and dropout.kwargs.get("p", 1))


def _note_distances(
    distances: dict[str, float], plain: dict[tuple[str, int], np.ndarray], jittered: dict[tuple[str, int], np.ndarray]
) -> None:
    for name, call_number in plain.keys() & jittered.keys():
        distance = 0.0  # an output that has overflowed earns no tolerance
        if np.isfinite(plain[name, call_number]).all():
            distance = sketch_distance(plain[name, call_number], jittered[name, call_number])
        distances[name] = max(distances.get(name, 0), distance)
