"""Parity for a script that does not use the runtime. Its block runs once, so there is no free run and no proof."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from omni_core import SetupError
from omni_core.sdk import check_writable
from omni_parity.capture import recording as _recording
from omni_parity.capture.recording import Recording, Setup
from omni_parity.capture.setup import compare_setups, describe_setup
from omni_parity.capture.trace import Trace
from omni_parity.capture.watcher import Plan, Watcher, sample_passes
from omni_parity.compare.causes import noise_cause, not_checked, op_cause, other_causes
from omni_parity.compare.deviations import compare_passes
from omni_parity.compare.procedure import module_map
from omni_parity.ops.audit import Auditor
from omni_parity.ops.jitter import Jitter, epsilon
from omni_parity.ops.op_call import DRAWS, Call, Interceptor, plain_torch
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text
from omni_parity.target import summarise


class Report(dict[str, Any]):
    """The report's JSON, filled in when the block ends. Printed, it is what the command prints."""

    def __str__(self) -> str:
        return as_text(self) if self else "the block has not ended"

    def save_html(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(as_html(self), encoding="utf-8")


class _Subject:
    def __init__(self, model: Any) -> None:
        parts = {"model": model} if isinstance(model, torch.nn.Module) else getattr(model, "components", model)
        self.modules = {name: part for name, part in dict(parts).items() if isinstance(part, torch.nn.Module)}
        weights = [
            weight for module in self.modules.values() for weight in module.parameters() if weight.is_floating_point()
        ]
        if not weights:
            raise SetupError("parity needs a torch module, a dict of them or a diffusers pipeline, with weights")
        self.name, self._device = type(model).__name__, weights[0].device
        self._dtypes = {str(weight.dtype).removeprefix("torch.") for weight in weights}
        self._configs = {name: part.config for name, part in dict(parts).items() if hasattr(part, "config")}

    def setup(self) -> Setup:
        facts = {"setting.allow_tf32": torch.get_float32_matmul_precision() != "highest", "device": str(self._device)}
        return describe_setup(self.modules, self._configs, facts)

    def dtype(self, trace: Trace | None = None) -> str:
        """The coarsest. Autocast shows only where it is on already, or in the outputs."""
        seen = {value.dtype for one in trace.passes for value in one.outputs} if trace else set()
        if torch.is_autocast_enabled(self._device.type):
            seen.add(str(torch.get_autocast_dtype(self._device.type)).removeprefix("torch."))
        return max(self._dtypes | seen, key=epsilon)

    def target(self, trace: Trace) -> str:
        return f"{self._device}/{self.dtype(trace)}"

    @contextmanager
    def watched(self, plan: Plan) -> Iterator[Trace]:
        watcher = Watcher(counts_passes=True)
        watcher.attach(self.modules)

        def on_op(call: Call) -> Any:
            result = call.run()
            if DRAWS.fullmatch(call.name) and isinstance(result, torch.Tensor):
                with plain_torch():
                    result.copy_(watcher.on_draw(0, result))
            return result

        with watcher.watching(plan) as trace, watcher.context(), Interceptor(on_op):
            yield trace
        if not trace.passes:
            raise SetupError("the block called none of the model's modules")


@contextmanager
def record(path: str | PathLike[str], model: Any, *, max_bytes: int = 200_000_000) -> Iterator[None]:
    """Record what the block does with a torch module, a dict of them, or a diffusers pipeline."""
    check_writable(Path(path))
    subject = _Subject(model)
    setup = subject.setup()
    with subject.watched(Plan(max_bytes, sketches=True)) as trace:
        yield
    names = {"model": subject.name, "target": subject.target(trace), "dtype": subject.dtype(trace)}
    _recording.save(Recording(kind="script", setup=setup, cases=[trace], **names), Path(path), max_bytes)


@contextmanager
def check(path: str | PathLike[str], model: Any) -> Iterator[Report]:
    """Check the block against a recording. Inside it, the model's calls return the recorded outputs."""
    recording, subject, report = _recording.load(Path(path)), _Subject(model), Report()
    if recording.kind != "script":
        raise SetupError(f"{path} was made by `omni parity record`; check it with `omni parity check`")
    [guide], auditor = recording.cases, Auditor()
    setup = compare_setups(recording.setup, subject.setup(), epsilon(recording.dtype, subject.dtype()), recording.model)
    budget = 2 * Path(path).stat().st_size + 2**24
    jitter, sampled = Jitter(recording.dtype, subject.dtype()), sample_passes(guide)
    plan = Plan(budget, guide, sketches=True, jitter=jitter, auditor=auditor, sampled=sampled)
    with subject.watched(plan) as trace:
        yield report
    eps = epsilon(recording.dtype, subject.dtype(trace))
    comparison, findings = compare_passes(guide, trace, plan, eps), list(auditor.findings.values())
    others, doubt = other_causes(comparison, auditor, setup, [])
    causes = [*filter(None, [noise_cause(guide, trace, eps)]), *map(op_cause, findings), *others]
    if [one.module for one in guide.passes] != [one.module for one in trace.passes]:
        doubt = (
            f"the block made other calls of the model: {len(trace.passes)}, where the recording has {len(guide.passes)}"
        )
    pairs = list(zip(guide.passes, trace.passes, strict=False))
    is_equal = all((ours.inputs, ours.outputs) == (theirs.inputs, theirs.outputs) for ours, theirs in pairs)
    case = {
        "verdict": "differs" if causes else "inconclusive" if doubt else "identical" if is_equal else "rounding",
        "causes": sorted(causes, key=lambda cause: cause["kind"] != "setup"),
        "gap": max((one.error for one in comparison.deviations), default=0.0),
        "map": module_map(comparison, findings),
        "notes": [doubt] if doubt else [],
        "checked": {"ops": auditor.checked, "module_outputs": comparison.compared},
        "not_checked": ["a free run, as the block runs once", *not_checked(guide, comparison, auditor, len(sampled))],
        "setup": setup,
    }
    report.update(
        summarise([{"seed": None, "request": {}, "output": {}, "steps": [], **case}], recording, subject.target(trace))
    )


@contextmanager
def assert_parity(path: str | PathLike[str], model: Any) -> Iterator[Report]:
    """As `check`, and the block fails with the report unless the verdict is `identical` or `rounding`."""
    with check(path, model) as report:
        yield report
    if report["verdict"] not in ("identical", "rounding"):
        raise AssertionError(str(report))
