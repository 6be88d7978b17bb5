"""On an accelerator, a decoding step is one graph, which is launched before the host has read the step before."""

import pytest
import torch

from omni_core import Engine, Omni, Progress
from omni_sim import transfers
from omni_transformers.chat import launcher
from support.helpers import drain
from support.paged import LAYER_BYTES, OpenEngine

FIELDS = {"max_tokens": 12, "ignore_eos": True}
FILTERS = [{}, {"top_p": 0.8, "top_k": 9}, {"min_p": 0.1, "temperature": 0.7}, {"temperature": 0}]
EXTRAS = [{"repetition_penalty": 1.3, "logprobs": 2}, {"frequency_penalty": 1, "logit_bias": {9: 3}}, *FILTERS[:2]]


@pytest.fixture(scope="module")
def engine(llama):
    with Engine(llama, platform="sim", max_num_seqs=32) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(llama):
    """Runs a request by itself on the CPU, with the model's own code."""
    with Omni(llama, platform="cpu", enforce_eager=True) as omni:
        yield lambda request: omni.chat(request)[0]


def check_against_solo_runs(results, alone):
    for result in results:
        expected = alone(result.request)
        assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
        logprobs = [entry.logprob for entry in expected.logprobs]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("options", [[{}], FILTERS, EXTRAS], ids=["plain", "filters", "penalties"])
@pytest.mark.parametrize("noise", [{}, {"seed": 1}, {"seed": 1, "generator_device": "device"}], ids=str)
def test_a_step_of_32_sampled_replies_is_one_launch_one_wait_and_few_copies(options, noise, engine, alone):
    requests = [{"prompt": [5 + index] * (100 + index), **options[index % len(options)]} for index in range(32)]
    torch.sim.reset_counters()
    engine.add(requests, **FIELDS, **noise)
    for _ in range(4):
        engine.step()
    assert torch.sim.counters().graph_captures == 0
    torch.sim.reset_counters()
    torch.sim.reset_peak_memory_stats(0)
    before = torch.sim.memory_allocated(0)
    assert engine.step() == []
    counters = torch.sim.counters()
    extra_bytes = torch.sim.max_memory_allocated(0) - before

    assert counters.graph_launches == 1
    assert (counters.kernel_launches == 0) == (options is not EXTRAS)
    assert counters.syncs == {"event": 1}
    assert counters.to_device.count == counters.from_pinned.count == 1 + bool(noise)
    assert counters.to_host.count == 1
    assert counters.to_host.bytes < 32 * 64
    assert extra_bytes < 32 * 100 * LAYER_BYTES / 2  # which is the keys of the past in one layer
    results = drain(engine).values()
    assert torch.sim.counters().graph_captures == 0
    if "generator_device" not in noise:
        check_against_solo_runs(list(results)[:4], alone)


def test_the_next_step_is_queued_before_the_host_waits(engine, monkeypatch):
    launches_at_each_wait = []
    unpack_sampled = launcher.unpack_sampled

    def noting_read(table):
        launches_at_each_wait.append(torch.sim.counters().graph_launches)
        return unpack_sampled(table)

    monkeypatch.setattr(launcher, "unpack_sampled", noting_read)
    torch.sim.reset_counters()
    engine.add({"prompt": "abc", "max_tokens": 5, "ignore_eos": True})
    drain(engine)
    assert launches_at_each_wait == [2, 3, 4, 5, 5]  # nothing follows the last token


def test_a_grammar_takes_turns_with_the_device_and_its_neighbours_run_ahead_again_after_it(engine, alone):
    choice = {"prompt": "a", "structured_outputs": {"regex": "[a-f]{4}"}, "seed": 1}
    engine.add([choice])  # a reply waits for a new grammar, which would cost a step
    drain(engine)
    ids = engine.add([choice, {"prompt": "b", "seed": 2, **FIELDS}])
    torch.sim.reset_counters()
    results = drain(engine)
    assert torch.sim.counters().graph_launches == FIELDS["max_tokens"]  # one for each step, and none is wasted
    check_against_solo_runs([results[name] for name in ids], alone)


def test_nothing_after_a_stop_is_shown(engine, alone):
    request = {"prompt": "Hello", "seed": 4, "logprobs": True, **FIELDS}
    tokens = alone(request).token_ids
    events = []
    call = engine.new_call([request | {"stop_token_ids": [tokens[5]]}, request], {})
    call.prepare()
    engine.admit(call, events.append, progress=True)
    drain(engine)
    stopped, whole = call.results()
    assert (stopped.token_ids, whole.token_ids) == (tokens[: tokens.index(tokens[5]) + 1], tokens)
    own = [event for event in events if isinstance(event, Progress) and event.request_id == stopped.request_id]
    assert [entry.token_id for event in own for entry in event.logprobs] == stopped.token_ids


def test_min_tokens_counts_the_token_that_is_still_on_the_device(engine, alone):
    ids = engine.add([{"prompt": "a", "min_tokens": count, "logit_bias": {2: 100}, "seed": 0} for count in range(5)])
    results = drain(engine)
    assert [len(results[name].token_ids) for name in ids] == [1, 2, 3, 4, 5]
    check_against_solo_runs(results.values(), alone)


def test_replies_that_take_turns_in_a_full_batch(llama, alone):
    with Engine(llama, platform="sim", max_num_seqs=3) as engine:
        engine.add([{"prompt": letter * 3, "seed": 1} for letter in "abcde"], **FIELDS)
        engine.step()
        engine.add({"prompt": "newcomer", "seed": 2, "presence_penalty": 1}, **FIELDS)
        engine.step()
        assert len(engine.scheduler.running) == 4
        check_against_solo_runs(drain(engine).values(), alone)


def test_the_halves_of_a_failed_batch_keep_their_noise_while_they_take_turns(llama, alone):
    with OpenEngine(llama, platform="sim", max_num_seqs=4) as opened:
        opened.engine.add([{"prompt": "ab", "seed": seed, "temperature": 5} for seed in range(4)], **FIELDS)
        opened.fail_a_wait(num_skipped=2)
        check_against_solo_runs(drain(opened.engine).values(), alone)


def test_a_prompt_is_read_again_after_its_window_has_moved_on_for_the_step_ahead(windowed):
    requests = [{"prompt": list(range(first, first + 90)), "temperature": 0, **FIELDS} for first in (3, 99)]
    with Omni(windowed, platform="cpu") as omni:
        expected = [result.token_ids for result in omni.chat(requests)]
    with OpenEngine(windowed, platform="sim", max_num_seqs=2, max_num_batched_tokens=96) as opened:
        ids = [opened.engine.add(request)[0] for request in requests]
        opened.fail_a_wait(num_skipped=1)  # that of their second and last chunk
        results = drain(opened.engine)
        assert opened.pages_in_use() == 0
    assert [results[name].token_ids for name in ids] == expected


def test_the_hosts_noise_is_drawn_into_pinned_memory_that_is_used_again(engine, monkeypatch):
    def counting_pin(tensor):
        if tensor.is_floating_point() and not transfers.is_pinned(tensor):
            pinned.append(tensor.shape)
        return pin(tensor)

    pinned = []
    pin = transfers.pin
    engine.add([{"prompt": "a", "seed": seed} for seed in range(8)], **FIELDS)
    for _ in range(4):
        engine.step()
    monkeypatch.setattr(transfers, "pin", counting_pin)
    assert {result.generator_device for result in drain(engine).values()} == {"host"}
    assert pinned == []


@pytest.mark.parametrize(
    ("fields", "noise"), [({}, "portable"), ({"seed": 5}, "host"), ({"generator_device": "host"}, "host")]
)
def test_the_noise_of_a_reply_and_the_request_that_repeats_it(fields, noise, engine, alone):
    engine.add({"prompt": "Hello"}, **FIELDS, **fields)
    [result] = drain(engine).values()
    assert result.generator_device == result.request.generator_device == noise
    check_against_solo_runs([result], alone)


def test_the_engine_accepts_portable_noise_without_touching_the_device(engine, monkeypatch):
    """With workers in other processes, torch does not know the device here."""
    monkeypatch.setattr(engine.platform, "device", None)
    [request] = engine.validate({"prompt": "a", "generator_device": "portable"})
    assert request.generator_device == "portable"
