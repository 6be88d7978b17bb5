"""A target is a device and a dtype. With a model loaded on it, it records requests or checks a recording."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from omni_core import GenerationError, Omni, Probe, Result, SetupError
from omni_core.sdk import describe, progress_bar
from omni_parity.capture.options import RunOptions
from omni_parity.capture.recording import Recording
from omni_parity.capture.requests import recorded_case, store_output, store_request
from omni_parity.capture.setup import describe_setup, read_config_files
from omni_parity.capture.trace import Trace
from omni_parity.capture.watcher import Watcher
from omni_parity.cases import CHAT, Case
from omni_parity.compare.procedure import CaseCheck
from omni_parity.compare.setups import compare_setups
from omni_parity.ops.findings import Finding
from omni_parity.ops.jitter import coarsest_epsilon
from omni_parity.report.reproducer import write_reproducer
from omni_parity.report.schema import CaseReport, Report, summarise

_DEFAULT_MAX_TOKENS = 32


class Target:
    """An engine with the watcher attached. It runs one request at a time."""

    def __init__(self, model: str, probes: Sequence[Probe] = (), **settings: Any) -> None:
        """Load a model. The keywords are those of `Omni`."""
        self._model = model
        self._given_settings = settings
        self.watcher = Watcher()
        self.omni = Omni(model, probes=[*probes, self.watcher], **{"max_num_seqs": 1, **settings})

        engine = self.omni.engine
        self.kind = engine.kind
        self.dtype: str = engine.settings.dtype
        _, colon, device_index = engine.settings.platform.partition(":")
        self.name = f"{engine.platform.name}{colon}{device_index}/{self.dtype}"
        self._setup = describe_setup(
            self.watcher.modules,
            configs=read_config_files(engine.model, engine.family.config_files),
            settings=engine.settings.affecting_numbers(),
            device=engine.platform.discover()[int(device_index or 0)],
            transforms=engine.transforms,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.omni.close()

    # As the reference

    def record(self, cases: Sequence[Case], budget: float) -> Recording:
        """Run each case, and keep at most `budget` bytes of tensors in all."""
        cases = [Case(item, self._adapt_fields(fields)) for item, fields in cases]
        for case in cases:
            self.omni.engine.validate([case.input], **case.fields)
        traces = [self._record_case(case, budget / len(cases)) for case in cases]

        model = self._model
        if Path(model).is_dir():
            model = str(Path(model).resolve())
        return Recording(
            kind=self.kind.name, model=model, target=self.name, dtype=self.dtype, setup=self._setup, cases=traces
        )

    def _adapt_fields(self, given: dict[str, object]) -> dict[str, object]:
        """Fit the flags, which all kinds share, to this model's kind of request."""
        fields = dict(given)
        if self.kind.name == CHAT:
            fields.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        # `--steps` is short for `--num-inference-steps`, but a plugin's request may have a field of just that name.
        known = self.omni.engine.request_type.model_fields
        if "num_inference_steps" in fields and "num_inference_steps" not in known and "steps" in known:
            fields["steps"] = fields.pop("num_inference_steps")
        return fields

    def _record_case(self, case: Case, budget: float) -> Trace:
        trace, result = self._run(case, self.name, RunOptions(budget, record_passes=True))
        if result.error:
            raise result.error
        if len(result.outputs) > 1:
            raise SetupError("parity compares one output at a time; give several seeds in place of n")
        assert result.request is not None
        store_request(trace, self.kind.name, case, result.request)
        return trace

    # As the candidate

    def check(self, recording: Recording, reproducer_folder: Path | None = None) -> Report:
        """Check every case of a recording. If a folder is given, write a script there for each faulty op."""
        if recording.kind != self.kind.name:
            raise SetupError(
                f"the recording is for another model, {recording.model}: its kind is {recording.kind}, "
                f"and this model's is {self.kind.name}"
            )
        epsilon = coarsest_epsilon(recording.dtype, self.dtype)
        setup = compare_setups(recording.setup, self._setup, epsilon, recording.model)

        reports = []
        faulty_ops: dict[str, Finding] = {}
        for reference in recording.cases:
            check = CaseCheck(reference, recording.dtype, self, setup)
            reports.append(check.run())
            for finding in check.faulty_ops:
                faulty_ops.setdefault(finding.op, finding)
        if reproducer_folder:
            for finding in faulty_ops.values():
                self._add_reproducer(finding, reproducer_folder, reports)
        return summarise(
            reports, kind=recording.kind, model=recording.model, reference=recording.target, candidate=self.name
        )

    def replay(self, recorded: Trace, label: str, options: RunOptions, changed_fields: dict[str, object]) -> Trace:
        """Run a recorded request. If the model fails, the trace says so; any other error is raised."""
        trace, result = self._run(recorded_case(recorded, changed_fields), f"{self.name}, {label}", options)
        if result.error and not isinstance(result.error, GenerationError):
            raise result.error
        return trace

    def _add_reproducer(self, finding: Finding, folder: Path, reports: list[CaseReport]) -> None:
        torch_extension = self.omni.engine.platform.torch_extension
        reproducer = write_reproducer(finding, folder, torch_extension, self._given_settings)
        if reproducer is None:
            return
        for report in reports:
            for cause in report.causes:
                if cause.op == finding.op and cause.gap_closed is not None:
                    cause.reproducer = str(reproducer.script)
                    cause.reproduces = reproducer.reproduces

    def _run(self, case: Case, label: str, options: RunOptions) -> tuple[Trace, Result]:
        with self.watcher.watch(options) as trace, progress_bar(label) as on_progress:
            [result] = self.omni.generate([case.input], on_error="return", on_progress=on_progress, **case.fields)
        if result.error:
            trace.failure = describe(result.error)
        else:
            store_output(trace, self.kind, result.outputs[0])
        return trace, result
