"""The probe. It records a run, and can hold it to another run's path while its ops and modules are checked."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from omni_core import Probe
from omni_parity.capture.sketch import sketch, sketch_distance
from omni_parity.capture.trace import NOISE, SKETCHES, Pass, Trace, Value, new_trace, thinning_rank
from omni_parity.ops.audit import Auditor
from omni_parity.ops.jitter import Jitter
from omni_parity.ops.op_call import Call, Interceptor, plain_torch, run_on_host, tensors_in
from omni_parity.ops.patches import captured_patches_as_ops

PassKey = tuple[str, int]


@dataclass
class Plan:
    """What to do to a run. With the defaults, no module is hooked and no op is touched."""

    budget: float
    guide: Trace | None = None  # its noise is replayed
    tokens: list[int] | None = None  # the reply is made to follow these
    sketches: bool = False  # of every module in every pass; with a guide, passes get its inputs and outputs too
    host_ops: frozenset[str] = frozenset()
    jitter: Jitter | None = None  # on all of the run, or with an auditor, on a twin of each sampled pass
    auditor: Auditor | None = None
    sampled: frozenset[PassKey] = frozenset()  # the passes whose every op is checked
    # What comes of it:
    bands: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))  # by pass, then module
    unforced: set[PassKey] = field(default_factory=set)


class Watcher(Probe):
    name = "parity"

    def __init__(self, counts_passes: bool = False) -> None:
        """A script has no steps but its passes."""
        self.modules: Mapping[str, torch.nn.Module] = {}
        self._counts_passes = counts_passes
        self._begin(Plan(0))

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self.modules = modules

    def _begin(self, plan: Plan) -> None:
        self._plan, self._trace, self._step = plan, new_trace(plan.budget), 0
        self._stack: list[str] = []
        self._ordinals: Counter[str] = Counter()
        self._guides = {(one.module, one.ordinal): one for one in plan.guide.passes} if plan.guide else {}
        self._noise: dict[Any, list[Value]] = defaultdict(list)
        for step, value in plan.guide.draws if plan.guide else ():
            self._noise[step, *value.shape].append(value)
        self._rows: list[tuple[str, np.ndarray]] = []
        self._in_twin, self._shaking, self._is_sampled = False, bool(plan.jitter and not plan.auditor), False

    @contextmanager
    def watching(self, plan: Plan) -> Iterator[Trace]:
        self._begin(plan)
        with ExitStack() as hooks:
            hooks.callback(self._begin, Plan(0))
            hooks.enter_context(captured_patches_as_ops(self.modules.values()))
            for root, top in self.modules.items() if plan.sketches or plan.jitter else ():
                for name, module in top.named_modules(prefix=root):
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield self._trace

    def context(self) -> AbstractContextManager[Any]:
        plan = self._plan
        return Interceptor(self._on_op) if plan.auditor or plan.host_ops or plan.jitter else nullcontext()

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        if self._in_twin:
            return noise
        moment = len(self._trace.passes if self._counts_passes else self._trace.steps)
        self._trace.draws.append((moment, self._trace.keep(noise, NOISE)))
        queue = self._noise.get((moment, *noise.shape))
        return self._recorded(queue.pop(0) if len(queue) > 1 else queue[0], noise) if queue else noise

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        self._step += 1
        if self._step == 1 and isinstance(inputs.get("input_ids"), list):
            self._trace.prompt_ids = inputs["input_ids"]
        return inputs

    def on_step_output(self, ticket: int, output: Any) -> Any:
        index, tokens = len(self._trace.steps), self._plan.tokens
        self._trace.steps.append(self._trace.keep(tensors_in(output)[0], thinning_rank(index)))
        if tokens is None or index >= len(tokens):
            return output
        with plain_torch():
            return ((torch.arange(len(output)) == tokens[index]) * 1e4).to(output.device)

    def _recorded(self, value: Value | None, like: torch.Tensor) -> torch.Tensor:
        """`like` itself, if the guide has no tensor to put in its place."""
        tensor = self._plan.guide.tensor(value) if self._plan.guide else None
        with plain_torch():
            return (
                like if tensor is None or tensor.shape != like.shape else tensor.to(like.device, like.dtype, copy=True)
            )

    def _on_op(self, call: Call) -> Any:
        plan, auditor = self._plan, self._plan.auditor
        if not call.computes:
            result = call.run()
            if auditor and "dropout" in call.name and call.args and result is not call.args[0]:
                auditor.note_draw(call, self._stack[-1] if self._stack else None, self._step)
            return result
        is_suspect = call.name in (auditor.suspects if auditor else plan.host_ops)
        if auditor and not self._in_twin and (is_suspect or self._is_sampled or not self._stack):
            return auditor.check(call, self._stack[-1] if self._stack else None, self._step)
        result = run_on_host(call) if is_suspect else call.run()
        return plan.jitter.after(call, result) if plan.jitter and self._shaking and self._stack else result

    def _enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self._stack.append(name)
        if len(self._stack) > 1:
            return None
        if not self._plan.sketches:
            return self._shaken(args, kwargs)
        ordinal, self._ordinals[name] = self._ordinals[name], self._ordinals[name] + 1
        self._step = ordinal + 1 if self._counts_passes else self._step
        self._trace.passes.append(current := Pass(module=name, ordinal=ordinal, step=self._step))
        guide = self._guides.get((name, ordinal))

        def exchange(path: str, value: Any) -> Any:
            if type(value) is dict:
                return {key: exchange(f"{path}.{key}".lstrip("."), item) for key, item in value.items()}
            if not isinstance(value, torch.Tensor):
                return value  # a list may be a cache that the module fills
            kept = current.inputs[path] = self._trace.keep(value, thinning_rank(ordinal))
            recorded = guide.inputs.get(path) if guide else None
            if not guide or (recorded and recorded.digest == kept.digest):
                return value
            if (forced := self._recorded(recorded, value)) is value:
                self._plan.unforced.add((name, ordinal))
            return forced

        args, kwargs = tuple(exchange(str(index), value) for index, value in enumerate(args)), exchange("", kwargs)
        self._is_sampled = (name, ordinal) in self._plan.sampled
        if self._is_sampled and self._plan.jitter:
            self._measure_band(name, module, args, kwargs)
        self._rows = []
        return args, kwargs

    def _leave(self, name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        self._stack.pop()
        if not self._plan.sketches:
            return
        with plain_torch():
            floats = self._note_row(name, output)
            if self._stack:
                return
            current, rank = self._trace.passes[-1], thinning_rank(self._trace.passes[-1].ordinal)
            current.inner, table = [inner for inner, _ in self._rows], np.stack([row for _, row in self._rows])
            current.sketches = self._trace.keep(torch.from_numpy(table), SKETCHES + rank).digest
            current.outputs = [self._trace.keep(tensor, rank) for tensor in floats]
            guide = self._guides.get((name, current.ordinal))
            # A reply follows its tokens, so its logits stay the candidate's own.
            for tensor, value in zip(floats, guide.outputs if guide and not self._plan.tokens else (), strict=False):
                with suppress(RuntimeError):  # an expanded tensor cannot be written
                    tensor.detach().copy_(self._recorded(value, tensor))

    def _note_row(self, name: str, output: Any) -> list[torch.Tensor]:
        with plain_torch():
            floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
            self._rows.append((name, sketch(floats)))
        return floats

    def _shaken(self, args: Any, kwargs: Any) -> Any:
        shake = self._plan.jitter.shake if self._plan.jitter else lambda value: value
        return tuple(map(shake, args)), {name: shake(value) for name, value in kwargs.items()}

    def _measure_band(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Run the pass twice beforehand, the second time with jitter, each on a copy of any cache."""
        tables, self._in_twin = [], True
        try:
            for self._shaking in (False, True):
                with plain_torch():
                    own = tree_map(
                        lambda leaf: leaf if isinstance(leaf, torch.Tensor) else deepcopy(leaf), (args, kwargs)
                    )
                twin_args, twin_kwargs = self._shaken(*own) if self._shaking else own
                self._rows = []
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    self._note_row(name, module.forward(*twin_args, **twin_kwargs))
                tables.append(dict(zip(numbered([inner for inner, _ in self._rows]), self._rows, strict=True)))
        finally:
            self._in_twin = self._shaking = False
        band = self._plan.bands[name]
        for key in tables[0].keys() & tables[1].keys():
            calm, shaken = (table[key][1] for table in tables)
            spread = float(sketch_distance(calm, shaken)) if np.isfinite(calm).all() else 0  # an overflow has no band
            band[key[0]] = max(band.get(key[0], 0), spread)


def numbered(names: list[str]) -> list[tuple[str, int]]:
    """A module may be called several times in a pass."""
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(name, next(counters[name])) for name in names]


def sample_passes(guide: Trace) -> frozenset[PassKey]:
    """Each module's first, middle and last."""
    counts = Counter(one.module for one in guide.passes)
    return frozenset((name, ordinal) for name, count in counts.items() for ordinal in (0, count // 2, count - 1))
