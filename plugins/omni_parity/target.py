"""A target is a device and a dtype. With a model loaded on it, it records requests or checks a recording."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import uuid4

from omni_core import GenerationError, Omni, Probe, Progress, Result, SetupError
from omni_core.sdk import current_ranks, describe, loaded_weight_files, local_ranks, progress_bar
from omni_io import shareable_fast_paths
from omni_parity.budget import Budget, require_measures
from omni_parity.capture.meter import Meter, forecast_check, forecast_recording, warn_if_over_budget
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.requests import recorded_case, store_output, store_request
from omni_parity.capture.stored.setup import Setup, describe_setup, read_config_files
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.stored.weight_hashes import hash_stored_weights
from omni_parity.capture.watcher import Watcher
from omni_parity.cases import CHAT, Case
from omni_parity.compare.causes import Evidence
from omni_parity.compare.measures.outputs import output_gap
from omni_parity.compare.procedure import check_case
from omni_parity.compare.runs import CaseRuns
from omni_parity.compare.setup.differences import compare_setups
from omni_parity.compare.setup.loaded_weights import with_candidate_names
from omni_parity.local_paths import recorded_location, without_folders
from omni_parity.ops.checks.allowance import LEAST_SECONDS
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.ops.checks.findings import Finding
from omni_parity.ranks import gather_findings, ranks_in, share_run
from omni_parity.report.reproducer import BackendSetup, write_reproducer
from omni_parity.report.schema import CaseReport, Cost, Report, summarise
from omni_parity.report.summary import summarise_cases

_DEFAULT_MAX_TOKENS = 32


class _Run(NamedTuple):
    trace: Trace
    result: Result
    cost: Cost


class Target:
    """An engine with the watcher attached. It runs one request at a time."""

    def __init__(self, model: str, probes: Sequence[Probe] = (), name_suffix: str = "", **settings: Any) -> None:
        """Load a model. `name_suffix` has the target's own settings, for reports. The keywords are those of `Omni`."""
        self._model = str(model)
        self._given_settings = settings
        self.watcher = Watcher()
        with ExitStack() as cleanup:
            num_ranks = ranks_in(settings)
            if num_ranks > current_ranks().count:
                cleanup.enter_context(local_ranks(num_ranks, partial(_follow, model, probes, settings)))
            self.omni = Omni(model, probes=[*probes, self.watcher], **{"max_num_seqs": 1, **settings})
            self._end_followers = cleanup.pop_all().close

        engine = self.omni.engine
        self.kind = engine.kind
        self.dtype: str = engine.settings.dtype
        _, colon, device_index = engine.settings.platform.partition(":")
        self.device_index = int(device_index or 0)
        self.name = f"{engine.platform.name}{colon}{device_index}/{self.dtype}{without_folders(name_suffix)}"
        self._plain_costs: list[Cost] = []  # of the runs of the first case that had no hooks
        self._fast_paths: dict[str, str] | None = None  # of the latest run as deployed
        self._is_first_case = False
        self._is_reference_bit_exact = False
        self._forecast: Callable[[float, float], None] | None = None  # for the next run
        self._loaded_setup = describe_setup(
            self.watcher.modules,
            self.watcher.weights,
            configs=read_config_files(engine.model, engine.family.config_files),
            settings=engine.settings.affecting_numbers(),
            device=engine.platform.discover()[self.device_index],
            transforms=engine.transforms,
        )

    @cached_property
    def _setup(self) -> Setup:
        """The setup with the stored weights. Those take a while to read, and a sweep does without them."""
        engine = self.omni.engine
        configs = {name: getattr(module, "config", None) for name, module in self.watcher.modules.items()}
        files = loaded_weight_files(engine.model, engine.settings, configs)
        return self._loaded_setup.model_copy(update={"stored_weights": hash_stored_weights(files)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.omni.close()
        self._end_followers()

    # As the reference

    def record(self, cases: Sequence[Case], budget: float) -> Recording:
        """Run each case, and keep at most `budget` bytes of tensors in all."""
        cases = [self.validated(case) for case in cases]
        setup = self._setup  # now, while the files are still those that were loaded
        if current_ranks().count > 1:  # a denoiser's first call is made twice, to try splitting it
            self._run(cases[0], f"{self.name}, warming up", None)
        self._forecast = lambda *figures: forecast_recording(self.watcher.trace.store, len(cases), budget, *figures)
        traces = [self.record_case(case, RunOptions(budget / len(cases), record_passes=True)) for case in cases]
        warn_if_over_budget(max(trace.store.bytes_offered for trace in traces) * len(traces), budget)
        cost, two_seeds_error = self._run_another_seed(traces[0])
        return Recording(
            kind=self.kind.name,
            model=recorded_location(self._model),
            target=self.name,
            dtype=self.dtype,
            setup=setup,
            cases=traces,
            cost=cost,
            two_seeds_error=two_seeds_error,
            fast_paths=self._fast_paths,
        )

    def _run_another_seed(self, recorded: Trace) -> tuple[Cost, float | None]:
        """What a run costs with no instrument, and how far another seed takes the output, where a seed matters."""
        seed = recorded.request.get("seed")
        has_noise = isinstance(seed, int) and self.kind.name != CHAT
        changed_fields: dict[str, object] = {"seed": seed ^ 1} if has_noise and seed is not None else {}
        run = self._run(recorded_case(recorded, changed_fields), f"{self.name}, as deployed", None)
        if not has_noise or run.trace.failure:
            return run.cost, None
        return run.cost, output_gap(self.kind.name, recorded, run.trace) or None

    def validated(self, case: Case | tuple) -> Case:
        """Fit the flags, which all kinds share, to this model's kind of request. Raise if it would be refused."""
        item, fields = case[0], dict(case[1])
        if self.kind.name == CHAT:
            fields.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        # `--steps` is short for `--num-inference-steps`, but a plugin's request may have a field of just that name.
        known = self.omni.engine.request_type.model_fields
        if "num_inference_steps" in fields and "num_inference_steps" not in known and "steps" in known:
            fields["steps"] = fields.pop("num_inference_steps")
        self.omni.engine.validate([item], **fields)
        return Case(item, fields)

    def record_case(self, case: Case, options: RunOptions) -> Trace:
        """Run a case, and return a trace from which `replay` can run it again."""
        trace, result, _ = self._run(case, self.name, options)
        if result.error:
            raise result.error
        if len(result.outputs) > 1:
            raise SetupError("parity compares one output at a time; give several seeds in place of n")
        assert result.request is not None
        store_request(trace, self.kind.name, case, result.request)
        return trace

    # As the candidate

    def check(
        self, recording: Recording, reproducer_folder: Path | None = None, budget: Budget | None = None
    ) -> Report:
        """Check every case of a recording. If a folder is given, write a script there for each faulty op.

        `budget` is how far the candidate may be from the reference. A declared lossy change has a usual one.
        """
        budget = budget or {}
        recorded_model = without_folders(recording.model)
        if recording.kind != self.kind.name:
            raise SetupError(
                f"the recording is for another model, {recorded_model}: its kind is {recording.kind}, "
                f"and this model's is {self.kind.name}"
            )
        require_measures(budget, self.kind.name)
        started = time.perf_counter()
        setup = compare_setups(recording, self._setup, self.dtype, not self.transfer_fault)
        self._forecast = partial(forecast_check, len(recording.cases))
        self._plain_costs = []
        self._is_reference_bit_exact = bool(recording.setup.facts.get("setting.bit_exact"))

        reports = []
        faulty_ops: dict[str, Finding] = {}
        for reference in recording.cases:
            self._is_first_case = reference is recording.cases[0]
            runs = CaseRuns(with_candidate_names(reference, setup.differences), recording.dtype, self)
            evidence = Evidence(list(setup.differences))
            reports.append(check_case(runs, evidence, budget))
            for finding in evidence.faulty_ops:
                faulty_ops.setdefault(finding.op, finding)
        for number, report in enumerate(reports, start=1):
            report.number = number
            setup.amend(report)
            report.notes += self.watcher.backend.remarks
            if report.output.relative_error is not None:
                report.output.two_seeds_error = recording.two_seeds_error
        if reproducer_folder:
            for finding in faulty_ops.values():
                self._add_reproducer(finding, reproducer_folder, reports)

        reference_name = without_folders(recording.target)
        whole = summarise(
            reports, kind=recording.kind, model=recorded_model, reference=reference_name, candidate=self.name
        )
        whole.summary = summarise_cases(reports, recording.setup.facts, self._setup.facts)
        whole.candidate_model = without_folders(self._model)
        whole.seconds = time.perf_counter() - started
        whole.reference_cost = recording.cost
        # The quickest run has no warm-up in it.
        whole.candidate_cost = min(self._plain_costs, key=lambda cost: cost.seconds, default=None)
        whole.reference_fast_paths = recording.fast_paths
        whole.candidate_fast_paths = self._fast_paths
        return whole

    @property
    def transfer_fault(self) -> str | None:
        """What goes wrong, if no values can be copied to the device and back unchanged."""
        return self.watcher.backend.transfer_fault

    @property
    def host_seconds(self) -> float:
        """How long the host may spend on faulty ops in one run."""
        return max([LEAST_SECONDS, *(3 * cost.seconds for cost in self._plain_costs)])

    def new_bit_check(self) -> BitCheck | None:
        """A check of each op's bits, if this target and the recording are both bit-exact."""
        engine = self.omni.engine
        if not self._is_reference_bit_exact or engine.reference_context() is None:
            return None
        return BitCheck(lambda: engine.reference_context() or nullcontext())

    def replay(self, recorded: Trace, label: str, options: RunOptions | None, **changed_fields: object) -> Trace:
        """Run a recorded request. With no options, nothing watches it. A failure of the model is left in the trace."""
        run = self._run(recorded_case(recorded, changed_fields), f"{self.name}, {label}", options)
        error = run.result.error
        if error and not isinstance(error, GenerationError):
            raise error
        is_plain = options is None or options == RunOptions(options.budget)
        if is_plain and self._is_first_case and not error:
            self._plain_costs.append(run.cost)
        return run.trace

    def _add_reproducer(self, finding: Finding, folder: Path, reports: list[CaseReport]) -> None:
        setup = BackendSetup(self.omni.engine.platform, self.device_index, self._given_settings)
        with self.watcher.backend.in_use():
            reproducer = write_reproducer(finding, folder, setup)
        if reproducer is None:
            return
        for report in reports:
            for cause in report.causes:
                if cause.op == finding.op and cause.calls:
                    cause.reproducer = str(reproducer.script)
                    cause.reproduces = reproducer.reproduces
                    cause.reproducer_error = reproducer.error

    def _run(self, case: Case, label: str, options: RunOptions | None) -> _Run:
        """Run a case under the options or, with none, with nothing watching."""
        if current_ranks().count > 1:
            shared = replace(options, bit_check=None) if options else None
            share_run((case, shared, bool(options and options.bit_check)))
        return self._run_on_this_rank(case, label, options)

    def follow(self) -> None:
        """As a rank other than the first, make each run that the leader makes, until the process is ended."""
        while True:
            case, options, checks_bits = share_run()
            if options and checks_bits:
                self._is_reference_bit_exact = True
                options = replace(options, bit_check=self.new_bit_check())
            self._run_on_this_rank(case, None, options)

    def _run_on_this_rank(self, case: Case, label: str | None, options: RunOptions | None) -> _Run:
        meter = Meter(self.omni.engine.platform, self.device_index, self._forecast)
        self._forecast = None
        fields = case.fields
        is_recorded = options is not None and options.record_passes
        if self.kind.name == CHAT and not is_recorded:  # it must not take the prompt from an earlier run's cache
            fields = {**fields, "cache_salt": uuid4().hex}
        bar = progress_bar(label) if label else nullcontext(lambda event: None)
        with self.watcher.watch(options) if options else nullcontext(), bar as draw_progress:

            def on_progress(event: Progress) -> None:
                draw_progress(event)
                meter.on_progress(event)

            [result] = self.omni.generate([case.input], on_error="return", on_progress=on_progress, **fields)
            trace = self.watcher.trace if options else Trace()
        cost = meter.cost()
        gather_findings(options)
        if result.error:
            trace.failure = describe(result.error)
        else:
            store_output(trace, self.kind, result.outputs[0])
            if options is None:
                self._fast_paths = shareable_fast_paths(result.fast_paths)
        return _Run(trace, result, cost)


def _follow(model: str, probes: Sequence[Probe], settings: dict[str, Any]) -> None:
    Target(model, probes, **settings).follow()
