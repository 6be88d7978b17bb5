"""Runs cases on an engine that has the watcher attached, on each of its ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from omni_core import Omni, Probe, Progress, Result
from omni_core.sdk import current_ranks, describe, local_ranks, progress_bar
from omni_parity.capture.meter import Forecast, Meter
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.requests import store_output
from omni_parity.capture.stored.trace import Trace
from omni_parity.capture.watched_run import WatchedRun
from omni_parity.capture.watcher import Watcher
from omni_parity.cases import CHAT, Case
from omni_parity.ops.checks.bit_check import BitCheck
from omni_parity.ranks import gather_findings, ranks_in
from omni_parity.report.schema import Cost


class Job(NamedTuple):
    case: Case
    options: RunOptions | None  # with none, nothing watches it


class Run(NamedTuple):
    trace: Trace
    result: Result
    cost: Cost  # of its whole batch


class Driver:
    """A loaded model. The leader among its ranks is in this process, and the followers make the same runs."""

    def __init__(self, model: str, probes: Sequence[Probe], settings: dict[str, Any]) -> None:
        self.watcher = Watcher()
        with ExitStack() as cleanup:
            num_ranks = ranks_in(settings)
            if num_ranks > current_ranks().count:
                cleanup.enter_context(local_ranks(num_ranks, partial(_follow, model, probes, settings)))
            self.omni = cleanup.enter_context(Omni(model, probes=[*probes, self.watcher], **settings))
            self.close = cleanup.pop_all().close
        self.device_index = int(self.omni.engine.settings.platform.partition(":")[2] or 0)

    def new_bit_check(self) -> BitCheck:
        return BitCheck(lambda: self.omni.engine.reference_context() or nullcontext())

    def all_fields(self, case: Case) -> dict[str, object]:
        """A case as one input, for a call whose inputs share no fields."""
        text = case.text()
        return case.given_fields() | (self.omni.engine.fields_of(text) if text is not None else {})

    def run(self, jobs: Sequence[Job], label: str, forecast: Forecast | None = None) -> list[Run]:
        """Run the jobs in one call. If there are several, their options may neither hook modules nor look at ops."""
        if current_ranks().count > 1:
            shared = [Job(case, options and replace(options, bit_check=None)) for case, options in jobs]
            _share_jobs((shared, any(options and options.bit_check for _, options in jobs)))
        with progress_bar(label) as draw_progress:
            return self._run_on_this_rank(jobs, draw_progress, forecast)

    def follow(self) -> None:
        """As a rank other than the first, make each run that the leader makes, until the process is ended."""
        while True:
            jobs, checks_bits = _share_jobs()
            if checks_bits:
                jobs = [
                    Job(case, options and replace(options, bit_check=self.new_bit_check())) for case, options in jobs
                ]
            self._run_on_this_rank(jobs, lambda event: None)

    def _run_on_this_rank(
        self, jobs: Sequence[Job], draw_progress: Callable[[Progress], object], forecast: Forecast | None = None
    ) -> list[Run]:
        meter = Meter(self.omni.engine.platform, self.device_index, forecast)

        def on_progress(event: Progress) -> None:
            draw_progress(event)
            meter.on_progress(event)

        inputs, fields = self._call_for(jobs)
        with self._watching(jobs) as watched:
            results = self.omni.generate(inputs, on_error="return", on_progress=on_progress, **fields)
        cost = meter.cost()
        gather_findings(jobs[0].options)

        runs = []
        for index, result in enumerate(results):
            trace = watched[str(index)].finished_trace() if str(index) in watched else Trace()
            if result.error:
                trace.failure = describe(result.error)
            else:
                store_output(trace, self.omni.engine.kind, result.outputs[0])
            runs.append(Run(trace, result, cost))
        return runs

    def _call_for(self, jobs: Sequence[Job]) -> tuple[Sequence[object], dict[str, Any]]:
        """The inputs and the shared fields of a call. In a batch, each request's id is its index."""
        if len(jobs) == 1:
            return [jobs[0].case.input], jobs[0].case.fields
        return [{**self.all_fields(case), "request_id": str(index)} for index, (case, _) in enumerate(jobs)], {}

    @contextmanager
    def _watching(self, jobs: Sequence[Job]) -> Iterator[dict[str, WatchedRun]]:
        """Give the runs of the jobs that have options, by their index."""
        is_reply = self.omni.engine.kind.name == CHAT
        options = {str(index): replace(own, is_reply=is_reply) for index, (_, own) in enumerate(jobs) if own}
        if len(jobs) == 1 and options:
            with self.watcher.watch(options["0"]) as run:
                yield {"0": run}
        else:
            with self.watcher.watch_batch(options) as runs:
                yield runs


def _share_jobs(jobs: tuple[list[Job], bool] | None = None) -> tuple[list[Job], bool]:
    """The leader gives the next jobs and whether the bits of their ops are checked, and every rank gets those."""
    shared = current_ranks().exchange("parity's next run", jobs)[0]
    assert shared is not None
    return shared


def _follow(model: str, probes: Sequence[Probe], settings: dict[str, Any]) -> None:
    Driver(model, probes, settings).follow()
