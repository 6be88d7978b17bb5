"""What the engine asks of a scheduler, and what a runner can ask of it."""

from collections import Counter

import pytest

import omni_core as oc
from support.helpers import drain
from support.toy import ToyPlugin, ToyRequest, draws, values


class OneAtATime(oc.SchedulerInterface):
    """Written from the interface alone. It runs the newest job, alone."""

    name = "one-at-a-time"

    def __init__(self, limits):
        super().__init__(limits)
        self.jobs = []
        self.replica_events = []

    @property
    def waiting(self):
        return [job for job in self.jobs if job.replica is None]

    @property
    def running(self):
        return [job for job in self.jobs if job.replica is not None]

    def check_room(self, on_their_way=0):
        if len(self.waiting) >= 4:
            raise oc.QueueFullError("four are waiting")

    def add(self, jobs):
        self.check_room()
        self.jobs += jobs

    def schedule(self, free_replicas):
        if not free_replicas or not self.jobs:
            return []
        job = (self.running or self.waiting)[-1]
        if job.in_flight:
            return []
        job.replica = free_replicas[0]
        job.in_flight = True
        return [job]

    def advance(self, job, position):
        job.position = position
        job.in_flight = False

    def split(self, jobs, failed_size):
        raise AssertionError("a batch of one is never split")

    def reset_batch_limits(self):
        pass

    def restart(self, jobs):
        for job in jobs:
            job.reset()

    def remove(self, job):
        self.jobs.remove(job)

    def replica_lost(self, replica):
        self.replica_events.append(("lost", replica))

    def replica_ready(self, replica):
        self.replica_events.append(("ready", replica))


class CountingRanks(oc.Scheduler):
    name = "counting"

    def __init__(self, limits):
        super().__init__(limits)
        self.ranked = Counter()

    def rank(self, job):
        self.ranked[job.ticket] += 1
        return job.priority


class Schedulers:
    OMNI_INTERFACE = 2

    @oc.hookimpl
    def omni_schedulers(self):
        return [OneAtATime, CountingRanks]


def test_a_scheduler_that_implements_only_the_interface_runs_an_engine():
    plugin = ToyPlugin()
    with plugin.open(
        oc.Engine, Schedulers(), scheduler="one-at-a-time", distributed_executor_backend="staged"
    ) as engine:
        engine.add([ToyRequest(request_id=name, seed=1) for name in "abc"] + [ToyRequest(request_id="d", fail_at=0)])
        with pytest.raises(oc.QueueFullError, match="four are waiting"):
            engine.check_room()
        assert [result.request_id for result in engine.step()] == ["d"]
        engine.step()
        plugin.executors[0].lose(0)
        assert engine.status().replicas_ready == 0
        plugin.executors[0].observer(0, None)
        results = drain(engine)
    assert list(results) == ["c", "b", "a"]
    assert values(results["c"]) == [draws(1, 3)]
    assert engine.scheduler.replica_events == [("lost", 0), ("ready", 0)]


def test_each_job_is_ranked_once():
    with ToyPlugin().open(oc.Engine, Schedulers(), scheduler="counting") as engine:
        engine.add([ToyRequest(n=2), ToyRequest(needs_room=1)])
        drain(engine)
    assert engine.scheduler.ranked == {0: 1, 1: 1, 2: 1}


def test_a_job_that_must_run_alone_waits_in_the_queue_and_then_does():
    plugin = ToyPlugin()
    with plugin.open(max_waiting_queue_length=1) as engine:
        engine.add([ToyRequest(request_id="small", steps=4), ToyRequest(request_id="large", seed=2, needs_room=1)])
        engine.step()
        assert engine.status()[:2] == (1, 1)
        with pytest.raises(oc.QueueFullError):
            engine.add(ToyRequest())
        while engine.status().waiting:
            engine.step()
        engine.add(ToyRequest(request_id="later"))
        engine.step()
        assert [job.request_id for job in engine.scheduler.waiting] == ["later"]
        results = drain(engine)
    assert list(results) == ["large", "later"]
    assert values(results["large"]) == [draws(2, 3)]
    assert plugin.runners[0].carried == ["requeued"]


def test_a_short_call_takes_its_turn_among_a_long_list_of_jobs_that_run_alone():
    with ToyPlugin().open() as engine:
        engine.add([ToyRequest(needs_room=1) for _ in range(12)])
        engine.step()
        engine.add(ToyRequest(request_id="short", needs_room=1))
        assert list(drain(engine)).index("short") <= 2


def test_new_calls_do_not_starve_a_job_that_waits_to_be_alone():
    with ToyPlugin().open() as engine:
        engine.add([ToyRequest(), ToyRequest(), ToyRequest(request_id="large", needs_room=1)])
        finished = []
        for _ in range(20):
            engine.add(ToyRequest())
            finished += [result.request_id for result in engine.step()]
    assert "large" in finished


def test_a_runner_that_requeues_for_ever_fails_that_request_only():
    with ToyPlugin().open(oc.Omni) as omni:
        looping, other = omni.generate([ToyRequest(always_requeue_at=0), ToyRequest()], on_error="return")
    assert "requeued the request 100 times" in str(looping.error)
    assert other.finish_reason == "stop"


def test_a_job_that_has_streamed_is_not_started_again():
    with ToyPlugin().open(oc.Omni) as omni, pytest.raises(oc.GenerationError, match="sent already"):
        omni.generate(ToyRequest(always_requeue_at=1, streams=True), on_progress=lambda event: None)
