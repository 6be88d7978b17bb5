"""The engine's guarantees, under any order of events."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, seed, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from omni_core import DeviceLostError, EngineDeadError, GenerationError, InvalidRequestError, QueueFullError
from support.toy import ToyPlugin, ToyRequest, draws, values

IDS = st.sampled_from("abcdefghijkl")
REQUESTS = st.builds(
    ToyRequest,
    request_id=IDS,
    seed=st.none() | st.integers(0, 99),
    n=st.integers(1, 3),
    steps=st.sampled_from([1, 2, 3, 4] * 4 + [0]),
    fail_at=st.sampled_from([None, None, None, 0, 1, 2]),
    fail_stage=st.integers(0, 2),
    cache_tokens=st.integers(0, 3),
    needs_room=st.sampled_from([None, None, None, 1, 2]),
)


@seed(0)
class EngineMachine(RuleBasedStateMachine):
    engine = None

    @initialize(
        stages=st.integers(1, 3),
        replicas=st.integers(1, 2),
        batch=st.integers(1, 4),
        largest_batch=st.integers(1, 4),
        queue=st.integers(1, 3),
        cache=st.sampled_from([None, 3, 6]),
    )
    def start(self, stages, replicas, batch, largest_batch, queue, cache):
        self.plugin = ToyPlugin(stages, replicas, largest_batch, cache)
        self.engine = self.plugin.open(
            distributed_executor_backend="staged", max_num_seqs=batch, max_waiting_queue_length=queue
        )
        self.batch, self.queue, self.capacity = batch, queue, batch * stages * replicas
        self.live, self.aborted, self.call_of = {}, [], {}
        self.replicas, self.down, self.has_outage = replicas, set(), False
        self.losses, self.doomed = Counter(), []  # by ticket; and the requests that must fail, with their errors

    @rule(requests=st.lists(REQUESTS, min_size=1, max_size=3))
    def add(self, requests):
        ids = [request.request_id for request in requests]
        invalid = [index for index, request in enumerate(requests) if request.steps < 1]
        duplicate = [index for index, name in enumerate(ids) if name in self.live or name in ids[:index]]
        waiting_calls = {self.call_of[job.request_id] for job in self.engine.scheduler.waiting}
        if self.has_outage and not invalid:
            with pytest.raises(EngineDeadError):
                self.engine.add(requests)
        elif invalid or duplicate:
            with pytest.raises(InvalidRequestError) as refusal:
                self.engine.add(requests)
            assert refusal.value.index == (invalid or duplicate)[0]
        elif len(waiting_calls) >= self.queue:
            with pytest.raises(QueueFullError):
                self.engine.add(requests)
        else:
            assert self.engine.add(requests) == ids
            self.live.update(zip(ids, requests, strict=True))
            self.call_of.update(dict.fromkeys(ids, object()))

    @rule(ids=st.lists(IDS, max_size=3))
    def abort(self, ids):
        self.engine.abort(ids)
        self.aborted += [name for name in ids if self.live.pop(name, None)]

    @rule(replica=st.integers(0, 1))
    def lose_or_restore(self, replica):
        executor, replica = self.plugin.executors[0], replica % self.replicas
        self.down ^= {replica}
        if replica not in self.down:
            self.has_outage = False
            return executor.observer(replica, None)
        for job in [job for job in self.engine.scheduler.running if job.replica == replica]:
            self.losses[job.ticket] += 1
            if self.losses[job.ticket] == 2 and self.live.pop(job.request_id, None):
                self.doomed.append((job.request_id, DeviceLostError))
        executor.lose(replica)

    @precondition(lambda self: self.down)
    @rule()
    def fail_to_start(self):
        self.plugin.executors[0].observer(min(self.down), EngineDeadError("no worker can be started"))
        if len(self.down) == self.replicas:
            self.doomed += [(name, EngineDeadError) for name in self.live]
            self.live, self.has_outage = {}, True

    @precondition(lambda self: len(self.down) < self.replicas or not self.live)  # else it waits for a worker
    @rule(times=st.integers(1, 4))
    def step(self, times):
        for result in (result for _ in range(times) for result in self.engine.step()):
            if result.finish_reason == "abort":
                self.aborted.remove(result.request_id)
                continue
            if isinstance(result.error, DeviceLostError | EngineDeadError):
                self.doomed.remove((result.request_id, type(result.error)))
                continue
            request = self.live.pop(result.request_id)
            if request.fail_at is not None and request.fail_at < request.steps:
                assert (result.finish_reason, type(result.error)) == ("error", GenerationError)
                assert "poisoned" in str(result.error)
            else:
                assert result.finish_reason == "stop"
                assert result.seed == request.seed or (request.seed is None and result.seed < 2**32)
                assert values(result) == [draws(result.seed + i, request.steps) for i in range(request.n)]
        assert (self.aborted, self.doomed) == ([], [])

    @invariant()
    def tables_agree(self):
        waiting, running = self.engine.scheduler.waiting, self.engine.scheduler.running
        assert {job.request_id for job in waiting + running} == set(self.live)
        assert len({job.group for job in running}) <= self.capacity
        assert len(running) < 2 * self.capacity  # a new call may start beside a long list
        assert self.engine.has_unfinished() == bool(self.live or self.aborted or self.doomed)
        assert not self.down & {job.replica for job in running}
        for replica in range(self.replicas):
            reserved = sum(job.cost.cache_tokens for job in running if job.replica == replica)
            assert reserved <= (self.plugin.cache_tokens or reserved)
        for runner in self.plugin.runners:
            assert set(runner.caches) <= {job.ticket for job in running}
            assert max(runner.batch_sizes, default=0) <= self.batch

    def teardown(self):
        if self.engine:
            for replica in list(self.down):
                self.lose_or_restore(replica)
            for _ in range(1000):
                if self.engine.has_unfinished():
                    self.step(1)
            assert not self.live
            self.tables_agree()
            self.engine.close()


TestEngine = EngineMachine.TestCase
TestEngine.settings = settings(
    max_examples=100, stateful_step_count=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
