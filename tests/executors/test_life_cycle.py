"""One suite, unchanged, on every executor."""

import pytest

from omni_core import DeviceOutOfMemoryError, Engine, InvalidRequestError, Omni
from support.helpers import drain, wait_until
from support.saboteur import RAISES, SIGNALS, WAITS, Diary, Rendezvous, Saboteur

pytestmark = pytest.mark.xdist_group("executors")
# Each is a backend and its number of stages. The pipelines come first, so that a test of them alone shares its engines.
PIPELINES = [
    pytest.param(("ray", 2), id="ray-2"),
    pytest.param(("process", 2), id="process-2", marks=pytest.mark.slow),
    pytest.param(("ray", 3), id="ray-3", marks=pytest.mark.slow),
]
EXECUTORS = [
    *PIPELINES,
    pytest.param(("inline", 1), id="inline-1"),
    pytest.param(("process", 1), id="process-1"),
    pytest.param(("ray", 1), id="ray-1", marks=pytest.mark.slow),
]
BATCH_TOKENS = 16
FIELDS = {"max_tokens": 6, "ignore_eos": True, "seed": 3}


@pytest.fixture(scope="module")
def alone(llama):
    with Omni(llama) as omni:
        yield lambda prompt: omni.chat({"prompt": prompt}, **FIELDS)[0].token_ids


@pytest.fixture(scope="module", params=EXECUTORS)
def engine(request, llama, tmp_path_factory):
    backend, stages = request.param
    folder = tmp_path_factory.mktemp("probes")
    diary = Diary(folder)
    rendezvous = Rendezvous(folder)
    with Engine(
        llama,
        probes=[diary, rendezvous, Saboteur()],
        distributed_executor_backend=backend,
        pipeline_parallel_size=stages,
        max_num_batched_tokens=BATCH_TOKENS,
    ) as engine:
        engine.diary = diary
        engine.rendezvous = rendezvous
        engine.stages = stages
        yield engine


def add(engine, *names):
    return engine.add([{"prompt": name * 3, "request_id": name} for name in names], **FIELDS)


def counts(engine):
    """How many jobs are waiting, and how many are running."""
    return len(engine.scheduler.waiting), len(engine.scheduler.running)


def test_add_one_and_then_several(engine, alone):
    add(engine, "a")
    assert counts(engine) == (1, 0)
    assert engine.step() == []
    assert counts(engine) == (0, 1)
    add(engine, "b", "c")
    assert counts(engine) == (2, 1)
    assert engine.step() == []
    assert counts(engine) == (0, 3)
    ended = []
    while engine.has_unfinished():
        ended += engine.step()
        assert counts(engine) == (0, 3 - len(ended))
    assert {result.request_id: result.token_ids for result in ended} == {name: alone(name * 3) for name in "abc"}


def test_abort_one_of_three_and_then_the_rest_and_use_an_id_again(engine, alone):
    before = {pid: set(tickets) for pid, tickets in engine.diary.read("freed").items()}
    add(engine, "a", "b", "c")
    engine.step()
    with pytest.raises(InvalidRequestError, match="duplicate"):
        add(engine, "b")
    engine.abort("b")
    assert [(result.request_id, result.finish_reason) for result in engine.step()] == [("b", "abort")]
    assert counts(engine) == (0, 2)
    engine.abort(["a", "c", "never"])
    assert counts(engine) == (0, 0)
    assert {name: result.finish_reason for name, result in drain(engine).items()} == {"a": "abort", "c": "abort"}

    def freed_in_each_stage():
        return [len(set(tickets) - before.get(pid, set())) for pid, tickets in engine.diary.read("freed").items()]

    wait_until(lambda: freed_in_each_stage() == [3] * engine.stages)
    add(engine, "b")
    assert drain(engine)["b"].token_ids == alone("bbb")


def test_an_error_in_the_last_stage_is_one_requests_own(engine, alone):
    prompts = ["a" * 40, [RAISES] * 6, "b", "c" * 20]
    names = engine.add([{"prompt": prompt} for prompt in prompts], **FIELDS)
    results = drain(engine)
    failed = results[names.pop(1)].error
    assert isinstance(failed, DeviceOutOfMemoryError)
    assert failed.requested_bytes == 2**51
    assert [results[name].token_ids for name in names] == [alone(prompts[index]) for index in (0, 2, 3)]


@pytest.mark.parametrize("engine", PIPELINES, indirect=True)
def test_the_first_stage_takes_a_batch_while_the_last_is_busy_with_another(engine):
    """The first prompt cannot leave the last stage before the second has entered the first stage."""
    for token in (WAITS, SIGNALS):
        engine.add({"prompt": [token] * BATCH_TOKENS}, **FIELDS)
    assert [result.error for result in drain(engine).values()] == [None, None]
    assert engine.rendezvous.met.exists()
