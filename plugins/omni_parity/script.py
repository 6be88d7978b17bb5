"""Parity for a script that does not use the runtime: `record`, `check` and `assert_parity` wrap a block of its code.

The block runs only once. So a check is one run that is forced along the recording, with no proof and no reproducer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from omni_core import SetupError
from omni_core.sdk import check_writable
from omni_parity.capture.options import Inspection, RunOptions, sample_passes
from omni_parity.capture.recording import SCRIPT_KIND, Recording, load, save
from omni_parity.capture.setup import Setup, describe_setup
from omni_parity.capture.trace import Trace
from omni_parity.capture.watcher import Watcher
from omni_parity.compare import coverage
from omni_parity.compare.causes import explain_deviations, noise_cause, op_cause
from omni_parity.compare.deviations import compare_modules
from omni_parity.compare.setups import compare_setups
from omni_parity.ops.intercept import Interceptor
from omni_parity.ops.jitter import Jitter, coarsest_epsilon
from omni_parity.ops.op_call import OpCall, dtype_name, plain_torch
from omni_parity.report.html import as_html
from omni_parity.report.schema import CaseReport, Report, SetupDifference, Verdict, summarise
from omni_parity.report.text import as_text

_SPARE_BYTES = 2**24


class ScriptReport(dict[str, Any]):
    """The report's JSON as a dict, which is filled in when the block ends. It prints as the command's text."""

    def __str__(self) -> str:
        if not self:
            return "the block has not ended"
        return as_text(Report.model_validate(self))

    def save_html(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(as_html(Report.model_validate(self)), encoding="utf-8")


@contextmanager
def record(path: str | PathLike[str], model: object, *, max_bytes: int = 200_000_000) -> Iterator[None]:
    """Record what the block does with a torch module, a dict of them, or a diffusers pipeline."""
    check_writable(Path(path))
    watched = _WatchedModel(model)
    setup = watched.setup()
    with watched.watch(RunOptions(max_bytes, record_passes=True)) as trace:
        yield
    recording = Recording(
        kind=SCRIPT_KIND,
        model=type(model).__name__,
        target=watched.target(trace),
        dtype=watched.dtype(trace),
        setup=setup,
        cases=[trace],
    )
    save(recording, Path(path), max_bytes)


@contextmanager
def check(path: str | PathLike[str], model: object) -> Iterator[ScriptReport]:
    """Check the block against a recording. Inside the block, the model's calls return the recorded outputs."""
    recording = load(Path(path))
    watched = _WatchedModel(model)
    if recording.kind != SCRIPT_KIND:
        raise SetupError(f"{path} was made by `omni parity record`; check it with `omni parity check`")
    [reference] = recording.cases
    epsilon = coarsest_epsilon(recording.dtype, watched.dtype())
    setup = compare_setups(recording.setup, watched.setup(), epsilon, recording.model)

    inspection = Inspection(sample_passes(reference), Jitter(recording.dtype, watched.dtype()))
    budget = 2 * Path(path).stat().st_size + _SPARE_BYTES
    script_report = ScriptReport()
    with watched.watch(RunOptions(budget, reference, record_passes=True, inspection=inspection)) as trace:
        yield script_report

    epsilon = coarsest_epsilon(recording.dtype, watched.dtype(trace))  # the block may have turned autocast on
    case = _judge(reference, trace, inspection, setup, epsilon)
    report = summarise(
        [case], kind=recording.kind, model=recording.model, reference=recording.target, candidate=watched.target(trace)
    )
    script_report.update(report.model_dump())


@contextmanager
def assert_parity(path: str | PathLike[str], model: object) -> Iterator[ScriptReport]:
    """Do as `check` does, and then raise `AssertionError` unless the verdict is `identical` or `rounding`."""
    with check(path, model) as report:
        yield report
    if report["verdict"] not in ("identical", "rounding"):
        raise AssertionError(str(report))


def _judge(
    reference: Trace, forced: Trace, inspection: Inspection, setup: list[SetupDifference], epsilon: float
) -> CaseReport:
    """The report on a block that has been forced along a recording."""
    modules = compare_modules(reference, forced, inspection, epsilon)
    explanation = explain_deviations(modules.deviations, inspection.auditor.hazards, setup, untracked_noise=[])
    causes = []
    noise = noise_cause(reference, forced, epsilon)
    if noise:
        causes.append(noise)
    causes += [op_cause(finding) for finding in inspection.auditor.findings.values()]
    causes += explanation.causes

    notes = []
    if _called_modules(reference) != _called_modules(forced):
        counts = f"{len(forced.passes)}, where the recording has {len(reference.passes)}"
        notes.append(f"the block made other calls of the model: {counts}")
    elif explanation.doubt:
        notes.append(explanation.doubt)

    verdict: Verdict = "rounding"
    if causes:
        verdict = "differs"
    elif notes:
        verdict = "inconclusive"
    elif _have_equal_passes(reference, forced):
        verdict = "identical"

    not_checked = ["how errors add up from one call to the next, as the block runs only once"]
    not_checked += coverage.not_inspected(reference, modules, inspection)
    return CaseReport(
        verdict=verdict,
        causes=sorted(causes, key=lambda cause: cause.kind != "setup"),
        gap=max((deviation.error for deviation in modules.deviations), default=0.0),
        map=coverage.module_map(modules, inspection),
        notes=notes,
        not_checked=not_checked,
        setup=setup,
        checked=coverage.count_checked(modules, inspection),
    )


def _called_modules(trace: Trace) -> list[str]:
    return [model_pass.module for model_pass in trace.passes]


def _have_equal_passes(reference: Trace, candidate: Trace) -> bool:
    pairs = zip(reference.passes, candidate.passes, strict=True)
    return all(first.inputs == second.inputs and first.outputs == second.outputs for first, second in pairs)


class _WatchedModel:
    """A script's model. It stands in for the runner, which would show the modules and the noise to the watcher."""

    def __init__(self, model: Any) -> None:
        if isinstance(model, torch.nn.Module):
            components = {"model": model}
        else:
            components = dict(getattr(model, "components", model))
        self._modules = {name: part for name, part in components.items() if isinstance(part, torch.nn.Module)}
        self._configs = {name: part.config for name, part in components.items() if hasattr(part, "config")}

        weights = []
        for module in self._modules.values():
            weights += [weight for weight in module.parameters() if weight.is_floating_point()]
        if not weights:
            raise SetupError("parity needs a torch module, a dict of them or a diffusers pipeline, with weights")
        self._device = weights[0].device
        self._weight_dtypes = {dtype_name(weight.dtype) for weight in weights}

    def setup(self) -> Setup:
        settings = {"allow_tf32": torch.get_float32_matmul_precision() != "highest"}
        return describe_setup(self._modules, self._configs, settings, str(self._device))

    def dtype(self, trace: Trace | None = None) -> str:
        """The least precise dtype in use. Autocast counts if it is on now, or shows in the outputs of a trace."""
        dtypes = set(self._weight_dtypes)
        if trace:
            for model_pass in trace.passes:
                dtypes.update(output.dtype for output in model_pass.outputs)
        if torch.is_autocast_enabled(self._device.type):
            dtypes.add(dtype_name(torch.get_autocast_dtype(self._device.type)))
        return max(dtypes, key=coarsest_epsilon)

    def target(self, trace: Trace) -> str:
        return f"{self._device}/{self.dtype(trace)}"

    @contextmanager
    def watch(self, options: RunOptions) -> Iterator[Trace]:
        """Watch the block's calls of the model, and its random draws."""
        watcher = Watcher(passes_are_steps=True)
        watcher.attach(self._modules)

        def show_draws_to_watcher(call: OpCall) -> object:
            result = call.run()
            if call.is_draw and isinstance(result, torch.Tensor):
                with plain_torch():
                    result.copy_(watcher.on_draw(0, result))
            return result

        with watcher.watch(options) as trace, watcher.context(), Interceptor(show_draws_to_watcher):
            yield trace
        if not trace.passes:
            raise SetupError("the block called none of the model's modules; call the model inside the block")
