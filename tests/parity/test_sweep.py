"""The sweep ranks speed-ups and chooses among them, and a check holds a declared lossy change to its budget."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from omni_core import SetupError
from omni_cpu.kernels.quantized import PackedQuantizedWeight
from omni_parity.budget import parse_budget
from omni_parity.sweep import procedure
from omni_parity.sweep.layers import exempt_patterns
from omni_parity.sweep.report import conclusions
from omni_parity.sweep.schema import Row, Sweep
from omni_parity.target import Target
from parity.comparing import check, kinds_and_ops, shared_recording, sweep_here
from support.helpers import omni

INT8, INT4 = "cpu/float32,quantization=int8", "cpu/float32,quantization=int4"
SENSITIVE = "model.layers.1.mlp.down_proj"
REPLY = {"prompt": "Hello there", "seed": 0, "max_tokens": 6}


def test_it_ranks_int4_below_int8_and_finds_a_planted_layer_whose_exemption_recovers_the_accuracy(llama, tmp_path):
    """The layer has a huge weight in each group, for an input that is always zero. So only rounding notices it."""
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][::32] = 0
    weights[f"{SENSITIVE}.weight"][:, ::32] = 60
    save_file(weights, folder / "model.safetensors")

    sweep = sweep_here(folder, [INT4, INT8], {"max_tokens": 6}, {"kl": 0.01})
    rows = {row.name: row for row in sweep.rows}
    mended = f"{INT8},quantization_exempt=model.{SENSITIVE}"
    assert list(rows).index(mended) < list(rows).index(INT8) < list(rows).index(INT4)
    assert list(rows[INT8].costly_modules) == [f"model.{SENSITIVE}"]
    kl = {name: row.accuracy["kl"].mean for name, row in rows.items() if row.accuracy}
    assert kl["rounding alone"] < 1e-6 < kl[mended] < kl[INT8] / 10
    assert rows[INT8].over_budget
    assert not rows[mended].over_budget
    assert (len(sweep.inputs), sweep.num_held_out) == (6, 3)
    assert rows[mended].held_out_accuracy["kl"].mean < 0.01
    assert sweep.choice in (mended, "cpu/float32")


def test_the_choice_is_the_fastest_that_also_fits_on_the_held_out_inputs():
    rows = [
        Row(name="plain", role="reference", speedup=1),
        Row(name="too coarse", role="candidate", speedup=4, over_budget=["kl is 1"]),
        Row(name="lucky", role="candidate", speedup=3, held_out_over_budget=["kl is 2"]),
        Row(name="slower", role="candidate", speedup=1.5),
        Row(name="sound", role="candidate", speedup=2, flags="--quantization int8"),
    ]
    sweep = Sweep(model="m", kind="chat", inputs=["a"], num_held_out=2, budget={"kl": 0.1}, rows=rows)
    procedure._choose(sweep)
    assert conclusions(sweep) == [
        "lucky fits, but not on the held-out inputs: kl is 2",
        "the fastest that fits the budget, also on 2 inputs that were held back, is sound; use: --quantization int8",
    ]


def test_the_presets_for_pictures_stand_beside_rounding_and_another_seed(tiny):
    sweep = sweep_here(tiny["sd"], [], {"num_inference_steps": 2}, {}, text="a cat")
    rows = {row.name: row for row in sweep.rows}
    psnr = [rows[name].accuracy["psnr"].mean for name in ("rounding alone", INT8, INT4, "another seed")]
    assert psnr == sorted(psnr, reverse=True)
    assert rows["cpu/bfloat16"].flags == "--platform cpu --dtype bfloat16"
    assert "no step cache for UNet" in rows["cpu/float32,step_cache=first_block"].failure


def test_the_command_writes_a_table_and_its_files(bert, tmp_path):
    (tmp_path / "texts.txt").write_text("a cat\ntwo dogs\nthree birds\n")
    arguments = ["--reference", "cpu", "--candidate", "cpu,quantization=int8", "--budget", "cosine=0.9", "--rounds", 1]
    files = ["--file", "texts.txt", "--json", "sweep.json", "--html", "sweep.html"]
    done = omni("parity", "sweep", bert, *arguments, *files, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Cosine (worst)" in done.stdout
    sweep = json.loads((tmp_path / "sweep.json").read_text())
    assert (sweep["format"], sweep["inputs"], sweep["num_held_out"]) == (1, ["a cat", "two dogs"], 1)
    assert 0.9 < sweep["rows"][-1]["accuracy"]["cosine"]["worst"] < 1
    assert INT8 in (tmp_path / "sweep.html").read_text()


@pytest.mark.parametrize("text", ["kl", "kl=-1", "loss=1", "top_token=97", "psnr=nan", ""])
def test_a_budget_that_means_nothing_is_refused(text):
    with pytest.raises(SetupError, match="--budget"):
        parse_budget(text)


def test_a_declared_lossy_change_is_a_cause_only_over_its_budget(llama):
    recording = shared_recording(llama, REPLY)
    with Target(str(llama), platform="cpu", quantization="int8") as target:
        report = target.check(recording)
        strict = target.check(recording, budget={"kl": 1e-9})
        with pytest.raises(SetupError, match="this model's measures are: kl, top_token"):
            target.check(recording, budget={"psnr": 30})
    assert (report.verdict, report.cases[0].lossy.transforms) == ("rounding", ["quantization"])
    assert strict.verdict == "differs"
    assert "(quantization) costs too much: kl is" in strict.causes[0].evidence


def test_a_budget_holds_for_two_targets_with_no_lossy_change(bert):
    recording = shared_recording(bert, {"input": "a cat sat"})
    with Target(str(bert), platform="cpu", dtype="bfloat16") as target:
        loose, strict = (target.check(recording, budget={"cosine": limit}) for limit in (0.9, 1))
    assert (loose.verdict, loose.cases[0].budget.is_within_budget) == ("rounding", True)
    assert (strict.verdict, kinds_and_ops(strict)) == ("differs", [("precision", None)])
    assert "where the budget is 1" in strict.causes[0].evidence


def test_a_broken_kernel_is_found_beneath_quantization(bert, monkeypatch):
    recording = shared_recording(bert, {"input": "a cat sat"})
    assert check(recording, platform="sim", quantization="int8").verdict == "rounding"
    report = check(recording, platform="sim", quantization="int8", sim_faults="scale_omitted")
    assert kinds_and_ops(report) == [("kernel", "scaled_dot_product_attention")]

    linear = PackedQuantizedWeight.linear
    with Target(str(bert), platform="cpu", quantization="int8") as target:
        assert target.check(recording).verdict == "rounding"
        monkeypatch.setattr(PackedQuantizedWeight, "linear", lambda *arguments: linear(*arguments) * 1.002)
        assert kinds_and_ops(target.check(recording)) == [("kernel", "linear")]


def test_a_layer_that_is_costly_in_most_blocks_becomes_one_pattern():
    layers = ["head", *(f"layers.{block}.{part}" for block in range(4) for part in ("v", "out.0"))]
    costly = ["layers.3.v", "head", "layers.0.v", "layers.1.out.0", "layers.1.v", "layers.2.out.0"]
    assert exempt_patterns(costly, layers) == ["layers.*.v", "head", "layers.1.out.0", "layers.2.out.0"]
