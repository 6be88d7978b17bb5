"""Parity without the runtime."""

import copy
import json

import pytest
import torch
from torch import nn

import omni_parity
from omni_core import SetupError
from omni_sim import backend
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
