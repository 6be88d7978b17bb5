"""Models with recurrent layers, experts or Phi's long positions give stock's tokens on the packed path."""

from functools import cache

import pytest
import torch
import transformers

from omni_core import Engine, Omni, Probe, SetupError
from omni_cpu.kernels.recurrent import NativeRecurrence
from omni_transformers.cache.state_cache import slot_bytes
from parity.comparing import check, kinds_and_ops, record
from support.helpers import drain
from support.paged import OpenEngine
from sweeps.text_models import save_causal_model

# One of each kind of layer: gated delta with experts, Mamba-2, short convolutions, Kimi's delta, and Mamba alone.
KINDS = ["qwen3_5_moe_text", "nemotron_h", "lfm2", "kimi_linear", "mamba"]
OTHERS = """bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba lara_mini lfm2_moe lfm3 mamba2
olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_text qwen3_next zamba"""
EVERY_KIND = [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS.split())]
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
SHARED = [7 + 5 * index for index in range(35)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        save_causal_model(kind, folder)
        return folder

    return saved


@cache
def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def check_against_stock(results, folder):
    for result in results:
        ids = torch.tensor([result.request.prompt])
        options = {"max_new_tokens": result.request.max_tokens, "eos_token_id": -1, "output_logits": True}
        made = stock_model(folder).generate(ids, attention_mask=ids**0, return_dict_in_generate=True, **options)
        assert result.token_ids == made.sequences[0, ids.shape[1] :].tolist()
        expected = torch.cat(made.logits).log_softmax(-1).amax(-1).tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=2e-3)


def run(opened, prompts, max_tokens=5):
    """Run some prompts together, and check the pages and slots after every step."""
    opened.engine.add([{"prompt": prompt} for prompt in prompts], max_tokens=max_tokens, **GREEDY)
    results = []
    while opened.engine.has_unfinished():
        results += [each for each in opened.engine.step() if hasattr(each, "outputs")]
        opened.check_pages()
    assert [result.finish_reason for result in results] == ["length"] * len(prompts)
    return results


def cached_tokens(results):
    return [result.outputs[0].cached_tokens for result in results]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_chunks_prefix_hits_and_preemption(kind, saved, platform):
    folder = saved(kind)
    with OpenEngine(folder, platform=platform, max_num_seqs=4, max_num_batched_tokens=20) as opened:
        [first] = run(opened, [[*SHARED, *range(20, 40)]], max_tokens=12)
        assert first.fast_paths["packed batches"] == first.fast_paths["decoding graphs"] == "on"
        turn = run(opened, [[*first.request.prompt, *first.token_ids, 9]], max_tokens=3)
        assert cached_tokens(turn) == [64]  # which is in the reply
        branches = run(opened, [[*SHARED[:20], 3]]) + run(opened, [[*SHARED[:20], 4, 5], SHARED[:20] + SHARED, [6]])
        assert sorted(cached_tokens(branches)) == [0, 0, 16, 16]  # the first saves a state where it branches off

        opened.engine.add([{"prompt": SHARED[: 9 * size]} for size in (1, 2, 3)], max_tokens=9, **GREEDY)
        opened.fail_a_wait(2)
        for _ in range(6):
            opened.engine.step()
        opened.engine.scheduler._caches[0].note_shortage()
        suspended = list(drain(opened.engine).values())
        assert opened.num_suspended == 1
        opened.check_pages()
    check_against_stock([first, *turn, *branches, *suspended], folder)


@pytest.mark.parametrize("stages", [1, 2])
def test_more_sequences_than_there_are_slots_for(stages, saved, platform):
    folder = saved("qwen3_5_text")
    with OpenEngine(
        folder, stages, platform=platform, kv_cache_memory_bytes=60_000 // stages, max_num_seqs=8
    ) as opened:
        states = opened.runners[0]._decoder.packed.paged_cache.states
        assert states.pool.num_pages < 16
        assert sum(store.nbytes for store in states.stores) < 60_000 // stages
        results = run(opened, [[*SHARED[:18], *[index] * index] for index in range(4, 14)], max_tokens=20)
    check_against_stock(results, folder)


def test_a_cache_that_cannot_hold_one_sequences_states(saved):
    with pytest.raises(SetupError, match=r"recurrent states of one sequence need .* raise kv_cache_memory_bytes"):
        Omni(saved("mamba"), platform="cpu", kv_cache_memory_bytes=4 * slot_bytes([(64, 8)]))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3_5_moe_text", {}), ("nemotron_h", {}), ("gpt_oss", {}), ("qwen3_moe", {"quantization": "int8"})],
)
def test_a_step_is_one_graph_launch(kind, settings, saved):
    with Engine(saved(kind), platform="sim", max_num_seqs=4, **settings) as engine:
        engine.add([{"prompt": SHARED[:size]} for size in (3, 9, 20)], max_tokens=9, **GREEDY)
        for _ in range(3):
            engine.step()
        torch.sim.reset_counters()
        engine.step()
        counters = torch.sim.counters()
    assert (counters.graph_launches, counters.syncs) == (1, {"event": 1})


@pytest.mark.parametrize("drafts_itself", [False, True])
def test_a_wrong_draft_is_taken_back(drafts_itself, saved, platform):
    folder = saved("qwen3_5_text")
    settings = {"speculative_model": str(folder)} if drafts_itself else {"speculative_method": "ngram"}
    fields = {"temperature": 0.2} if drafts_itself else {"logit_bias": {4: 9, 5: 9, 6: 9}}
    requests = [{"prompt": [4, 5, 6] * 5, "seed": seed, **fields} for seed in (1, 2)]
    replies = []
    for each in ({}, settings):
        with Omni(folder, platform=platform, max_num_seqs=8, **each) as omni:
            results = omni.chat(requests, max_tokens=40, ignore_eos=True)
        replies.append([result.token_ids for result in results])
    assert replies[0] == replies[1]
    outputs = [result.outputs[0] for result in results]
    assert 0 < sum(each.accepted_draft_tokens for each in outputs) < sum(each.draft_tokens for each in outputs)


@pytest.mark.parametrize(
    ("kind", "released", "own"),
    [
        (
            "qwen3_5_text",
            "v1:1ee9c2e2e9d29d5c:340ee51eedb3cae25cc4f01ba0de94e2",
            "v3:3f5ceedb65ace472:56871b69bea11bb1e70f4aec43a402e3",
        ),
        (
            "nemotron_h",
            "v1:735f83e3c8eb1964:6ef31add47da7b7d4d7a06dc7b92b6ac",
            "v3:71af750f16c133eb:8de1840cebc59fb689b3d71d16f08914",
        ),
    ],
)
def test_the_bit_exact_mode_has_one_form_and_keeps_the_released_one(kind, released, own, saved):
    def digest(neighbours=(), **settings):
        with Omni(saved(kind), bit_exact=True, **{"platform": "cpu", "max_num_seqs": 2, **settings}) as omni:
            requests = [{"prompt": prompt} for prompt in ("Over the hills", *neighbours)]
            return omni.chat(requests, max_tokens=6, temperature=0, logprobs=True)[0].digest

    assert digest(digest_version="v1") == released
    assert digest() == digest(["ab"], platform="sim", max_num_batched_tokens=5) == own


@pytest.mark.parametrize("settings", [{}, {"stages": 2}, {"speculative_method": "ngram"}], ids=str)
def test_phi_computes_a_sequence_again_once_it_is_long(settings, saved, platform):
    folder = saved("phi3")  # its frequencies change after 16 tokens
    with OpenEngine(folder, platform=platform, max_num_seqs=8, max_num_batched_tokens=12, **settings) as opened:
        results = run(opened, [SHARED[:16], [4, 5, 6] * 4], max_tokens=9) + run(opened, [SHARED[:17], SHARED, [3]])
    assert results[0].fast_paths["packed batches"] == "on"
    check_against_stock(results, folder)


def test_the_compiler_keeps_a_hybrids_block_whole(saved, monkeypatch):
    def compiler(graph, inputs):
        called.add(tuple(str(node.target).split(".")[1] for node in graph.graph.nodes if "omni_" in str(node.target)))
        return graph.forward

    called = set()
    compile_stock = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda block, **options: compile_stock(block, backend=compiler, **options))
    with Omni(saved("qwen3_5_moe_text"), platform="sim", compile=True, max_num_seqs=2) as omni:
        check_against_stock(omni.chat({"prompt": SHARED}, max_tokens=3, **GREEDY), saved("qwen3_5_moe_text"))
    assert called == {("convolve", "recur"), ("packed_attention",)}


def test_a_wrong_kernel_steps_down_and_parity_names_one_that_goes_wrong_later(saved, monkeypatch):
    def without_decay(self, query, key, value, decay, *others):
        return recur(self, query, key, value, decay * 0, *others)

    class Plant(Probe):
        def attach(self, modules):
            monkeypatch.setattr(NativeRecurrence, "recur", without_decay)

    recur = NativeRecurrence.recur
    folder = saved("qwen3_5_text")
    recording = record(folder, {"prompt": SHARED[:9], "max_tokens": 2, "temperature": 0})
    assert check(recording, platform="cpu").verdict in ("identical", "rounding")
    assert kinds_and_ops(check(recording, platform="cpu", probes=[Plant()])) == [("kernel", "recur")]
    with Omni(folder, platform="cpu") as omni:
        results = omni.chat({"prompt": SHARED}, max_tokens=3, **GREEDY)
    assert results[0].fast_paths["recurrent layers in C"].startswith("off")
    check_against_stock(results, folder)
