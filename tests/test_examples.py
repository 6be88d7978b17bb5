"""The example plugins, installed with entry points and used only through public names."""

import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from omni_core import Engine, Omni, SetupError, TransformInfo, get_platform
from support.helpers import drain, omni_in_process
from support.serving import Server
from support.toy import ToyPlugin

EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGINS = ("life_runner", "life_command", "priority_scheduler", "rounding_transform", "thread_executor")


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    metadata = tmp_path / "site/examples-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: examples\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[omni_core]\n" + "".join(f"{name} = {name}\n" for name in PLUGINS))
    for folder in (metadata.parent, EXAMPLES):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    importlib.invalidate_caches()


def run_command(*arguments):
    done = omni_in_process(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def life_board(seed, generations):
    """The game, played with NumPy."""
    board = get_platform("cpu").noise(seed).randn((64, 64)).numpy() > 0.5
    for _ in range(generations):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(board, 1, mode="wrap"), (3, 3))
        neighbours = windows.sum((2, 3)) - board
        board = (neighbours == 3) | (board & (neighbours == 2))
    return board


def test_the_scheduler_starts_urgent_requests_first():
    with ToyPlugin().open(scheduler="priority", max_num_seqs=1) as engine:
        for name, priority in zip("abcd", (5, 0, -5, 0), strict=True):
            engine.add({"request_id": name, "priority": priority})
        assert "".join(drain(engine)) == "cbda"


def test_the_life_runner(load):
    for result in load("life").generate([{"generations": 1}, {"generations": 4}], seed=1):
        expected = life_board(1, result.request.generations)
        np.testing.assert_array_equal(result.images[0], expected)
        assert result.data == {"population": expected.sum()}


def test_the_life_command():
    printed = run_command("life", "--seed", 3, "-n", 2, "--generations", 5, "--platform", "cpu")
    assert list(map(int, printed.split())) == [life_board(3, 5).sum(), life_board(4, 5).sum()]


def test_the_life_route():
    with Server({"life": "life"}) as server:
        reply = server.http.post("/v1/life", json={"seed": 3, "n": 2, "generations": 5})
        refusal = server.http.post("/v1/life", json={"generations": 0})
    assert reply.json() == {"seed": 3, "populations": [life_board(3, 5).sum(), life_board(4, 5).sum()]}
    assert refusal.status_code == 400
    assert "generations" in refusal.json()["error"]["message"]


def test_parity_compares_life(tmp_path):
    targets = ["--reference", "cpu", "--candidate", "sim"]
    run_command("parity", "run", "life", *targets, "--seed", 3, "--generations", 5, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["kind"] == "life"
    assert report["verdict"] == "identical"


def test_the_thread_executor_gives_the_replies_of_the_inline_one(llama):
    requests = [{"prompt": "a cat", "seed": seed, "max_tokens": 6, "ignore_eos": True} for seed in range(4)]
    with Omni(llama, platform="cpu") as omni:
        expected = [result.token_ids for result in omni.generate(requests)]
    with Engine(llama, platform="cpu", distributed_executor_backend="threads", data_parallel_size=2) as engine:
        ids = engine.add(requests)
        engine.step()
        assert {job.replica for job in engine.scheduler.running} == {0, 1}
        results = drain(engine)
    assert [results[name].token_ids for name in ids] == expected


def test_the_rounding_transform_gives_what_stock_gives_with_rounded_weights(llama, load):
    stock = transformers.AutoModelForCausalLM.from_pretrained(llama)
    prompt = [5, 17, 40]
    with torch.no_grad():
        exact = stock(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        for layer in stock.modules():
            if isinstance(layer, torch.nn.Linear):
                scale = layer.weight.abs().amax(1, keepdim=True) / 3
                layer.weight = torch.nn.Parameter((layer.weight / scale).round() * scale)
        rounded = stock(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)

    [result] = load(llama, rounding_bits=3).generate({"prompt": prompt}, max_tokens=1, temperature=0, logprobs=True)
    [choice] = result.logprobs
    assert choice.logprob == pytest.approx(rounded.max().item(), abs=1e-4)
    assert choice.logprob != pytest.approx(exact[choice.token_id].item(), abs=1e-3)
    assert result.transforms == (TransformInfo("rounding", "linear weights rounded to 3 bits", lossy=True),)
    assert result.settings["rounding_bits"] == 3


def test_the_rounding_plugin_refuses_a_dtype_that_conflicts(llama):
    with pytest.raises(SetupError, match="rounding_bits needs dtype float32"):
        Engine(llama, rounding_bits=4, dtype="bfloat16")


def test_the_runner_in_the_guide_runs():
    guide = (EXAMPLES.parent / "docs/plugins.md").read_text()
    code = guide.partition("```python\n")[2].partition("```")[0]
    names = {"__name__": "guide"}
    exec(code, names)
    assert names["result"].data == {"count": 5}
