import pickle

import pytest

import omni_core as oc
from support.helpers import drain
from support.toy import ToyPlugin, ToyRequest, draws, values


def counts(engine):
    return len(engine.scheduler.waiting), len(engine.scheduler.running)


def test_life_cycle_by_hand():
    with ToyPlugin().open(max_num_seqs=2) as engine:
        engine.add([ToyRequest(request_id=name, seed=1, steps=2) for name in "abcd"])
        assert counts(engine) == (4, 0)
        assert engine.step() == []
        assert counts(engine) == (2, 2)
        engine.abort(["a", "d", "unknown"])
        assert counts(engine) == (1, 1)
        with pytest.raises(oc.InvalidRequestError, match="duplicate"):
            engine.add(ToyRequest(request_id="b"))
        reasons = {name: result.finish_reason for name, result in drain(engine).items()}
        assert reasons == {"a": "abort", "b": "stop", "c": "stop", "d": "abort"}
        engine.abort("b")
        assert engine.step() == []
        engine.add(ToyRequest(request_id="b", seed=7))
        assert values(drain(engine)["b"]) == [draws(7, 3)]


def test_every_stage_gets_a_batch_and_a_step_records_one():
    plugin = ToyPlugin(stages=3)
    with plugin.open(distributed_executor_backend="staged") as engine:
        engine.add([ToyRequest(steps=1) for _ in range(6)])
        assert len(engine.step()) == 2
        assert len(plugin.runners[0].batch_sizes) == 3
        assert [job.in_flight for job in engine.scheduler.running] == [True] * 4


def test_a_stale_result_does_not_reach_the_next_holder_of_its_id():
    with ToyPlugin(stages=2).open(distributed_executor_backend="staged") as engine:
        engine.add([ToyRequest(request_id=name, seed=1, steps=1) for name in "ab"])
        engine.step()  # b is done in the workers, and not yet recorded
        engine.abort("b")
        engine.add(ToyRequest(request_id="b", seed=2, steps=1))
        assert [result.finish_reason for result in engine.step()] == ["abort"]
        assert values(drain(engine)["b"]) == [draws(2, 1)]


def test_batches_grow_back_once_the_culprit_is_found():
    plugin = ToyPlugin()
    with plugin.open() as engine:
        engine.add([ToyRequest(steps=9, fail_at=0 if index == 5 else None) for index in range(8)])
        assert sorted(result.finish_reason for result in drain(engine).values()) == ["error"] + ["stop"] * 7
        assert 7 in plugin.runners[0].batch_sizes


def test_a_batch_that_is_too_large_stays_split():
    plugin = ToyPlugin(largest_batch=4)
    with plugin.open() as engine:
        engine.add([ToyRequest(steps=5) for _ in range(8)])
        assert {result.finish_reason for result in drain(engine).values()} == {"stop"}
        too_large = [size for size in plugin.runners[0].batch_sizes if size > 4]
        assert len(too_large) == 1
        assert max(plugin.runners[0].batch_sizes[1:]) > 1


def test_a_lost_device_ends_everything_and_later_calls_are_refused():
    with ToyPlugin().open(max_num_seqs=1) as engine:
        engine.add([ToyRequest(request_id="runs", fail_at=1, fail_with="lost"), ToyRequest(request_id="waits")])
        errors = {name: type(result.error) for name, result in drain(engine).items()}
        assert errors == {"runs": oc.DeviceLostError, "waits": oc.EngineDeadError}
        with pytest.raises(oc.EngineDeadError, match="gone"):
            engine.add(ToyRequest())


def test_an_ordinary_error_is_fatal_if_the_health_probe_then_fails(monkeypatch):
    def dead(index):
        raise oc.DeviceLostError("it computed 0")

    with ToyPlugin().open() as engine:
        monkeypatch.setattr(engine.platform, "check_health", dead)
        engine.add(ToyRequest(request_id="a", fail_at=0))
        error = drain(engine)["a"].error
        assert isinstance(error, oc.DeviceLostError)
        assert "poisoned" in str(error)


@pytest.mark.parametrize("schedule", [lambda free: [], lambda free: 1 / 0])
def test_a_faulty_scheduler_hangs_nobody(schedule):
    with ToyPlugin().open(oc.Omni) as omni:
        omni.engine.scheduler.schedule = schedule
        with pytest.raises(oc.EngineDeadError, match="the engine failed"):
            omni.generate(ToyRequest())


def test_a_priority_that_would_be_ignored_is_refused():
    with ToyPlugin().open(oc.Omni) as omni:
        results = omni.generate([ToyRequest(priority=1), ToyRequest()], on_error="return")
        assert [result.finish_reason for result in results] == ["rejected", "stop"]


@pytest.mark.parametrize("name", [name for name in oc.__all__ if name.endswith("Error")])
def test_errors_pickle_whole(name):
    error = getattr(oc, name)("why")
    error.index, error.requested_bytes = 3, 5
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, oc.OmniError)
    assert (type(copy), str(copy), copy.index, copy.requested_bytes) == (type(error), "why", 3, 5)
