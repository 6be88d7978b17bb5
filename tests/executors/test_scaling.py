import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from omni_core import Engine, Omni, SetupError
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.pictures import ask, grey_levels
from support.saboteur import Diary
from support.texts import SMOL
from support.toy import ToyPlugin

PROMPTS = [f"Say something about the number {number}." for number in range(8)]


@pytest.mark.xdist_group("executors")
@pytest.mark.slow
def test_smollm2_on_two_stages(tmp_path):
    def replies(omni):
        greedy, seeded = ({"temperature": 0}, {"seed": 5, "top_p": 0.9})
        return [[r.token_ids for r in omni.chat(PROMPTS, max_tokens=12, **fields)] for fields in (greedy, seeded)]

    with Omni(SMOL) as omni:
        expected = replies(omni)
    with Omni(
        SMOL, probes=[diary := Diary(tmp_path)], distributed_executor_backend="ray", pipeline_parallel_size=2
    ) as omni:
        assert replies(omni) == expected
        resident = [psutil.Process(pid).memory_info().rss for pid in diary.read("weights")]
    layer, embedding, norm = 3_540_096, 49152 * 576, 576
    assert sorted(count for [[count, _]] in diary.read("weights").values()) == [
        n * layer + embedding + norm for n in (13, 17)
    ]
    assert max(resident) - min(resident) < 200e6
    first, second = (
        list(zip(starts, diary.read("end")[pid], strict=True)) for pid, starts in diary.read("start").items()
    )
    overlap = sum(max(min(a_end, b_end) - max(a, b), 0) for a, a_end in first for b, b_end in second)
    assert overlap > 0.2 * min(sum(end - start for start, end in passes) for passes in (first, second))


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
    model, settings = save_language_model(kind, tmp_path, **changes), {"pipeline_parallel_size": 2, **settings}
    fields, plugin = {"max_tokens": 8, "seed": 1}, ToyPlugin(settings["pipeline_parallel_size"])
    with Omni(model) as omni:
        expected = [result.token_ids for result in omni.chat(PROMPTS, **fields)]
    with Engine(
        model, plugins=[plugin], platform=platform, distributed_executor_backend="staged", **settings
    ) as engine:
        names, results = engine.add(PROMPTS, **fields), drain(engine)
    assert [results[name].token_ids for name in names] == expected


@pytest.mark.parametrize(
    ("kind", "stages", "settings", "cause"),
    [
        ("llama", 4, {}, "the model has 3 layers"),
        ("llama", 2, {"pipeline_layers": "2,2"}, "add up to the model's 3 layers"),
        ("bloom", 2, {}, "cannot be split|cannot load"),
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


@pytest.mark.slow
def test_replicas_give_the_pictures_of_one_process(tiny):
    requests = [ask("sd", seed) for seed in range(4)]
    with Omni(tiny["sd"]) as one, Omni(tiny["sd"], distributed_executor_backend="process", data_parallel_size=2) as two:
        pairs = zip(one.generate(requests), two.generate(requests), strict=True)
        assert max(grey_levels(first.images[0], second.images[0]) for first, second in pairs) <= 1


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
