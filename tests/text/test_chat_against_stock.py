"""Chat gives the tokens and logprobs of transformers' `generate`."""

import pytest
import torch

from omni_core import Omni
from omni_transformers.tiny import save_language_model
from support.helpers import stepped_down
from support.texts import SMOL, Stock, Tally, user

PROMPTS = {"Hi": 9, "What is the capital of France, and of Spain?": 5, "Count to ten. " * 6: 12, "Why?": 1, "Who": 9}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
PACKED = {
    "qwen3": {},
    "diffllama": {},  # attends twice in each layer, so `layer_idx` does not identify a layer of the cache
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 1.0, "tie_word_embeddings": False},
    "gemma3_text": {**WINDOWED, "tie_word_embeddings": False},
    "qwen3_moe": EXPERTS,
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 32},  # makes a mask of width 0, which no layer uses
    "gemma4_text": {  # slices its masks before the layers that share their keys
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 260,
        "tie_word_embeddings": False,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},
    "gpt_oss": {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64, "floor_scale": 4},
}
PLAIN = {"bloom": {}, "llama": {"rope_parameters": LONG_ROPE}}


@pytest.fixture(scope="module")
def stock(llama):
    return Stock(llama)


def check_greedy(omni, tally, model, packed):
    """Checks the replies to `PROMPTS`, that each token was computed once, and whether the prompts shared passes."""
    stock = Stock(model)
    expected = [stock.tokens(text, length) for text, length in PROMPTS.items()]
    requests = [{"messages": user(text)} if stock.tokenizer.chat_template else {"prompt": text} for text in PROMPTS]
    requests = [request | {"max_tokens": length} for request, length in zip(requests, PROMPTS.values(), strict=True)]
    results = omni.chat(requests, temperature=0)
    assert [result.token_ids for result in results] == expected
    assert tally.tokens == sum(len(stock.prompt(text)) for text in PROMPTS) + sum(len(made) - 1 for made in expected)
    passes_if_apart = sum(map(len, expected))
    if packed:
        assert len(tally.shapes) < passes_if_apart * 0.7
    else:
        assert len(tally.shapes) == passes_if_apart
    assert omni.chat(requests[2], temperature=0)[0].token_ids == expected[2]
    return stock, results


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2"])
def test_real_weights(model):
    tally = Tally()
    with Omni(model, platform="cpu", probes=[tally], max_num_batched_tokens=48) as omni:
        stock, results = check_greedy(omni, tally, model, packed=True)
        for result in results:
            assert result.text == stock.tokenizer.decode(result.token_ids, skip_special_tokens=True)
        assert omni.chat("Tell a story.", seed=5, max_tokens=8)[0].token_ids == stock.tokens("Tell a story.", 8, 5)


@pytest.mark.slow
def test_real_weights_give_one_text_on_both_platforms():
    texts = set()
    for platform in ("cpu", "sim"):
        with Omni(SMOL, platform=platform) as omni:
            texts.add(omni.chat("Tell a story.", seed=5, max_tokens=8, top_p=0.9)[0].text)
    assert len(texts) == 1


@pytest.mark.parametrize("kind", PACKED)
def test_architectures_on_the_packed_path(kind, load, tmp_path):
    model = save_language_model(kind, tmp_path, **PACKED[kind])
    tally = Tally()
    check_greedy(load(model, tally, max_num_batched_tokens=48), tally, model, packed=True)
    assert max(width for _, width in tally.shapes) == 48


@pytest.mark.parametrize("kind", PLAIN)
def test_architectures_on_the_plain_path(kind, load, tmp_path, caplog):
    model = save_language_model(kind, tmp_path, **PLAIN[kind])
    tally = Tally()
    check_greedy(load(model, tally), tally, model, packed=False)
    assert stepped_down("packed batches") in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.2}, {"repetition_penalty": 3.0},
     {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2}],
)  # fmt: skip
def test_a_seed_samples_what_transformers_samples(options, load, llama, stock):
    [result] = load(llama).chat("Hello", seed=7, n=3, max_tokens=12, **options)
    assert [output.token_ids for output in result.outputs] == [
        stock.tokens("Hello", 12, seed, **options) for seed in (7, 8, 9)
    ]
    assert result.generator_device == "host"


def test_penalties_and_bias_follow_openais_formula(load, llama, stock):
    bias = {70: 3.0, 71: 2.5}
    tokens = stock.prompt("Hello")
    counts = torch.zeros(259)
    for _ in range(20):
        logits = stock.model(torch.tensor([tokens])).logits[0, -1].detach() + counts * 0.3 - (counts > 0) * 1.5
        logits[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int(logits.argmax()))
        counts[tokens[-1]] += 1
    fields = {"presence_penalty": 1.5, "frequency_penalty": -0.3, "logit_bias": bias, "ignore_eos": True}
    assert load(llama).chat("Hello", temperature=0, max_tokens=20, **fields)[0].token_ids == tokens[-20:]


def test_logprobs_are_the_models_own(load, llama, stock):
    [result] = load(llama).chat("Hello", seed=1, temperature=0.5, max_tokens=4, logprobs=2)
    tables = stock.model(torch.tensor([stock.prompt("Hello") + result.token_ids])).logits[0, -5:-1].log_softmax(-1)
    for entry, token, table in zip(result.logprobs, result.token_ids, tables.detach(), strict=True):
        assert entry.token_id == token
        assert entry.logprob == pytest.approx(table[token].item(), abs=1e-4)
        assert [other.token_id for other in entry.top] == table.topk(2).indices.tolist()


def test_the_models_own_sampling_defaults_apply(load, tmp_path):
    model = save_language_model("llama", tmp_path)
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 3, "eos_token_id": 2}')
    [result] = load(model).chat("Hello", seed=1, max_tokens=12)
    assert result.request.top_k == 3
    assert result.token_ids == Stock(model).tokens("Hello", 12, 1, top_k=3)


def test_deterministic_gives_the_same_bits_under_load(load, llama):
    omni = load(llama, deterministic=True, max_num_batched_tokens=16)
    fields = {"max_tokens": 4, "logprobs": 1, "seed": 0}
    assert omni.chat(list(PROMPTS), **fields)[2].logprobs == omni.chat(list(PROMPTS)[2], **fields)[0].logprobs
