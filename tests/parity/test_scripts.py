"""Parity without the runtime."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

import omni_parity
from omni_core import SetupError
from omni_sim import backend
from support.helpers import python
from support.pictures import stock
from support.texts import Stock


def test_a_plain_torch_script(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.ReLU(inplace=True))
    path = tmp_path / "r"

    def script(model, device="cpu", seed=1):
        torch.manual_seed(seed)
        return model(torch.randn(8, 32).to(device))

    with omni_parity.record(path, model):
        script(model)
    with omni_parity.assert_parity(path, model) as report:
        script(model)
    assert isinstance(report, dict)
    assert json.loads(json.dumps(report))["verdict"] == "identical"
    with omni_parity.check(path, model) as report:
        script(model, seed=2)
    assert [cause["kind"] for cause in report["causes"]] == ["noise"]
    with omni_parity.check(path, model) as report:
        script(model)
        script(model)
    assert report["verdict"] != "identical"

    backend.plant("layer_norm_eps")
    ported = copy.deepcopy(model).requires_grad_(False).to("sim")
    with (
        pytest.raises(AssertionError, match=r"kernel: layer_norm in model\.1"),
        omni_parity.assert_parity(path, ported),
    ):
        script(ported, "sim")
    with pytest.raises(SetupError, match="called none"), omni_parity.check(path, model):
        pass
    assert not model[0]._forward_hooks


def test_a_diffusers_script(tiny, tmp_path):
    def script(pipeline):
        pipeline("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="pt")

    pipeline = stock(tiny["sd"])
    with omni_parity.record(tmp_path / "r", pipeline):
        script(pipeline)
    with omni_parity.assert_parity(tmp_path / "r", pipeline.to("sim")):
        script(pipeline)
    backend.plant("scale_omitted")
    with omni_parity.check(tmp_path / "r", pipeline) as report:
        script(pipeline)
    assert [cause["op"] for cause in report["causes"]] == ["scaled_dot_product_attention"]
    report.save_html(tmp_path / "r.html")
    assert "scaled_dot_product_attention" in (tmp_path / "r.html").read_text()


def test_a_transformers_script(llama, tmp_path):
    oracle = Stock(llama)
    with omni_parity.record(tmp_path / "r", oracle.model):
        tokens = oracle.tokens("Hi", 5, seed=3)
    with omni_parity.assert_parity(tmp_path / "r", oracle.model.bfloat16()) as report:
        assert oracle.tokens("Hi", 5, seed=3) == tokens
    assert report["verdict"] == "rounding"
    assert report["cases"][0]["checked"]["module_outputs"] > 100


def test_every_call_has_figures_and_a_budget_holds_them_together(llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    batches = [torch.arange(5, 5 + length)[None] for length in (3, 9, 4)]

    def block():
        with torch.no_grad():
            return [model(ids, use_cache=False).logits.double() for ids in batches]

    with omni_parity.record(tmp_path / "recording", model):
        expected = block()
    model.bfloat16()
    errors = [((own - exact).norm() / exact.norm()).item() for own, exact in zip(block(), expected, strict=True)]
    with omni_parity.assert_parity(tmp_path / "recording", model, budget="kl=0.01,cosine=0.99") as report:
        block()
    assert [call["accuracy"]["error"] for call in report["cases"][0]["calls"]] == pytest.approx(errors, rel=0.01)
    assert report["summary"]["measures"]["error"]["worst_case"] == errors.index(max(errors)) + 1
    report.save_junit(tmp_path / "a.xml")
    assert "model, call 3: error" in (tmp_path / "a.xml").read_text()

    with pytest.raises(AssertionError, match="where the budget is"):  # noqa: SIM117
        with omni_parity.assert_parity(tmp_path / "recording", model, budget=f"error={max(errors) * 0.9}"):
            block()


USERS_TEST = """
import os, torch

def test_head(parity):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8).to(getattr(torch, os.environ["DTYPE"]))
    with parity(model, budget=os.environ["BUDGET"]):
        for size in (1, 2):
            model(torch.ones(size, 8, dtype=model.weight.dtype) / 3)
"""


def test_the_pytest_fixture_records_and_then_gates(tmp_path):
    (tmp_path / "test_port.py").write_text(USERS_TEST)
    script = """
import os, pytest
runs = [("float32", "error=1", []), ("float32", "error=1", ["--parity-record"]), ("bfloat16", "error=1e-6", [])]
codes = []
for dtype, budget, flags in [*runs, ("bfloat16", "error=0.1", ["--junitxml=a.xml"])]:
    os.environ.update(DTYPE=dtype, BUDGET=budget)
    codes.append(int(pytest.main(["-q", "-p", "omni_parity.pytest_plugin", *flags])))
print(codes)
"""
    assert python(script, cwd=tmp_path).stdout.splitlines()[-1] == "[1, 0, 1, 0]"
    assert "model, call 2: error" in (tmp_path / "a.xml").read_text()
    assert len(list(tmp_path.glob("parity/*.html"))) == 1
