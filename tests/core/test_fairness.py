"""Calls share a model: its batches, its cache, the threads that prepare, and the queue's memory."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import omni_core as oc
from omni_core import Limits
from omni_core.admission.cost_reports import report_preparation_cost
from support.helpers import drain, wait_until
from support.toy import ToyPlugin, ToyPreparer, draws, values


def steps_until_done(engine, request_id):
    """How many steps it takes, and all the results that came meanwhile."""
    results = {}
    steps = 0
    while request_id not in results:
        results.update((result.request_id, result) for result in engine.step())
        steps += 1
    return steps, results


@pytest.mark.parametrize("long_steps", [1, 20])
@pytest.mark.parametrize("long_call", [[{}] * 40, [{"n": 40}]], ids=["list", "n"])
def test_a_short_call_does_not_wait_for_a_long_one(long_call, long_steps):
    plugin = ToyPlugin()
    with plugin.open(max_num_seqs=4) as engine:
        engine.add(long_call, steps=long_steps, seed=0)
        engine.step()
        [short] = engine.add({"steps": 3})
        assert steps_until_done(engine, short)[0] == 3
        for result in drain(engine).values():
            assert values(result)[-1] == draws(len(result.outputs) - 1, long_steps)
    assert max(plugin.runners[0].batch_sizes) == 4


def test_a_lone_caller_gets_full_batches():
    plugin = ToyPlugin(cache_tokens=40)
    with plugin.open(oc.Omni, max_num_seqs=4) as omni:
        omni.generate([{"steps": 5, "cache_tokens": 10}] * 12)
    assert set(plugin.runners[0].batch_sizes) == {4}


def test_a_stream_of_short_calls_does_not_starve_a_long_one():
    with ToyPlugin().open(max_num_seqs=2) as engine:
        long_ids = set(engine.add([{"steps": 2}] * 5))
        for _ in range(40):
            while len(engine.scheduler.waiting) < 6:
                engine.add({"steps": 1})
            long_ids -= {result.request_id for result in engine.step()}
    assert not long_ids


@pytest.mark.parametrize("cache_tokens", [20, 40])
def test_a_long_list_gives_up_cache_for_a_new_call_and_keeps_its_results(cache_tokens):
    with ToyPlugin(cache_tokens=cache_tokens).open(max_num_seqs=4) as engine:
        long_ids = engine.add([{"seed": seed} for seed in range(6)], steps=20, cache_tokens=10)
        engine.step()
        [short] = engine.add({"steps": 3, "cache_tokens": 10})
        assert steps_until_done(engine, short)[0] == 3
        results = drain(engine)
    assert [values(results[name]) for name in long_ids] == [[draws(seed, 20)] for seed in range(6)]
    assert {result.steps_done for result in results.values()} == {20}


def test_a_reply_that_is_being_streamed_is_never_started_over():
    plugin = ToyPlugin(cache_tokens=20)
    with plugin.open(oc.Omni) as omni:

        def add_a_rival(progress):
            if progress.done == 1 and not omni.engine.scheduler.waiting:
                omni.engine.add({"steps": 1, "cache_tokens": 10})

        omni.generate([{"steps": 100, "cache_tokens": 10, "streams": True}] * 2, on_progress=add_a_rival)
        drain(omni.engine)
    assert sum(plugin.runners[0].batch_sizes) in (201, 202)


def test_a_short_prompt_is_read_at_once_beside_long_ones():
    scheduler = oc.Scheduler(Limits(max_num_seqs=4, max_num_batched_tokens=100))
    scheduler.add([oc.Job(ticket, "long", 0, oc.Cost(5, 5000, chunked=True)) for ticket in range(9)])
    for job in scheduler.schedule([0]):
        scheduler.advance(job, job.span)
    scheduler.add([oc.Job(9, "short", 9, oc.Cost(5, 30, chunked=True))])
    assert {job.request_id: job.span for job in scheduler.schedule([0])} == {"short": 30, "long": 70}


@pytest.mark.parametrize("as_keyword", [True, False])
def test_a_field_that_inputs_share_is_held_once(as_keyword, llama):
    bias = dict.fromkeys(map(str, range(259)), 1)
    with oc.Engine(llama, platform="cpu") as engine:
        if as_keyword:
            requests = engine.validate(["a", "b", {"prompt": "c", "logit_bias": {7: 2}}, "d", "e"], logit_bias=bias)
            assert requests.pop(2).logit_bias == {7: 2}
        else:
            requests = engine.validate([{"prompt": text, "logit_bias": bias} for text in "abde"])
        with pytest.raises(oc.InvalidRequestError, match="logit_bias"):
            engine.validate(["a", "b"], logit_bias={7: 1000})
    assert requests[0].logit_bias is requests[1].logit_bias
    assert requests[2].logit_bias is requests[3].logit_bias
    assert requests[3].logit_bias == dict.fromkeys(range(259), 1.0)


def test_the_queue_is_bounded_in_bytes(monkeypatch):
    with ToyPlugin().open(max_waiting_queue_bytes="10MiB") as engine:
        [first] = engine.add({"megabytes": 6})
        with monkeypatch.context() as patch:
            patch.delattr(ToyPreparer, "prepare")  # the refusal comes before the costly work
            for large in ({"megabytes": 6}, {"baggage": [bytes(6 * 2**20)]}):
                with pytest.raises(oc.QueueFullError, match="max_waiting_queue_bytes"):
                    engine.add(large)
        with pytest.raises(oc.QueueFullError):
            engine.add([{"megabytes": 1}] * 5)
        engine.add([{"baggage": [bytes(3 * 2**20)]}] * 9)  # one value, so it counts once
        engine.abort(first)
        engine.validate({"megabytes": 6})
        engine.add({"megabytes": 6})
        drain(engine)
        engine.add({"megabytes": 99})  # alone, a call may have any size
        engine.add({})  # and a small one is never refused for it


def test_a_call_that_does_not_fit_is_rejected_whole():
    with ToyPlugin().open(oc.Omni, max_waiting_queue_bytes="10MiB") as omni:
        omni.engine.add({"megabytes": 6})
        results = omni.generate([{"megabytes": 3}, {"steps": 0}, {"megabytes": 3}, {}], on_error="return")
    errors = [type(result.error) for result in results]
    assert errors == [oc.QueueFullError, oc.InvalidRequestError, oc.QueueFullError, oc.QueueFullError]


def test_large_calls_that_are_being_prepared_delay_no_small_one(monkeypatch):
    may_go_on = threading.Event()
    prepare = ToyPreparer.prepare

    def slow_when_large(self, request):
        assert not request.megabytes or may_go_on.wait(60)
        return prepare(self, request)

    monkeypatch.setattr(ToyPreparer, "prepare", slow_when_large)
    monkeypatch.setattr(ToyPreparer, "thread_safe", True)

    async def main():
        async with ToyPlugin().open(oc.AsyncOmni, max_waiting_queue_bytes="1GiB") as omni:
            large = [asyncio.ensure_future(omni.generate({"megabytes": 2})) for _ in range(5)]
            await asyncio.sleep(0)
            assert (await omni.generate({}))[0].finish_reason == "stop"
            assert not any(call.done() for call in large)
            large[0].cancel()
            may_go_on.set()
            await asyncio.gather(*large[1:])
            assert not omni.engine._admission.memory._held

    asyncio.run(main())


@pytest.mark.parametrize("cost", [{"is_slow": True}, {"memory_needed": 2**21}])
def test_an_input_that_proves_costly_moves_to_the_thread_of_large_calls(cost, monkeypatch):
    threads = []
    prepare = ToyPreparer.prepare

    def reporting(self, request):
        report_preparation_cost(**cost if request.steps == 2 else {})
        threads.append("large" in threading.current_thread().name)
        return prepare(self, request)

    monkeypatch.setattr(ToyPreparer, "prepare", reporting)

    async def main():
        async with ToyPlugin().open(oc.AsyncOmni) as omni:
            return await omni.generate([{"steps": 1}, {"steps": 2}])

    assert [result.finish_reason for result in asyncio.run(main())] == ["stop", "stop"]
    assert threads == [False, True]


def test_long_lists_take_turns_while_they_are_prepared():
    async def main():
        async with ToyPlugin().open(oc.AsyncOmni) as omni:
            long = [asyncio.ensure_future(omni.generate([{}] * 10**6)) for _ in range(3)]
            await asyncio.sleep(0)
            await omni.generate({})
            assert len(omni._being_prepared) == 3
            for call in long:
                call.cancel()

    asyncio.run(main())


def test_an_aborted_request_reports_the_work_that_was_done():
    with ToyPlugin().open(oc.Omni) as omni, ThreadPoolExecutor() as threads:
        call = threads.submit(omni.generate, {"steps": 10**6, "request_id": "a"})
        wait_until(lambda: any(job.position >= 3 for job in omni.engine.scheduler.running))
        omni.abort("a")
        [result] = call.result()
    assert result.finish_reason == "abort"
    assert result.steps_done >= 3
    assert result.tokens_read == 1
