import pytest
import torch

from omni_core import Engine, GenerationError, InvalidRequestError, SetupError
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.texts import Tally

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # layers, keys and values, heads, size, float32
FIELDS = {"seed": 1, "max_tokens": 10, "ignore_eos": True}


def test_requests_wait_for_the_cache_and_come_out_the_same(llama, platform, load):
    prompts = [{"prompt": letter * 20} for letter in "abcdefg"]
    with Engine(llama, platform=platform, kv_cache_memory_bytes=70 * TOKEN_BYTES) as engine:
        ids = engine.add(prompts, **FIELDS)
        engine.step()
        assert (len(engine.scheduler.running), len(engine.scheduler.waiting)) == (2, 5)
        results = drain(engine)
        with pytest.raises(InvalidRequestError, match="the KV cache holds 70; max_tokens=50 would do"):
            engine.add(prompts[0], max_tokens=51)
    assert [results[name].token_ids for name in ids] == [r.token_ids for r in load(llama).chat(prompts, **FIELDS)]


def test_a_cache_too_small_for_max_model_len_is_refused(llama, load):
    with pytest.raises(SetupError, match="holds 70 tokens"):
        load(llama, kv_cache_memory_bytes=70 * TOKEN_BYTES, max_model_len=71)


def test_a_long_prompt_stalls_no_reply(llama, platform):
    with Engine(llama, platform=platform, probes=[tally := Tally()], max_num_batched_tokens=16) as engine:
        [short] = engine.add({"prompt": "a"}, **FIELDS)
        engine.step()
        engine.add({"prompt": "b" * 200}, **FIELDS)
        ended = [result.request_id for _ in range(9) for result in engine.step()]
        assert ended == [short]
        assert tally.shapes[1:] == [(1, 16)] * 9


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_failed_batch_is_retried_without_spending_noise_or_cache(kind, load, tmp_path):
    model, prompts = save_language_model(kind, tmp_path), [{"prompt": "ab" * n} for n in range(1, 7)]
    expected = [result.token_ids for result in load(model).chat(prompts, **FIELDS)]
    omni, steps = load(model), iter(range(1000))

    def fail_late(index):  # after the tokens were sampled
        if next(steps) in (0, 4, 9):
            raise RuntimeError("a kernel failed")

    omni.engine.platform.synchronize = fail_late
    results = omni.chat(prompts, on_error="return", **FIELDS)
    survivors = [(result.token_ids, alone) for result, alone in zip(results, expected, strict=True) if not result.error]
    assert len(survivors) >= 5
    assert all(made == alone for made, alone in survivors)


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
