"""Records a set of cases on the reference.

A reply's logits and modules take megabytes, and its hooked run is slow. So in a large set, only the replies that will
be examined are recorded whole. The others run in batches, and keep only their likely tokens.
"""

from collections.abc import Sequence
from functools import partial
from uuid import uuid4

from omni_core import SetupError
from omni_core.sdk import current_ranks
from omni_parity.capture.driver import Driver, Job, Run
from omni_parity.capture.likely_tokens import token_rows
from omni_parity.capture.meter import Forecast, forecast_recording, warn_if_over_budget
from omni_parity.capture.options import RunOptions
from omni_parity.capture.stored.requests import store_request
from omni_parity.capture.stored.trace import Trace
from omni_parity.cases import CHAT, Case, evenly_spaced

_SPELLED_TOKENS = 24  # of the likeliest at each step; a server names up to 20


class Recorder:
    def __init__(self, driver: Driver, name: str) -> None:
        self._driver = driver
        self._name = name
        self._engine = driver.omni.engine

    def record_set(self, cases: Sequence[Case], budget: float, num_examined: int, batch_size: int) -> list[Trace]:
        """Return a trace for each case. Together they keep at most `budget` bytes of tensors."""
        if current_ranks().count > 1:  # a denoiser's first call is made twice, to try splitting it
            self._driver.run([Job(cases[0], None)], f"{self._name}, warming up")
        whole = evenly_spaced(len(cases), num_examined if self._engine.kind.name == CHAT else len(cases))
        others = sorted(set(range(len(cases))) - set(whole))
        traces: dict[int, Trace] = {}
        room = budget
        salt = uuid4().hex
        for start in range(0, len(others), batch_size):
            batch = others[start : start + batch_size]
            label = f"{self._name}, {start + len(batch)} of {len(others)} cases"
            traces.update(zip(batch, self._record_replies([cases[index] for index in batch], salt, label), strict=True))
            room -= sum(traces[index].store.num_bytes for index in batch)
            if room < 0:
                needed = (budget - room) * len(cases) / len(traces)
                raise SetupError(f"the replies alone need about {needed / 1e6:.1f} MB; raise the size budget")

        watcher = self._driver.watcher
        forecast: Forecast | None = partial(forecast_recording, lambda: watcher.trace.store, len(whole), room)
        for index in whole:
            traces[index] = self.record_case(cases[index], RunOptions(room / len(whole), record_passes=True), forecast)
            forecast = None
        warn_if_over_budget(
            budget - room + max(traces[index].store.bytes_offered for index in whole) * len(whole), budget
        )
        return [traces[index] for index in range(len(cases))]

    def record_case(self, case: Case, options: RunOptions, forecast: Forecast | None = None) -> Trace:
        """Run a case alone, and return a trace from which it can be run again."""
        [run] = self._driver.run([self._job(case, options, uuid4().hex)], self._name, forecast)
        return self._with_request(case, run)

    def spell_tokens(self, traces: Sequence[Trace]) -> dict[int, str]:
        """The text of each token that a report may show, or that a server may name by its text."""
        if self._engine.kind.name != CHAT:
            return {}
        ids: set[int] = set()
        for trace in traces:
            ids.update(trace.prompt_ids, trace.token_ids())
            ids.update(token for row in token_rows(trace) for token in row.ids[:_SPELLED_TOKENS].tolist())
        return {token: self._engine.detokenize([token]) for token in sorted(ids)}

    def _record_replies(self, cases: list[Case], salt: str, label: str) -> list[Trace]:
        runs = self._driver.run([self._job(case, RunOptions(0), salt) for case in cases], label)
        return [self._with_request(case, run) for case, run in zip(cases, runs, strict=True)]

    def _job(self, case: Case, options: RunOptions, salt: str) -> Job:
        if self._engine.kind.name != CHAT:
            return Job(case, options)
        # It must not take the prompt from an earlier run's cache.
        return Job(case.with_fields(cache_salt=salt), options)

    def _with_request(self, case: Case, run: Run) -> Trace:
        trace, result, _ = run
        if result.error:
            raise result.error
        if len(result.outputs) > 1:
            raise SetupError("parity compares one output at a time; give several seeds in place of n")
        assert result.request is not None
        store_request(trace, self._engine.kind.name, case, result.request)
        if self._engine.kind.name == CHAT:
            trace.prompt_text = self._engine.detokenize(trace.prompt_ids)
        return trace
