"""Several stages or replicas give the results of one worker."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omni_core import Engine, Omni, SetupError
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.pictures import ask, grey_levels
from support.saboteur import WeightCensus
from support.texts import SMOL
from support.toy import ToyPlugin

PROMPTS = [f"Say something about the number {number}." for number in range(8)]


@pytest.mark.xdist_group("executors")
@pytest.mark.slow
def test_smollm2_on_two_stages(tmp_path):
    def replies(omni):
        greedy = omni.chat(PROMPTS, max_tokens=12, temperature=0)
        sampled = omni.chat(PROMPTS, max_tokens=12, seed=5, top_p=0.9)
        return [result.token_ids for result in greedy + sampled]

    with Omni(SMOL) as omni:
        expected = replies(omni)
    census = WeightCensus(tmp_path)
    with Omni(SMOL, probes=[census], distributed_executor_backend="ray", pipeline_parallel_size=2) as omni:
        assert replies(omni) == expected

    layer = 3_540_096
    embedding_and_norm = 49152 * 576 + 576
    shares = [13 * layer + embedding_and_norm, 17 * layer + embedding_and_norm]
    assert sorted(count for [count] in census.read("weights").values()) == shares
    assert census.read("alive") == census.read("weights")  # no worker keeps the other's layers


WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    ("kind", "changes", "settings"),
    [
        ("llama", {}, {"pipeline_parallel_size": 3}),
        ("llama", {"tie_word_embeddings": True}, {"pipeline_layers": "1,2", "deterministic": True}),
        ("gemma3_text", {**WINDOWED, "tie_word_embeddings": False}, {}),
        ("gpt2", {"head_dim": None}, {"pipeline_parallel_size": 3}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, {}),
    ],
)
def test_architectures_split_into_stages(kind, changes, settings, platform, tmp_path):
    model = save_language_model(kind, tmp_path, **changes)
    settings = {"pipeline_parallel_size": 2, **settings}
    plugin = ToyPlugin(settings["pipeline_parallel_size"])
    fields = {"max_tokens": 8, "seed": 1}
    with Omni(model) as omni:
        expected = [result.token_ids for result in omni.chat(PROMPTS, **fields)]
    with Engine(
        model, plugins=[plugin], platform=platform, distributed_executor_backend="staged", **settings
    ) as engine:
        names = engine.add(PROMPTS, **fields)
        results = drain(engine)
    assert [results[name].token_ids for name in names] == expected


@pytest.mark.parametrize(
    ("kind", "stages", "settings", "cause"),
    [
        ("llama", 4, {}, "the model has 3 layers"),
        ("llama", 2, {"pipeline_layers": "2,2"}, "add up to the model's 3 layers"),
        ("bloom", 2, {}, "^BloomForCausalLM cannot be split into pipeline stages: a stage computes many requests"),
    ],
)
def test_a_model_that_cannot_be_split_says_so(kind, stages, settings, cause, tmp_path):
    with pytest.raises(SetupError, match=cause):
        Engine(
            save_language_model(kind, tmp_path),
            plugins=[ToyPlugin(stages)],
            distributed_executor_backend="staged",
            **settings,
        )


def test_replicas_give_the_pictures_of_one_process(tiny):
    requests = [ask("ddpm", seed) for seed in range(4)]
    with Omni(tiny["ddpm"]) as one:
        expected = one.generate(requests)
    with Engine(tiny["ddpm"], distributed_executor_backend="process", data_parallel_size=2) as two:
        names = two.add(requests)
        assert two.step() == []
        assert {job.replica for job in two.scheduler.running} == {0, 1}
        results = drain(two)
    for name, alone in zip(names, expected, strict=True):
        assert grey_levels(results[name].images[0], alone.images[0]) <= 1


@pytest.mark.slow
def test_killing_a_node_under_load_loses_no_request(llama):
    """In a network namespace, as Ray's test cluster looks up a name."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    script = Path(__file__).with_name("two_nodes.py")
    done = subprocess.run(
        ["unshare", "-rn", sys.executable, script, llama], capture_output=True, text=True, timeout=240
    )
    assert "48 equal, 1 lost, 2 ready" in done.stdout, done.stdout + done.stderr[-3000:]
