"""A target is a device and a dtype. With a model loaded on it, it records requests or checks a recording."""

import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from omni_core import GenerationError, InvalidRequestError, Probe, SetupError
from omni_core.sdk import loaded_weight_files
from omni_io import shareable_fast_paths
from omni_parity import prompt_sets
from omni_parity.budget import Budget, require_measures
from omni_parity.capture.driver import Driver, Job, Run
from omni_parity.capture.meter import Forecast, forecast_check
from omni_parity.capture.options import RunOptions
from omni_parity.capture.recorder import Recorder
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.requests import recorded_case
from omni_parity.capture.stored.setup import Setup, describe_engine
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.stored.weight_hashes import hash_stored_weights
from omni_parity.cases import BUILT_IN_KINDS, CHAT, USUAL_NUM_EXAMINED, Case
from omni_parity.compare.budgets import declared_changes, hold_to_budget
from omni_parity.compare.causes import Evidence
from omni_parity.compare.measures.outputs import output_gap
from omni_parity.compare.procedure import check_case
from omni_parity.compare.runs import CaseRuns, Replay
from omni_parity.compare.setup.differences import compare_setups
from omni_parity.compare.setup.loaded_weights import with_candidate_names
from omni_parity.compare.whole_set import check_set
from omni_parity.local_paths import recorded_location, without_folders
from omni_parity.ops.checks.allowance import LEAST_SECONDS
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.ops.checks.findings import Finding
from omni_parity.report.reproducer import BackendSetup, write_reproducer
from omni_parity.report.schema import CaseReport, Cost, Report
from omni_parity.report.summary import report_on

_DEFAULT_MAX_TOKENS = 32
_INPUT_ROUNDING = 2**-15  # of two kernels for the same quantised weights, one may round its inputs to 16 bits
_LARGEST_BATCH = 32  # of cases; this bounds the memory of a large set


class Target:
    """An engine with the watcher attached."""

    def __init__(self, model: str, probes: Sequence[Probe] = (), name_suffix: str = "", **settings: Any) -> None:
        """Load a model. `name_suffix` has the target's own settings, for reports. The keywords are those of `Omni`."""
        self._model = str(model)
        self._given_settings = settings
        self._driver = Driver(model, probes, settings)
        self.watcher = self._driver.watcher
        self.omni = self._driver.omni
        self.all_fields = self._driver.all_fields
        self.device_index = self._driver.device_index

        engine = self.omni.engine
        self.kind = engine.kind
        self.dtype: str = engine.settings.dtype
        _, colon, device_index = engine.settings.platform.partition(":")
        self.name = f"{engine.platform.name}{colon}{device_index}/{self.dtype}{without_folders(name_suffix)}"
        self.batch_size = min(engine.limits.max_num_seqs, _LARGEST_BATCH)
        self.is_bit_exact = False  # whether it is, and the recording that it checks is too
        self._recorder = Recorder(self._driver, self.name)
        self._plain_costs: list[Cost] = []  # of the runs of the first case that had no hooks
        self._fast_paths: dict[str, str] | None = None  # of the latest run as deployed
        self._is_first_case = False
        self._forecast: Forecast | None = None  # for the next run
        self._loaded_setup = describe_engine(engine, self.watcher.modules, self.watcher.weights, self.device_index)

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
        self._driver.close()

    # As the reference

    def record(self, cases: Sequence[Case | tuple], budget: float, num_examined: int = USUAL_NUM_EXAMINED) -> Recording:
        """Run each case, and keep at most `budget` bytes of tensors in all."""
        valid = self.validated_set(cases)
        setup = self._setup  # now, while the files are still those that were loaded
        traces = self._recorder.record_set(valid, budget, num_examined, self.batch_size)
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
            token_texts=self._recorder.spell_tokens(traces),
        )

    def record_case(self, case: Case, options: RunOptions) -> Trace:
        """Run a case, and return a trace from which `replay` can run it again."""
        return self._recorder.record_case(case, options)

    def _run_another_seed(self, recorded: Trace) -> tuple[Cost, float | None]:
        """What a run costs with no instrument, and how far another seed takes the output, where a seed matters."""
        seed = recorded.request.get("seed")
        has_noise = isinstance(seed, int) and self.kind.name != CHAT
        changed_fields: dict[str, object] = {"seed": seed ^ 1} if has_noise and seed is not None else {}
        [run] = self._run([Replay(recorded, None, changed_fields)], "as deployed")
        if not has_noise or run.trace.failure:
            return run.cost, None
        return run.cost, output_gap(self.kind.name, recorded, run.trace) or None

    def validated_set(self, cases: Sequence[Case | tuple]) -> list[Case]:
        """The cases, with those of any built-in set of prompts in its place. Raise if one would be refused."""
        valid = []
        for given in (Case(*each) for each in cases):
            for case in prompt_sets.expand(given, self.omni.engine, self.validated) if given.prompt_set else [given]:
                try:
                    valid.append(self.validated(case))
                except InvalidRequestError as error:
                    if case.id is None:
                        raise
                    raise InvalidRequestError(f"{case.id}: {error}") from None
        return valid

    def validated(self, case: Case) -> Case:
        """Fit the flags, which all kinds share, to this model's kind of request. Raise if it would be refused."""
        fields = dict(case.fields)
        if self.kind.name == CHAT and "max_tokens" not in case.given_fields():
            fields["max_tokens"] = _DEFAULT_MAX_TOKENS
        # `--steps` is short for `--num-inference-steps`, but a plugin's request may have a field of just that name.
        known = self.omni.engine.request_type.model_fields
        if "num_inference_steps" in fields and "num_inference_steps" not in known and "steps" in known:
            fields["steps"] = fields.pop("num_inference_steps")
        is_media = str(case.text()).startswith("data:application/octet-stream;base64,")
        if is_media and self.kind.name in BUILT_IN_KINDS:
            raise InvalidRequestError("it is a picture or a recording, and this model's input is a text")
        self.omni.engine.validate([case.input], **fields)
        return case._replace(fields=fields)

    # As the candidate

    def check(
        self,
        recording: Recording,
        reproducer_folder: Path | None = None,
        budget: Budget | None = None,
        num_examined: int = USUAL_NUM_EXAMINED,
    ) -> Report:
        """Check every case of a recording. If a folder is given, write a script there for each faulty op.

        `budget` is how far the candidate may be from the reference. A declared lossy change has a usual one.
        """
        if recording.kind != self.kind.name:
            raise SetupError(
                f"the recording is for another model, {without_folders(recording.model)}: its kind is "
                f"{recording.kind}, and this model's is {self.kind.name}"
            )
        require_measures(budget or {}, self.kind.name)
        started = time.perf_counter()
        setup = compare_setups(recording, self._setup, self.dtype, not self.transfer_fault)
        self._forecast = partial(forecast_check, len(recording.cases), num_examined)
        self._plain_costs = []
        is_reference_bit_exact = bool(recording.setup.facts.get("setting.bit_exact"))
        self.is_bit_exact = is_reference_bit_exact and self.omni.engine.reference_context() is not None
        precisions = {recording.setup.input_precision, self._setup.input_precision}
        least_jitter = _INPUT_ROUNDING if len(precisions - {None}) == 2 else 0
        faulty_ops: dict[str, Finding] = {}

        def examine(reference: Trace, batched: Trace | None) -> CaseReport:
            self._is_first_case = reference is recording.cases[0]
            runs = CaseRuns(with_candidate_names(reference, setup.differences), recording, self, least_jitter)
            evidence = Evidence(list(setup.differences))
            report = check_case(runs, evidence, batched)
            self._is_first_case = False
            for finding in evidence.faulty_ops:
                faulty_ops.setdefault(finding.op, finding)
            return report

        cases = check_set(self, recording, num_examined, examine)
        held = hold_to_budget(cases, self.kind.name, budget or {}, declared_changes(setup.differences))
        for case in cases:
            setup.amend(case)
            case.notes += self.watcher.backend.remarks
        if reproducer_folder:
            for finding in faulty_ops.values():
                self._add_reproducer(finding, reproducer_folder, cases)

        report = report_on(recording, cases, self.name, self._setup.identity(), self.dtype, held)
        report.candidate_model = without_folders(self._model)
        report.seconds = time.perf_counter() - started
        # The quickest run has no warm-up in it.
        report.candidate_cost = min(self._plain_costs, key=lambda cost: cost.seconds, default=None)
        report.candidate_fast_paths = self._fast_paths
        return report

    @property
    def transfer_fault(self) -> str | None:
        """What goes wrong, if no values can be copied to the device and back unchanged."""
        return self.watcher.backend.transfer_fault

    @property
    def host_seconds(self) -> float:
        """How long the host may spend on faulty ops in one run."""
        return max([LEAST_SECONDS, *(3 * cost.seconds for cost in self._plain_costs)])

    def new_bit_check(self) -> BitCheck:
        """A check of each op's bits, for a target that is bit-exact."""
        return self._driver.new_bit_check()

    def spell(self, ids: list[int]) -> str:
        """The text of a language model's tokens."""
        return self.omni.engine.detokenize(ids)

    def replay(self, recorded: Trace, label: str, options: RunOptions | None, **changed_fields: object) -> Trace:
        """Run a recorded request. With no options, nothing watches it. A failure of the model is left in the trace."""
        [run] = self._run([Replay(recorded, options, changed_fields)], label)
        is_plain = options is None or options == RunOptions(options.budget)
        if is_plain and self._is_first_case and not run.trace.failure:
            self._plain_costs.append(run.cost)
        return run.trace

    def time(self, recorded: Trace) -> float:
        """The seconds of a run as deployed. It is the quicker of two, as the first may warm up."""
        return min(self._run([Replay(recorded, None, {})], "timing")[0].cost.seconds for _ in range(2))

    def replay_together(self, replays: Sequence[Replay], label: str) -> list[Trace]:
        """Run recorded requests in one call, so that they share batches. No module or op can be watched."""
        return [run.trace for run in self._run(replays, label)]

    def _run(self, replays: Sequence[Replay], label: str) -> list[Run]:
        jobs = []
        for recorded, options, changed_fields in replays:
            # Unless it is told to, a reply must not take its prompt from an earlier run's cache.
            fresh = {"cache_salt": uuid4().hex} if self.kind.name == CHAT else {}
            jobs.append(Job(recorded_case(recorded, {**fresh, **changed_fields}), options))
        forecast, self._forecast = self._forecast, None
        runs = self._driver.run(jobs, f"{self.name}, {label}", forecast)
        for job, (_, result, _) in zip(jobs, runs, strict=True):
            if result.error and not isinstance(result.error, GenerationError):
                raise result.error
            if job.options is None and not result.error:
                self._fast_paths = shareable_fast_paths(result.fast_paths)
        return runs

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
