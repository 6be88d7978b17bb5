import asyncio
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

import omni_core as oc
from support.helpers import wait_until
from support.toy import ToyPlugin, ToyRequest, draws, values


@pytest.fixture
def plugin():
    plugin = ToyPlugin()
    yield plugin
    plugin.gate.set()


def test_a_long_list_is_fed_in_gradually_and_comes_back_in_order(plugin):
    with plugin.open(oc.Omni, max_waiting_queue_length=1, max_num_seqs=4) as omni:
        results = omni.generate(ToyRequest(seed=seed, steps=3 - seed % 3) for seed in range(1000))
    assert [values(result) for result in results] == [[draws(seed, 3 - seed % 3)] for seed in range(1000)]
    assert len({result.request_id for result in results}) == 1000
    assert max(plugin.runners[0].batch_sizes) == 4


def test_one_bad_item_keeps_the_whole_call_out(plugin):
    with plugin.open(oc.Omni) as omni:
        with pytest.raises(oc.InvalidRequestError, match="positive") as refusal:
            omni.generate([ToyRequest(), ToyRequest(steps=0)])
        assert refusal.value.index == 1
        assert plugin.runners[0].batch_sizes == []
        assert omni.generate([]) == []
        with pytest.raises(oc.InvalidRequestError, match="on_error"):
            omni.generate([], on_error="ignore")


def test_on_error_return_gives_one_result_for_each_input(plugin):
    items = [{"seed": 1, "request_id": "a"}, {"sede": 1}, 7, ToyRequest(fail_at=1), {"request_id": "a"}]
    items.append({"generator_device": "dice"})
    with plugin.open(oc.Omni) as omni:
        results = omni.generate(items, on_error="return")
    assert [result.finish_reason for result in results] == ["stop", *["rejected"] * 2, "error", *["rejected"] * 2]
    for index, cause in enumerate(["sede", "not int", "poisoned", "duplicate", "host"], 1):
        assert cause in str(results[index].error)
        assert results[index].error.index == index


def test_a_failure_raises_with_the_finished_results_on_it(plugin):
    with plugin.open(oc.Omni) as omni, pytest.raises(oc.GenerationError) as failure:
        omni.generate([ToyRequest(seed=4), ToyRequest(fail_at=0)])
    assert failure.value.index == 1
    assert values(failure.value.results[0]) == [draws(4, 3)]


def test_a_full_queue_refuses_while_a_step_runs(plugin):
    with plugin.open(oc.Omni, max_num_seqs=1, max_waiting_queue_length=1) as omni, ThreadPoolExecutor() as pool:
        first = pool.submit(omni.generate, [ToyRequest(gated=True), ToyRequest()])
        wait_until(lambda: omni.engine.scheduler.running)
        with pytest.raises(oc.QueueFullError):
            omni.generate(ToyRequest())
        assert omni.generate(ToyRequest(), on_error="return")[0].finish_reason == "rejected"
        plugin.gate.set()
        assert len(first.result()) == 2
        assert omni.generate(ToyRequest())[0].finish_reason == "stop"


def test_threads_get_their_own_results(plugin):
    with plugin.open(oc.Omni) as omni, ThreadPoolExecutor(8) as pool:
        calls = pool.map(lambda seed: omni.generate(ToyRequest(seed=seed, n=2)), range(100))
        assert [values(result) for [result] in calls] == [[draws(seed, 3), draws(seed + 1, 3)] for seed in range(100)]


def test_ctrl_c_leaves_the_engine_empty_and_usable(plugin):
    def interrupt():
        wait_until(lambda: omni.engine.scheduler.running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with plugin.open(oc.Omni) as omni:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            omni.generate([ToyRequest(gated=True)] * 20)
        signal.signal(signal.SIGINT, previous)
        assert not omni.engine.has_unfinished()
        plugin.gate.set()
        assert values(omni.generate(ToyRequest(seed=3))[0]) == [draws(3, 3)]
    assert not plugin.runners[0].caches


def test_closing_ends_the_calls_in_progress(plugin):
    omni = plugin.open(oc.Omni)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(omni.generate, ToyRequest(gated=True))
        wait_until(lambda: omni.engine.scheduler.running)
        pool.submit(omni.close)
        assert call.result()[0].finish_reason == "abort"
        plugin.gate.set()
    with pytest.raises(oc.EngineDeadError, match="closed"):
        omni.generate(ToyRequest())


def test_an_idle_engine_sleeps_and_a_forgotten_one_ends_its_threads(plugin):
    before = set(threading.enumerate())
    omni = plugin.open(oc.Omni)
    omni.generate(ToyRequest())
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in set(threading.enumerate()) - before]
    assert len(clocks) == 2

    def asleep():
        used = list(map(time.clock_gettime, clocks))
        time.sleep(0.2)
        return used == list(map(time.clock_gettime, clocks))

    wait_until(asleep)
    del omni
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_async_calls_share_batches_and_stream_progress(plugin):
    async def main():
        async with plugin.open(oc.AsyncOmni) as omni:
            calls = asyncio.gather(*(omni.generate(ToyRequest(seed=seed, gated=True)) for seed in range(4)))
            scheduler = omni.engine.scheduler
            await asyncio.to_thread(wait_until, lambda: len(scheduler.waiting + scheduler.running) == 4)
            plugin.gate.set()
            assert [values(result) for [result] in await calls] == [[draws(seed, 3)] for seed in range(4)]
            assert 4 in plugin.runners[0].batch_sizes
            *progress, result = [event async for event in omni.stream(ToyRequest(n=2, steps=2))]
            assert [(event.done, event.total) for event in progress] == [(1, 4), (2, 4), (3, 4), (4, 4)]
            assert result.finish_reason == "stop"
            with pytest.raises(oc.GenerationError):
                [event async for event in omni.stream(ToyRequest(fail_at=1))]

    asyncio.run(main())


def test_cancelling_a_call_or_leaving_a_stream_aborts(plugin):
    async def main():
        async with plugin.open(oc.AsyncOmni) as omni:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(omni.generate(ToyRequest(steps=10**6)), 0.2)
            assert not omni.engine.has_unfinished()
            async with aclosing(omni.stream(ToyRequest(steps=10**6))) as stream:
                await anext(stream)
            assert not omni.engine.has_unfinished()

    asyncio.run(main())
    assert not plugin.runners[0].caches
