"""Records one run as it happens, and steers it as its `RunOptions` ask."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy

import numpy as np
import torch
from torch.utils._pytree import tree_map

from omni_parity.capture.options import Inspection, RunOptions
from omni_parity.capture.sketch import sketch, sketch_distance
from omni_parity.capture.tensor_store import NOISE, SKETCHES, TensorStore, thinning_priority
from omni_parity.capture.trace import Draw, Pass, PassKey, TensorInfo, Trace, number_calls
from omni_parity.ops.findings import Place
from omni_parity.ops.jitter import Jitter
from omni_parity.ops.op_call import OpCall, plain_torch, tensors_in

Arguments = tuple[tuple[object, ...], dict[str, object]]  # a module's positional and keyword arguments
_CERTAIN_LOGIT = 1e4  # with 0 for every other token, any sampler chooses the token that has this


class WatchedRun:
    """Receives a run's draws, steps, module calls and ops from the watcher, and fills `trace`."""

    def __init__(self, options: RunOptions, passes_are_steps: bool) -> None:
        self.trace = Trace().with_store(TensorStore(options.budget))
        self._options = options
        self._passes_are_steps = passes_are_steps

        self._reference_passes: dict[PassKey, Pass] = {}
        self._reference_draws: dict[tuple[int, tuple[int, ...]], list[TensorInfo]] = defaultdict(list)
        if options.reference:
            self._reference_passes = {model_pass.key: model_pass for model_pass in options.reference.passes}
            for draw in options.reference.draws:
                self._reference_draws[draw.after_step, tuple(draw.noise.shape)].append(draw.noise)

        self._step = 0
        self._num_passes: Counter[str] = Counter()  # by module
        self._module_stack: list[str] = []  # the modules that are running, outermost first
        self._sketches: list[tuple[str, np.ndarray]] = []  # of the module outputs of this pass so far
        self._is_sampled_pass = False
        self._is_calibrating = False
        self._jitter = options.jitter  # also set for the second half of a calibration

    # Noise and steps

    def on_draw(self, noise: torch.Tensor) -> torch.Tensor:
        """Record a draw, and return the reference's draw of the same step and shape if there is one."""
        if self._is_calibrating:
            return noise
        after_step = len(self.trace.passes if self._passes_are_steps else self.trace.steps)
        self.trace.draws.append(Draw(after_step, self.trace.keep(noise, NOISE)))
        recorded = self._reference_draws.get((after_step, tuple(noise.shape)))
        if not recorded:
            return noise
        next_draw = recorded[0]
        if len(recorded) > 1:  # the last one stays, for a run that draws more often than the reference
            recorded.pop(0)
        return self._recorded_or(noise, next_draw)

    def on_step_input(self, inputs: Mapping[str, object]) -> None:
        """Count the step. The first step of a text model also shows the prompt's tokens."""
        self._step += 1
        tokens = inputs.get("input_ids")
        if self._step == 1 and isinstance(tokens, list) and all(isinstance(token, int) for token in tokens):
            self.trace.prompt_ids = tokens

    def on_step_output(self, output: object) -> object:
        """Record the step's first tensor. If the reply must follow given tokens, return logits that force the next."""
        tensors = tensors_in(output)
        if not tensors:
            return output
        index = len(self.trace.steps)
        self.trace.steps.append(self.trace.keep(tensors[0], thinning_priority(index)))
        tokens = self._options.tokens
        if tokens is None or index >= len(tokens):
            return output
        with plain_torch():
            logits = tensors[0]
            is_next_token = torch.arange(len(logits)) == tokens[index]
            return (is_next_token * _CERTAIN_LOGIT).to(logits.device)

    def _recorded_or(self, own: torch.Tensor, info: TensorInfo | None) -> torch.Tensor:
        """The reference's tensor, on the device and in the dtype of `own`. If none fits, this returns `own` itself."""
        if self._options.reference is None:
            return own
        recorded = self._options.reference.tensor(info)
        with plain_torch():
            if recorded is None or recorded.shape != own.shape:
                return own
            return recorded.to(own.device, own.dtype, copy=True)

    # Ops

    @property
    def needs_ops(self) -> bool:
        """Whether ops must go through `on_op`, which slows the run."""
        options = self._options
        return bool(options.inspection or options.host_ops or options.jitter)

    def on_op(self, call: OpCall) -> object:
        """Run an op and return its result. On the way it may be checked, moved to the host or perturbed."""
        inspection = self._options.inspection
        if not call.computes:
            result = call.run()
            is_active_dropout = "dropout" in call.name and call.args and result is not call.args[0]
            if inspection and is_active_dropout:
                inspection.auditor.hazards.note_unseeded_draw(call, self._place())
            return result

        if inspection is None:
            is_suspect = call.name in self._options.host_ops
        else:
            is_suspect = call.name in inspection.auditor.suspects
            is_between_modules = not self._module_stack
            if not self._is_calibrating and (is_suspect or self._is_sampled_pass or is_between_modules):
                return inspection.auditor.run_and_check(call, self._place())

        result = call.run_on_host() if is_suspect else call.run()
        if self._jitter and self._module_stack:
            return self._jitter.perturb_result(call, result)
        return result

    def _place(self) -> Place:
        module = self._module_stack[-1] if self._module_stack else None
        return Place(module, self._step)

    # Modules and passes

    def before_module(
        self, name: str, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments | None:
        """The forward pre-hook of every module. At the start of a pass, it returns the arguments to use."""
        self._module_stack.append(name)
        if len(self._module_stack) > 1:
            return None
        if self._options.record_passes:
            return self._start_pass(name, module, (args, kwargs))
        return self._perturb((args, kwargs))

    def after_module(self, name: str, module: torch.nn.Module, args: object, output: object) -> None:
        """The forward hook of every module."""
        self._module_stack.pop()
        if not self._options.record_passes:
            return
        float_outputs = self._add_sketch(name, output)
        if not self._module_stack:
            with plain_torch():
                self._finish_pass(float_outputs)

    def _start_pass(self, name: str, module: torch.nn.Module, arguments: Arguments) -> Arguments:
        ordinal = self._num_passes[name]
        self._num_passes[name] += 1
        if self._passes_are_steps:
            self._step = ordinal + 1
        current = Pass(module=name, ordinal=ordinal, step=self._step)
        self.trace.passes.append(current)

        args, kwargs = arguments
        args = tuple(self._force_input(current, str(position), value) for position, value in enumerate(args))
        kwargs = {keyword: self._force_input(current, keyword, value) for keyword, value in kwargs.items()}

        inspection = self._options.inspection
        self._is_sampled_pass = inspection is not None and current.key in inspection.sampled_passes
        if inspection and self._is_sampled_pass:
            self._calibrate(inspection, name, module, (args, kwargs))
        self._sketches = []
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

    def _finish_pass(self, outputs: list[torch.Tensor]) -> None:
        """Record the sketches and outputs of a pass, and then overwrite the outputs with the reference's."""
        current = self.trace.passes[-1]
        priority = thinning_priority(current.ordinal)
        table = np.stack([row for _, row in self._sketches])
        current.inner = [name for name, _ in self._sketches]
        current.sketches = self.trace.store.add(torch.from_numpy(table), SKETCHES + priority)
        current.outputs = [self.trace.keep(tensor, priority) for tensor in outputs]

        reference_pass = self._reference_passes.get(current.key)
        # Forced tokens already hold a reply to the reference's path, so its logits can stay its own.
        if reference_pass is None or self._options.tokens:
            return
        for tensor, recorded in zip(outputs, reference_pass.outputs, strict=False):
            with suppress(RuntimeError):  # an expanded tensor cannot be written to
                tensor.detach().copy_(self._recorded_or(tensor, recorded))

    def _add_sketch(self, name: str, output: object) -> list[torch.Tensor]:
        """Sketch the float tensors in a module's output, and return them."""
        with plain_torch():
            floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
            self._sketches.append((name, sketch(floats)))
        return floats

    # Calibration

    def _calibrate(self, inspection: Inspection, name: str, module: torch.nn.Module, arguments: Arguments) -> None:
        """Before a pass, run it once plainly and once with jitter, and note how far each module's output moves."""
        plain = self._calibration_pass(name, module, arguments, jitter=None)
        jittered = self._calibration_pass(name, module, arguments, inspection.jitter)
        distances = inspection.jitter_distances.setdefault(name, {})
        for module_call in plain.keys() & jittered.keys():
            inner_name, _ = module_call
            distance = 0.0  # an output that has overflowed earns no tolerance
            if np.isfinite(plain[module_call]).all():
                distance = sketch_distance(plain[module_call], jittered[module_call])
            distances[inner_name] = max(distances.get(inner_name, 0), distance)

    def _calibration_pass(
        self, name: str, module: torch.nn.Module, arguments: Arguments, jitter: Jitter | None
    ) -> dict[tuple[str, int], np.ndarray]:
        """Run a pass without any effect on the real one, and return the sketch of each module's output."""
        self._is_calibrating = True
        self._jitter = jitter
        self._sketches = []
        try:
            with plain_torch():
                arguments = tree_map(_copy_unless_tensor, arguments)  # the pass may fill a cache
            args, kwargs = self._perturb(arguments)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                self._add_sketch(name, module.forward(*args, **kwargs))
        finally:
            self._is_calibrating = False
            self._jitter = self._options.jitter
        module_calls = number_calls(inner_name for inner_name, _ in self._sketches)
        return dict(zip(module_calls, [row for _, row in self._sketches], strict=True))

    def _perturb(self, arguments: Arguments) -> Arguments:
        """The arguments of a pass, perturbed if jitter is on."""
        if self._jitter is None:
            return arguments
        perturb = self._jitter.perturb
        args, kwargs = arguments
        return tuple(perturb(value) for value in args), {keyword: perturb(value) for keyword, value in kwargs.items()}


def _copy_unless_tensor(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value
    return deepcopy(value)
