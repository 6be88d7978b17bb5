"""Parity for a script that does not use the runtime: `record`, `check` and `assert_parity` wrap a block of its code.

The block runs only once. So a check is one run that is forced along the recording, with no proof and no reproducer.
Each call of the model also runs with no instrument attached, and the verdict rests on that output too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from omni_core import SetupError
from omni_core.sdk import autocast_dtype
from omni_io import check_writable, write_text_file
from omni_parity.budget import parse_budget
from omni_parity.capture import compiled
from omni_parity.capture.meter import warn_if_over_budget
from omni_parity.capture.options import Inspection, RunOptions, sample_passes
from omni_parity.capture.stored.recording import SCRIPT_KIND, Recording, load, save
from omni_parity.capture.stored.setup import Setup, describe_setup
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.stored.weight_sketches import sketch_rounded_weights
from omni_parity.capture.watched_run import WatchedRun
from omni_parity.capture.watcher import Watcher
from omni_parity.compare.budgets import hold_calls_to_budget
from omni_parity.compare.runs import SPARE_BYTES
from omni_parity.compare.script_check import judge_script
from omni_parity.compare.setup.differences import compare_setups
from omni_parity.ops.backend import on_host, overwrite, unwatched
from omni_parity.ops.intercept import Watch
from omni_parity.ops.jitter import HALF_DTYPES, Jitter, coarsest_epsilon
from omni_parity.ops.op_call import OpCall, dtype_name
from omni_parity.report.ci import as_junit, as_markdown
from omni_parity.report.html import as_html
from omni_parity.report.schema import PASSING, Report
from omni_parity.report.summary import report_on
from omni_parity.report.text import as_text

_EFFORT = 16  # a block cannot be run again for a closer look, so its samples of large ops are larger


class ScriptReport(dict[str, Any]):
    """The report's JSON as a dict, which is filled in when the block ends. It prints as the command's text."""

    def __str__(self) -> str:
        if not self:
            return "the block has not ended"
        return as_text(Report.model_validate(self))

    @property
    def has_passed(self) -> bool:
        return self["verdict"] in PASSING

    def save_html(self, path: str | PathLike[str]) -> None:
        write_text_file(path, as_html(Report.model_validate(self)))

    def save_junit(self, path: str | PathLike[str]) -> None:
        write_text_file(path, as_junit(Report.model_validate(self)))

    def save_markdown(self, path: str | PathLike[str]) -> None:
        write_text_file(path, as_markdown(Report.model_validate(self)))


@contextmanager
def record(path: str | PathLike[str], model: object, *, max_bytes: int = 200_000_000) -> Iterator[None]:
    """Record what the block does with a torch module, a dict of them, or a diffusers pipeline."""
    check_writable(Path(path))
    watched = _WatchedModel(model)
    setup = watched.setup(HALF_DTYPES)
    with watched.watch(RunOptions(max_bytes, record_passes=True)) as run:
        yield
    trace = run.trace
    warn_if_over_budget(trace.store.bytes_offered, max_bytes, "max_bytes={}_000_000")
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
def check(path: str | PathLike[str], model: object, *, budget: str | None = None) -> Iterator[ScriptReport]:
    """Check the block against a recording. Inside the block, the model's calls return the recorded outputs.

    `budget` limits the calls together, as in "error=0.01,cosine=0.999". Calls that give logits have `kl` and
    `top_token` too.
    """
    limits = parse_budget(budget)
    recording = load(Path(path))
    watched = _WatchedModel(model)
    if recording.kind != SCRIPT_KIND:
        raise SetupError(f"{path} was made by `omni parity record`; check it with `omni parity check`")
    [reference] = recording.cases
    recorded_casts = [dtype for dtype in HALF_DTYPES if dtype_name(dtype) == recording.dtype]
    own_setup = watched.setup(recorded_casts)
    setup = compare_setups(recording, own_setup, watched.dtype(), not watched.backend.transfer_fault)

    jitter = Jitter(recording.dtype, watched.dtype())
    inspection = Inspection(sample_passes(reference), jitter, effort=_EFFORT, runs_as_deployed=True)
    inspection.has_regions = watched.has_regions()
    max_bytes = 3 * Path(path).stat().st_size + SPARE_BYTES
    script_report = ScriptReport()
    with watched.watch(RunOptions(max_bytes, reference, record_passes=True, inspection=inspection)) as run:
        yield script_report

    trace = run.trace
    epsilon = coarsest_epsilon(recording.dtype, watched.dtype(trace))  # the block may have turned autocast on
    case = judge_script(reference, run, inspection, setup.differences, epsilon, watched.backend)
    held = hold_calls_to_budget(case, limits)
    setup.amend(case)
    report = report_on(recording, [case], watched.target(trace), own_setup.identity(), watched.dtype(trace), held)
    script_report.update(report.model_dump())


@contextmanager
def assert_parity(path: str | PathLike[str], model: object, *, budget: str | None = None) -> Iterator[ScriptReport]:
    """Do as `check` does, and then raise `AssertionError` unless the verdict is `identical` or `rounding`."""
    with check(path, model, budget=budget) as report:
        yield report
    if not report.has_passed:
        raise AssertionError(str(report))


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
        self._watcher = Watcher(passes_are_steps=True)
        self._watcher.attach(self._modules)
        self.backend = self._watcher.backend
        if not self._watcher.weights.sketches and not self._watcher.weights.forms:
            raise SetupError("parity needs a torch module, a dict of them or a diffusers pipeline, with weights")
        self._device = weights[0].device if weights else torch.device("cpu")  # torch.ao leaves no parameters
        self._weight_dtypes = {dtype_name(weight.dtype) for weight in weights if weight.itemsize > 1} or {"float32"}

    def has_regions(self) -> bool:
        return bool(compiled.region_names(self._modules))

    def setup(self, casts: Sequence[torch.dtype]) -> Setup:
        """`casts` are the dtypes in which the other side may have the weights."""
        settings = {"allow_tf32": torch.get_float32_matmul_precision() != "highest"}
        setup = describe_setup(self._modules, self._watcher.weights, self._configs, settings, str(self._device))
        if not self.backend.transfer_fault:
            with self.backend.in_use():
                setup.rounded_weights = sketch_rounded_weights(self._modules, casts)
        return setup

    def dtype(self, trace: Trace | None = None) -> str:
        """The least precise dtype in use. Autocast counts if it is on now, or shows in the outputs of a trace."""
        dtypes = set(self._weight_dtypes)
        if trace:
            for model_pass in trace.passes:
                dtypes.update(output.dtype for output in model_pass.outputs)
        autocast = autocast_dtype(self._device.type)
        if autocast:
            dtypes.add(dtype_name(autocast))
        return max(dtypes, key=coarsest_epsilon)

    def target(self, trace: Trace) -> str:
        return f"{self._device}/{self.dtype(trace)}"

    @contextmanager
    def watch(self, options: RunOptions) -> Iterator[WatchedRun]:
        """Watch the block's calls of the model, and its random draws."""
        with self._watcher.watch(options) as run, self._watcher.context(), Watch(partial(self._on_op, run)):
            yield run
        if not run.trace.passes:
            raise SetupError("the block called none of the model's modules; call the model inside the block")

    def _on_op(self, run: WatchedRun, call: OpCall) -> object:
        result = call.run()
        if not run.is_in_pass and call.computes and compiled.num_compiled_callers():
            run.has_unknown_compiled_caller = True
        if not (call.is_draw and isinstance(result, torch.Tensor)):
            return result
        with unwatched():
            noise = self._watcher.on_draw(0, result)
            return result if noise is result else overwrite(result, on_host(noise))
