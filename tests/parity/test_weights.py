"""Weights under other names, or in other forms, are matched or listed. They do not make it another model."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import omni_parity
from omni_bitexact.narrow_weight import NarrowWeight
from omni_core import SetupError
from omni_parity.ops.backend import on_host
from omni_parity.ops.checks.transfers import find_transfer_fault

# diffusers and transformers import torchao if they find it, so it is kept off the path of all other tests.
TORCHAO = Path(sys.prefix, "torchao")


@pytest.fixture
def recorded(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).requires_grad_(False)
    x = torch.randn(4, 64)
    with omni_parity.record(tmp_path / "r", model):
        model(x)

    def check(candidate):
        with omni_parity.check(tmp_path / "r", candidate) as report:
            candidate(x)
        return report

    return copy.deepcopy(model), check


def test_weights_under_other_names_are_matched_by_their_values(recorded):
    model, check = recorded
    report = check(nn.Sequential(model))
    assert report["verdict"] == "identical"
    renamed = {row["reference"]: row["candidate"] for row in report["cases"][0]["setup"]}
    assert renamed["model.2.weight"] == "model.0.2.weight"
    assert report["cases"][0]["checked"]["module_outputs"] == 4

    model[1].forward = torch.relu
    assert [cause["module"] for cause in check(nn.Sequential(model))["causes"]] == ["model.0.1"]


@pytest.mark.parametrize("is_tied_in_recording", [True, False])
def test_a_tie_that_is_undone_is_no_cause_until_the_copy_changes(is_tied_in_recording, tmp_path):
    torch.manual_seed(0)
    tied = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))).requires_grad_(False)
    tied[11].weight = tied[0].weight
    untied = copy.deepcopy(tied)
    untied[11].weight = nn.Parameter(tied[0].weight.clone(), requires_grad=False)
    reference, candidate = (tied, untied) if is_tied_in_recording else (untied, tied)
    x = torch.randn(4, 8)

    def check():
        with omni_parity.record(tmp_path / "r", reference):
            reference(x)
        with omni_parity.check(tmp_path / "r", candidate) as report:
            candidate(x)
        return report

    report = check()
    assert report["verdict"] == "identical"
    assert [row["name"] for row in report["cases"][0]["setup"]] == ["tie of model.11.weight"]
    untied[11].weight[0] += 1
    assert [(cause["kind"], cause["module"]) for cause in check()["causes"]] == [("setup", "model.11")]


def with_torch_ao(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, dtype=torch.qint8)


def assert_names_the_quantisation(report):
    [cause] = report["causes"]
    assert cause["kind"] == "setup"
    assert "the form of 2 modules' weights is quantised as" in cause["evidence"]
    assert "(off by up to 0.00" in cause["evidence"]
    assert 1e-4 < report["cases"][0]["output"]["relative_error"] < 0.05


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_weights_that_torch_has_quantised_are_compared_and_named_as_the_cause(recorded):
    model, check = recorded
    assert_names_the_quantisation(check(with_torch_ao(model)))


@pytest.mark.skipif(not TORCHAO.is_dir(), reason="`make test` installs torchao, apart from the other packages")
def test_weights_that_torchao_has_quantised_are_too(tmp_path):
    script = """if True:
        import json, sys
        import torch
        import omni_parity
        sys.path.append(sys.argv[1])
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
        x = torch.randn(4, 64)
        with omni_parity.record("r", model):
            model(x)
        quantize_(model, Int8WeightOnlyConfig())
        with omni_parity.check("r", model) as report:
            model(x)
        print(json.dumps(report))
    """
    process = subprocess.run([sys.executable, "-c", script, TORCHAO], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert_names_the_quantisation(json.loads(process.stdout))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_another_model_is_still_refused_when_it_is_quantised(recorded):
    _, check = recorded
    other = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    with pytest.raises(SetupError, match="another model"):
        check(with_torch_ao(other))


def test_codes_that_parity_cannot_read_are_listed(recorded):
    class Int8Linear(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.register_buffer("scale", linear.weight.abs().max() / 127)
            self.register_buffer("codes", (linear.weight / self.scale).round().to(torch.int8))
            self.bias = linear.bias

        def forward(self, x):
            return nn.functional.linear(x, self.codes * self.scale, self.bias)

    model, check = recorded
    report = check(nn.Sequential(Int8Linear(model[0]), model[1], Int8Linear(model[2])))
    assert [cause["kind"] for cause in report["causes"]] == ["setup"]
    forms = {row["name"]: row["candidate"] for row in report["cases"][0]["setup"]}
    assert forms["form of model.0"] == forms["form of model.2"] == "quantised as int8"
    assert "not compared" in report["causes"][0]["evidence"]


def test_a_weight_that_is_kept_in_fewer_bits_is_read_by_its_values():
    weight = NarrowWeight(torch.ones(2, 2, dtype=torch.bfloat16))
    assert type(on_host(weight)) is torch.Tensor
    assert find_transfer_fault(weight, on_host(weight)) is None
