"""The limits of the KV cache and of a batch, and what a failure in a batch does to the other requests."""

from functools import partial

import pytest
import torch

from omni_core import Engine, GenerationError, InvalidRequestError, Probe, SetupError
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.texts import Tally

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # layers, keys and values, heads, size, float32
FIELDS = {"seed": 1, "max_tokens": 10, "ignore_eos": True}


class SampledTickets(Probe):
    """Notes each job that draws noise for a token."""

    def __init__(self):
        self.tickets = []

    def on_draw(self, ticket, noise):
        self.tickets.append(ticket)
        return noise


def test_requests_wait_for_the_cache_and_come_out_the_same(llama, platform, load):
    prompts = [{"prompt": letter * 20} for letter in "abcdefg"]
    with Engine(llama, platform=platform, kv_cache_memory_bytes=70 * TOKEN_BYTES) as engine:
        ids = engine.add(prompts, **FIELDS)
        engine.step()
        assert len(engine.scheduler.running) == 2  # each takes 30 tokens
        assert len(engine.scheduler.waiting) == 5
        results = drain(engine)
        with pytest.raises(InvalidRequestError, match="the KV cache holds 70; max_tokens=50 would do"):
            engine.add(prompts[0], max_tokens=51)
    assert [results[name].token_ids for name in ids] == [r.token_ids for r in load(llama).chat(prompts, **FIELDS)]


def test_a_cache_too_small_for_max_model_len_is_refused(llama, load):
    with pytest.raises(SetupError, match="holds 70 tokens"):
        load(llama, kv_cache_memory_bytes=70 * TOKEN_BYTES, max_model_len=71)


def test_a_long_prompt_stalls_no_reply(llama, platform):
    tally = Tally()
    with Engine(llama, platform=platform, probes=[tally], max_num_batched_tokens=16) as engine:
        [short] = engine.add({"prompt": "a"}, **FIELDS)
        engine.step()
        engine.add({"prompt": "b" * 200}, **FIELDS)
        ended = []
        for _ in range(FIELDS["max_tokens"] - 1):  # the reply must get a token in every step
            ended += engine.step()
    assert [result.request_id for result in ended] == [short]
    assert max(width for _, width in tally.shapes) == 16
    assert tally.tokens > 100  # the long prompt was being read meanwhile


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_failed_batch_is_retried_without_spending_noise_or_cache(kind, load, tmp_path, monkeypatch):
    prompts = [{"prompt": "ab" * length} for length in range(1, 7)]
    sampled = SampledTickets()
    omni = load(save_language_model(kind, tmp_path), sampled)
    expected = [result.token_ids for result in omni.chat(prompts, **FIELDS)]
    sampled.tickets.clear()
    failures = []

    def fail_after_sampling(device_index):
        tickets = list(sampled.tickets)
        sampled.tickets.clear()
        if len(tickets) > 1:  # a request that failed alone would not be retried
            failures.append(tickets)
            raise RuntimeError("a kernel failed")

    monkeypatch.setattr(omni.engine.platform, "synchronize", fail_after_sampling)
    monkeypatch.setattr(omni.engine.platform, "record_event", lambda index: partial(fail_after_sampling, index))
    assert [result.token_ids for result in omni.chat(prompts, **FIELDS)] == expected
    assert len(failures) >= 2  # so steps that read the cache failed too, and not only the prompts'


@pytest.mark.parametrize("fault", ["raises", "NaN"])
def test_one_prompts_fault_is_its_own(fault, load, llama):
    def poison(module, args, output):
        marked = (args[0] == 0).unsqueeze(-1)
        if fault == "raises" and marked.any():
            raise RuntimeError("poisoned")
        return output.masked_fill(marked, torch.nan)

    prompts = [{"prompt": [0] * 9}, *({"prompt": [5] * length} for length in (3, 8, 12))]
    omni = load(llama, Tally(lambda model: model.get_input_embeddings().register_forward_hook(poison)))
    expected = [result.token_ids for result in load(llama).chat(prompts[1:], **FIELDS)]
    with pytest.raises(GenerationError, match=r"poisoned|NaN") as failure:
        omni.chat(prompts, **FIELDS)
    assert failure.value.index == 0
    assert [result.token_ids for result in failure.value.results[1:]] == expected
    assert [result.token_ids for result in omni.chat(prompts[1:], **FIELDS)] == expected  # in the poisoned slots
