"""A prompt that begins like an earlier one skips the tokens that are cached, and gives the same reply."""

import itertools

import pytest
import torch

from omni_core import ModelTransform, Omni, Probe
from support.helpers import drain
from support.paged import LAYER_BYTES, OpenEngine
from support.texts import Stock, Tally

OPENING = [3 + index * 7 % 250 for index in range(70)]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def cached(omni, prompt, **fields):
    return omni.chat({"prompt": prompt}, **GREEDY | fields)[0].outputs[0].cached_tokens


class CountTokens(ModelTransform):
    """Counts the tokens of the passes that read a prompt. Unlike a probe, it leaves the shortcuts on."""

    name = "count"

    def __init__(self):
        self.widths = []

    def apply(self, component, module):
        module.register_forward_pre_hook(lambda module, args: self.widths.extend(ids.shape[1] for ids in args[:1]))


@pytest.mark.parametrize("model", ["llama", "windowed"])
def test_the_next_turn_reuses_the_prompt_and_the_reply(model, request, load):
    folder = request.getfixturevalue(model)
    omni = load(folder)
    [first] = omni.chat({"prompt": OPENING}, **GREEDY | {"max_tokens": 20})
    conversation = [*OPENING, *first.token_ids, 9, 9, 9]
    [second] = omni.chat({"prompt": conversation}, **GREEDY)
    expected = Stock(folder).model.generate(torch.tensor([conversation]), max_new_tokens=6, eos_token_id=-1)
    assert second.token_ids == expected[0, -6:].tolist()
    assert [result.outputs[0].cached_tokens for result in (first, second)] == [0, 80]
    assert second.outputs[0].prompt_tokens == second.tokens_read == len(conversation)


def test_only_an_equal_start_with_an_equal_salt_is_shared(llama):
    with Omni(llama, platform="cpu") as omni:
        assert cached(omni, OPENING, cache_salt="a") == 0
        assert cached(omni, OPENING, cache_salt="a") == 64
        assert cached(omni, OPENING, cache_salt="b") == 0
        assert cached(omni, OPENING) == 0
        assert cached(omni, OPENING, cache_salt="None") == 0
        assert cached(omni, OPENING[:64]) == 48  # the last token must be read
        assert cached(omni, [*OPENING[:40], 4, *OPENING[41:]]) == 32
        assert cached(omni, [4, *OPENING[1:]]) == 0
        assert cached(omni, OPENING[16:]) == 0  # the same pages, at other positions


def test_the_least_recently_used_prompt_is_evicted(llama):
    first, second, third = ([token] * 33 for token in (5, 6, 7))
    with Omni(llama, platform="cpu", kv_cache_memory_bytes=80 * 3 * LAYER_BYTES) as omni:
        hits = [cached(omni, prompt) for prompt in (first, second, first, third, first, second)]
    assert hits == [0, 0, 32, 0, 32, 0]


@pytest.mark.parametrize("stages", [1, 2])
def test_the_outputs_of_a_request_share_its_prompt(stages, llama):
    counter = CountTokens()
    with OpenEngine(llama, stages, platform="cpu", transforms=[counter], max_num_seqs=12) as opened:
        counter.widths.clear()
        [name] = opened.engine.add({"prompt": OPENING}, n=6, seed=1, max_tokens=8, ignore_eos=True)
        for _ in range(4 * stages):
            opened.engine.step()
        assert opened.pages_in_use() == stages * (4 + 6)
        result = drain(opened.engine)[name]
    assert sorted(output.cached_tokens for output in result.outputs) == [0, *[64] * 5]
    assert sum(width for width in counter.widths if width > 8) <= stages * (70 + 5 * 6 + 1)  # one reply has begun
    with Omni(llama, platform="cpu", enable_prefix_caching=False) as omni:
        [apart] = omni.chat({"prompt": OPENING}, n=6, seed=1, max_tokens=8, ignore_eos=True)
    assert [output.token_ids for output in result.outputs] == [output.token_ids for output in apart.outputs]
    assert {output.cached_tokens for output in apart.outputs} == {0}


def test_a_probe_sees_every_token_unless_it_says_otherwise(llama):
    class Lenient(Probe):
        def needs_every_pass(self):
            return False

    for probe, expected in ((Probe(), 0), (Lenient(), 64)):
        with Omni(llama, platform="cpu", probes=[probe]) as omni:
            assert [cached(omni, OPENING) for _ in range(2)] == [0, expected]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_prompt_that_overflows_leaves_nothing_for_others_to_find(stages, llama):
    class Poison(ModelTransform):
        name = "poison"

        def apply(self, component, module):
            weight = module.get_input_embeddings().weight
            if weight.numel():
                weight[258] = torch.nan

    with OpenEngine(llama, stages, platform="cpu", transforms=[Poison()]) as opened:
        [poisoned] = opened.engine.add({"prompt": [*OPENING, 258]}, **GREEDY)
        assert "NaN" in str(drain(opened.engine)[poisoned].error)
        [sound] = opened.engine.add({"prompt": OPENING}, **GREEDY)
        result = drain(opened.engine)[sound]
    expected = Stock(llama).model.generate(torch.tensor([OPENING]), max_new_tokens=6, eos_token_id=-1)
    assert result.token_ids == expected[0, -6:].tolist()


@pytest.mark.parametrize("stages", [1, 2])
def test_a_step_is_charged_only_for_tokens_that_are_not_cached(stages, llama):
    def count_steps(**fields):
        opened.engine.add([{"prompt": [3 + number] * 129} for number in range(16)], max_tokens=1, **fields)
        for count in itertools.count(1):
            opened.engine.step()
            if not opened.engine.has_unfinished():
                return count

    with OpenEngine(llama, stages, platform="cpu", max_num_batched_tokens=258, kv_cache_memory_bytes="8MiB") as opened:
        uncached = count_steps()
        assert uncached >= 8
        assert count_steps() == {1: 1, 2: 4}[stages]  # in a pipeline, each of two batches skips and then reads
        assert count_steps(cache_salt="another user") == uncached


def test_a_wrong_guess_at_the_cache_does_not_overfill_a_step(llama):
    requests = [{"prompt": [3 + number] * 65, "max_tokens": 1, "temperature": 0} for number in range(8)]
    tally = Tally()
    tally.needs_every_pass = lambda: is_cache_off
    is_cache_off = False
    with Omni(llama, platform="cpu", probes=[tally], max_num_batched_tokens=70) as omni:
        expected = [result.token_ids for result in omni.chat(requests)]
        is_cache_off = True
        assert [result.token_ids for result in omni.chat(requests)] == expected
    assert max(width for _, width in tally.shapes) == 70
