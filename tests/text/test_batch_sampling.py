"""Replies of every kind are sampled together, and the portable stream samples the right distribution anywhere."""

import hashlib

import pytest
import torch
from scipy import stats

from omni_core import Omni, Probe, get_platform
from omni_cpu.kernels import exponential
from omni_transformers.tiny import save_language_model

OPTIONS = [
    {"temperature": 0},
    {},
    {"top_p": 0.6, "logprobs": 3},
    {"top_k": 4, "temperature": 2},
    {"min_p": 0.3, "repetition_penalty": 2, "logprobs": True},
    {"temperature": 0, "frequency_penalty": 1.5, "logit_bias": {70: 4}},
    {"generator_device": "portable"},
    {"generator_device": "portable", "top_p": 0.4, "top_k": 30, "presence_penalty": 1},
]


def test_a_mixed_batch_on_any_platform_gives_each_reply_its_solo_tokens_on_the_cpu(llama, load):
    requests = [{"prompt": "Hello", "seed": seed, **options} for seed, options in enumerate(OPTIONS)]
    fields = {"max_tokens": 10, "ignore_eos": True}
    with Omni(llama, platform="cpu") as omni:
        alone = [omni.chat(request, **fields)[0] for request in requests]
    for result, expected in zip(load(llama).chat(requests, **fields), alone, strict=True):
        assert result.token_ids == expected.token_ids
        assert result.generator_device == expected.request.generator_device
        assert [len(entry.top) for entry in result.logprobs] == [len(entry.top) for entry in expected.logprobs]
        logprobs = [entry.logprob for entry in expected.logprobs]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(("options", "num_kept"), [({}, 6), ({"top_p": 0.7}, 3), ({"top_k": 4}, 4)])
def test_the_portable_stream_samples_the_models_distribution(options, num_kept, tmp_path):
    chances = {5: 0.3, 700: 0.25, 6: 0.2, 256: 0.15, 999: 0.07, 255: 0.03}  # within blocks, and at their edges

    class Fixed(Probe):
        def on_step_output(self, ticket, logits):
            probs = torch.zeros_like(logits)
            probs[list(chances)] = torch.tensor(list(chances.values()))
            return probs.log()

    folder = save_language_model("llama", tmp_path, vocab_size=1000, num_hidden_layers=1)
    with Omni(folder, platform="cpu", probes=[Fixed()]) as omni:
        [result] = omni.chat({"prompt": "a"}, n=32, seed=0, max_tokens=60, generator_device="portable", **options)
    tokens = [token for output in result.outputs for token in output.token_ids]
    kept = list(chances)[:num_kept]
    counts = [tokens.count(token) for token in kept]
    total_chance = sum(chances[token] for token in kept)
    assert sum(counts) == len(tokens) == 32 * 60
    assert stats.chisquare(counts, [chances[token] / total_chance * len(tokens) for token in kept]).pvalue > 1e-3


def test_the_portable_stream_follows_its_definition():
    def mix(word):
        word = (word ^ word >> 16) * 0x21F0AAAD % 2**32
        word = (word ^ word >> 15) * 0x735A2D97 % 2**32
        return word ^ word >> 15

    source = get_platform("cpu").noise(2**62, "portable")
    for draw in range(2):
        digest = hashlib.blake2b(f"{2**62} {draw}".encode(), digest_size=8).digest()
        first, second = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")
        expected = [((mix(mix(index ^ first) ^ second) >> 9) + 0.5) / 2**23 for index in range(500)]
        assert source.other(torch.rand, (500,)).tolist() == expected


def test_the_cpus_kernel_draws_torchs_own_noise():
    if not exponential._works():
        pytest.skip("there is no C compiler")
    ours = exponential.TunedHostNoise(2**40 + 5)
    generator = torch.Generator().manual_seed(2**40 + 5)
    for count in (1, 311, 312, 313, 151_936):
        assert torch.equal(ours.exponential(count), torch.empty(count).exponential_(generator=generator))
    assert torch.equal(ours.other(torch.rand, 3), torch.rand(3, generator=generator))  # this splits a pair of words
    assert torch.equal(ours.exponential(700), torch.empty(700).exponential_(generator=generator))
