"""The engine's guarantees under any order of events, with callers on real threads and the real supervisor.

Nothing waits for a step here, so calls, aborts and deaths land wherever the threads happen to be.
"""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, seed, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from omni_core import DeviceLostError, GenerationError, InvalidRequestError, QueueFullError
from support.helpers import wait_until
from support.supervised import SupervisedPlugin
from support.toy import SOUVENIRS, draws, values

# What is wrong with a request, and the error that it must then end with, unless something else ends it first.
FLAWS = [
    *[({}, None)] * 12,
    ({"steps": 0}, InvalidRequestError),
    ({"fail_at": 0, "fail_stage": 1}, GenerationError),
    ({"fail_at": 0, "fail_with": "lost"}, DeviceLostError),
    *(({"baggage": value}, InvalidRequestError) for value in SOUVENIRS.values()),
    *(({"souvenir": name}, GenerationError) for name in SOUVENIRS),
]
ENDINGS = Counter()  # of all runs together
FIELDS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 99),
        "n": st.integers(1, 3),
        "steps": st.integers(1, 8),
        "cache_tokens": st.integers(0, 3),
        "megabytes": st.sampled_from([0, 0, 2]),
    }
)


@seed(0)
class SupervisedMachine(RuleBasedStateMachine):
    omni = None

    @initialize(stages=st.integers(1, 2), replicas=st.integers(1, 2), batch=st.integers(1, 4))
    def start(self, stages, replicas, batch):
        self.plugin = SupervisedPlugin(cache_tokens=6)
        sizes = {"pipeline_parallel_size": stages, "data_parallel_size": replicas, "max_num_seqs": batch}
        self.omni = self.plugin.open(max_waiting_queue_length=4, max_waiting_queue_bytes="7MiB", **sizes)
        self.threads, self.replicas = ThreadPoolExecutor(8), replicas
        self.calls, self.ids, self.aborted = [], itertools.count(), set()
        self.kills, self.has_deadly_request = 0, False

    @rule(requests=st.lists(st.tuples(FIELDS, st.sampled_from(FLAWS)), min_size=1, max_size=4))
    def call(self, requests):
        items = [{**fields, **flaw, "request_id": str(next(self.ids))} for fields, (flaw, _) in requests]
        errors = [error for _, (_, error) in requests]
        self.has_deadly_request |= DeviceLostError in errors
        self.calls.append((items, errors, self.threads.submit(self.omni.generate, items, on_error="return")))

    @rule(age=st.integers(0, 3))
    def abort(self, age):
        if age < len(self.calls):
            request_id = self.calls[-1 - age][0][0]["request_id"]
            self.aborted.add(request_id)
            self.omni.abort(request_id)

    @rule(replica=st.integers(0, 1))
    def kill(self, replica):
        self.kills += 1
        self.plugin.kill(replica % self.replicas)

    @rule(seconds=st.sampled_from([0.001, 0.01, 0.05]))
    def pause(self, seconds):
        time.sleep(seconds)

    def check(self, item, expected_error, result):
        assert result.request_id == item["request_id"]
        ENDINGS[type(result.error).__name__ if result.error else result.finish_reason] += 1
        if result.finish_reason == "abort":
            assert result.request_id in self.aborted
        elif isinstance(result.error, QueueFullError):
            assert result.finish_reason == "rejected"
        elif isinstance(result.error, DeviceLostError) and expected_error is not DeviceLostError:
            assert self.kills + self.has_deadly_request >= 2  # one loss fails no innocent request
        elif expected_error:
            assert type(result.error) is expected_error
        else:
            assert result.error is None
            assert values(result) == [draws(item["seed"] + index, item["steps"]) for index in range(item["n"])]

    def teardown(self):
        if self.omni is None:
            return
        with self.threads, self.omni:
            for items, errors, call in self.calls:
                for item, error, result in zip(items, errors, call.result(timeout=60), strict=True):
                    self.check(item, error, result)
            engine = self.omni.engine
            assert not engine.has_unfinished()
            assert engine.scheduler.waiting + engine.scheduler.running == []
            assert not engine._admission.memory._held
            wait_until(lambda: engine.status().replicas_ready == self.replicas)


@pytest.mark.usefixtures("workers_as_threads")
def test_every_request_ends_once_and_rightly():
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    limits = settings(max_examples=25, stateful_step_count=25, phases=[Phase.generate], **options)
    run_state_machine_as_test(SupervisedMachine, settings=limits)
    assert {"stop", "GenerationError", "InvalidRequestError", "DeviceLostError"} <= set(ENDINGS)
