"""Measures the reference of a sweep, or one candidate. The reference leaves its results in a file for the others."""

import math
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

from omni_core import GenerationError, SeededRequest, SetupError
from omni_parity.budget import Accuracy, Budget, overruns, require_measures
from omni_parity.capture.meter import Meter
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.requests import recorded_case
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, VISUAL_KINDS, Case
from omni_parity.compare.measures.accuracy import measure_accuracy
from omni_parity.compare.measures.outputs import compare_outputs
from omni_parity.local_paths import without_folders
from omni_parity.ops.jitter import Jitter
from omni_parity.processes import GivenSettings
from omni_parity.ranks import ranks_in
from omni_parity.sweep.inputs import choose_inputs
from omni_parity.sweep.layers import LayerSamples, costly_layers, exempt_patterns, measuring_layers, sampling_layers
from omni_parity.sweep.schema import Row, Sample, Spread, Sweep
from omni_parity.target import Target

_KEEP_ALL = RunOptions(budget=math.inf)
_WITH_OWN_CODE = replace(_KEEP_ALL, without_compiler=True)  # so that hooks run
_BASELINE_CASES = 2  # a run with jitter is slow
_SHOWN_CASES = 3


@dataclass
class _Reference:
    """What the reference did. It is pickled, into a folder of the sweep's own."""

    traces: list[Trace]
    held_out: list[Trace]
    layers: LayerSamples


def measure_reference(
    model: str, settings: GivenSettings, given: list[Case], budget: Budget, rounds: int, path: Path
) -> Sweep:
    """Return a sweep that has the rows of the reference and of the baselines."""
    with _open(model, settings) as target:
        kind = target.kind.name
        require_measures(budget, kind)
        is_seeded = issubclass(target.omni.engine.request_type, SeededRequest)
        cases, held_out = choose_inputs(given, kind, is_seeded, bool(budget), target.validated)
        traces = [target.record_case(target.validated(case), _KEEP_ALL) for case in cases + held_out]
        measured = traces[: len(cases)]

        row = Row(name=target.name, role="reference", samples=_samples(kind, measured, measured))
        _add_cost(row, target, measured, rounds)
        with sampling_layers(target.watcher.modules) as layers:
            target.replay(traces[0], "layer by layer", _WITH_OWN_CODE)
        rows = [row, *_baselines(target, measured[:_BASELINE_CASES])]
    path.write_bytes(pickle.dumps(_Reference(measured, traces[len(cases) :], layers)))
    inputs = [case.text() or f"seed {trace.request.get('seed')}" for case, trace in zip(cases, measured, strict=True)]
    return Sweep(
        model=without_folders(model),
        kind=kind,
        inputs=inputs,
        num_held_out=len(held_out),
        budget=dict(budget),
        rows=rows,
    )


def measure_candidate(model: str, settings: GivenSettings, budget: Budget, rounds: int, path: Path) -> Row:
    reference: _Reference = pickle.loads(path.read_bytes())
    with _open(model, settings) as target:
        row = Row(name=target.name, role="candidate")
        _add_cost(row, target, reference.traces, rounds)
        accuracies = [_accuracy(target, trace, _KEEP_ALL) for trace in reference.traces]
        row.accuracy = Spread.of_each(accuracies)
        row.over_budget = overruns(budget, accuracies)
        if reference.held_out:
            accuracies = [_accuracy(target, trace, _KEEP_ALL) for trace in reference.held_out]
            row.held_out_accuracy = Spread.of_each(accuracies)
            row.held_out_over_budget = overruns(budget, accuracies)

        shown = [target.replay(trace, "to show", None) for trace in reference.traces[:_SHOWN_CASES]]
        row.samples = _samples(target.kind.name, reference.traces, shown)
        if any(transform.name == "quantization" for transform in target.omni.engine.transforms):
            with measuring_layers(target.watcher.modules, reference.layers) as errors:
                target.replay(reference.traces[0], "layer by layer", _WITH_OWN_CODE)
            row.costly_modules = costly_layers(errors)
            row.exempt_patterns = exempt_patterns(row.costly_modules, errors)
    return row


def _open(model: str, settings: GivenSettings) -> Target:
    if ranks_in(settings) > 1:
        raise SetupError("a sweep times batches in its own process, so a target cannot have ranks; use parity run")
    return Target(model, **settings)


def _accuracy(target: Target, reference: Trace, options: RunOptions) -> Accuracy:
    """Run a request with the reference's noise and, for a reply, along the reference's tokens."""
    tokens = reference.token_ids() if target.kind.name == CHAT else None
    trace = target.replay(reference, "for accuracy", replace(options, reference=reference, tokens=tokens))
    return measure_accuracy(target.kind.name, reference, trace)


def _baselines(target: Target, traces: list[Trace]) -> list[Row]:
    """What one rounding error in each op does, and what another seed does if a seed changes what is measured."""
    kind = target.kind.name
    jittered = replace(_KEEP_ALL, jitter=Jitter(target.dtype, target.dtype))
    rounding = Row(name="rounding alone", role="baseline")
    try:
        rounding.accuracy = Spread.of_each([_accuracy(target, trace, jittered) for trace in traces])
    except GenerationError as error:
        rounding.failure = str(error)
    if kind not in VISUAL_KINDS:
        return [rounding]
    others = [target.replay(trace, "with another seed", None, seed=trace.request["seed"] ^ 1) for trace in traces]
    accuracies = [measure_accuracy(kind, trace, other) for trace, other in zip(traces, others, strict=True)]
    samples = _samples(kind, traces, others)
    return [rounding, Row(name="another seed", role="baseline", accuracy=Spread.of_each(accuracies), samples=samples)]


def _add_cost(row: Row, target: Target, traces: list[Trace], rounds: int) -> None:
    """Time all the inputs in one call, after a round that warms up. Replies get the lengths of the reference's."""
    for number in range(rounds + 1):
        requests: list[object] = []
        for trace in traces:
            same_work: dict[str, object] = {}
            if target.kind.name == CHAT:
                same_work = {"max_tokens": len(trace.token_ids()), "ignore_eos": True, "cache_salt": uuid4().hex}
            requests.append(target.all_fields(recorded_case(trace, same_work)))
        meter = Meter(target.omni.engine.platform, target.device_index)
        target.omni.generate(requests, on_progress=meter.on_progress)
        cost = meter.cost()
        if number > 0:
            row.seconds.append(cost.seconds)
            row.memory_bytes = max(row.memory_bytes or 0, cost.memory_bytes)


def _samples(kind: str, references: list[Trace], traces: list[Trace]) -> list[Sample]:
    samples = []
    for reference, trace in zip(references[:_SHOWN_CASES], traces, strict=False):
        pictures = compare_outputs(kind, reference, trace).pictures
        samples.append(Sample(text=trace.text, picture=pictures[1] if pictures else None))
    return samples
