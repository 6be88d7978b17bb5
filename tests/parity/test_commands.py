import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from omni_core import DeviceLostError
from omni_core.cli import main
from omni_parity.capture.stored.recording import load


@pytest.fixture
def parity(tmp_path, monkeypatch, capsys):
    """Runs `omni parity` in this process, and gives its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["omni", "parity", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, capsys.readouterr()

    return run


def test_a_check_finds_a_fault_proves_it_and_reproduces_it(parity, tiny, tmp_path):
    status, printed = parity("record", tiny["ddpm"], "--on", "cpu", "--steps", 2, "--seeds", "0,1", "-o", "recording")
    assert status == 0, printed.err
    files = ["--json", "report.json", "--html", "report.html", "-o", "sheet.png"]
    status, printed = parity("check", "recording", "--on", "sim:1/float32", "--sim-faults", "group_norm_eps", *files)
    assert status == 1, printed.err
    assert printed.out.startswith("differs: sim:1/float32 against cpu/float32")
    assert len(printed.out.splitlines()) <= 24
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width > 3 * 256

    report = json.loads((tmp_path / "report.json").read_text())
    [cause] = report["causes"]
    expected = {"kind": "kernel", "op": "group_norm", "module": "unet.down_blocks.0.resnets.0.norm1", "step": 1}
    assert cause.items() >= expected.items()
    assert cause["gap_closed"] > 0.99
    worst, other = report["cases"]
    assert worst["gap"] >= other["gap"]

    # Users' programs read these keys.
    assert set(report) == {
        *("verdict", "causes", "kind", "model", "reference", "candidate", "not_checked", "cases"),
        *("candidate_model", "reference_cost", "candidate_cost", "seconds", "summary"),
        *("reference_fast_paths", "candidate_fast_paths"),
    }
    assert report["candidate_cost"]["seconds"] < report["seconds"]
    assert report["reference_cost"]["memory_bytes"] > report["candidate_cost"]["memory_bytes"] > 2e6  # the weights
    assert set(cause) == {
        *("kind", "module", "op", "step", "evidence", "calls", "modules", "steps"),
        *("gap_before", "gap_after", "gap_closed", "reproducer", "reproduces"),
    }
    assert set(worst) == {
        *("verdict", "causes", "seed", "request", "gap", "output"),
        *("steps", "map", "notes", "not_checked", "setup", "checked"),
        *("number", "is_equal", "is_examined", "accuracy"),
    }
    assert set(worst["output"]) == {"psnr", "ssim", "largest_difference", "relative_error", "two_seeds_error"}
    assert set(worst["steps"][0]) == {"step", "error", "mended_error", "band"}
    assert set(worst["setup"][0]) == {"name", "reference", "candidate", "material"}

    assert cause["reproduces"]
    without_the_fault = subprocess.run([sys.executable, cause["reproducer"]], env=os.environ | {"OMNI_SIM_FAULTS": ""})
    assert without_the_fault.returncode == 0


def test_record_here_and_check_there(parity, llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\nWhy?\n")
    (tmp_path / "here").symlink_to(llama)
    flags = ["--file", "prompts.txt", "--max-tokens", 3, "--seed", 0, "-o", "chat.parity"]
    status, printed = parity("record", "here", "--on", "cpu", *flags)
    assert status == 0, printed.err
    (tmp_path / "here").rename("there")

    status, printed = parity("check", "chat.parity", "--on", "cpu/bfloat16", "--model", "there")
    assert status == 0, printed.out + printed.err
    assert printed.out.count("\nrounding ") == 2


def test_a_recording_is_fit_to_hand_on_and_no_report_replaces_an_input(parity, bert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = shutil.copytree(bert, tmp_path / "private/bert")
    assert parity("record", model, "--on", "cpu", "--prompt", "a", "-o", "r")[0] == 0
    (tmp_path / "plain").touch()
    assert (tmp_path / "r").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert load(tmp_path / "r").model == "~/private/bert"
    assert parity("check", "r", "--on", "cpu", "--json", "r.json", "--html", "r.html")[0] == 0
    assert "private" not in (tmp_path / "r.json").read_text() + (tmp_path / "r.html").read_text()

    for arguments in (
        ["check", "r", "--on", "cpu", "--json", model / "config.json"],
        ["sweep", model, "--candidate", "cpu,lora_modules=a=plain", "--json", "plain"],
        ["record", model, "--on", "cpu,lora_modules=a=plain", "-o", "plain"],
    ):
        status, printed = parity(*arguments)
        assert (status, "it is an input" in printed.err) == (2, True)


def test_a_file_that_is_no_recording_is_refused_in_one_line(parity, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    status, printed = parity("check", "prompts.txt", "--on", "cpu")
    [line] = printed.err.splitlines()
    assert status == 2
    assert "not a parity recording" in line


def test_targets_take_settings_and_the_report_says_what_they_cost(parity, tiny, tmp_path):
    status, printed = parity("record", tiny["ddpm"], "--on", "cpu,tuned=false", "--steps", 3, "--seed", 0, "-o", "r")
    assert "recording takes about" in printed.err
    on = "sim/float32, sim-faults=group_norm_eps,scale_omitted,host_ops=group_norm,scaled_dot_product_attention"
    status, printed = parity("check", "r", "--on", on, "--json", "report.json")
    assert status == 0, printed.out + printed.err
    assert "the check takes about" in printed.err
    assert "against cpu/float32,tuned=false:" in printed.out
    assert "cost: a run takes" in printed.out
    setup = json.loads((tmp_path / "report.json").read_text())["cases"][0]["setup"]
    assert {"name": "setting.tuned", "reference": False, "candidate": True, "material": False} in setup
    assert torch.backends.cpu.get_cpu_capability() in load(tmp_path / "r").setup.facts["instruction sets"]


def test_a_budget_that_is_too_small_names_the_size_that_would_do(parity, tiny):
    flags = ["--on", "cpu", "--steps", 20, "--seed", 0, "-o", "r", "--max-size"]
    _, printed = parity("record", tiny["ddpm"], *flags, "100kB")
    [enough] = re.findall(r"--max-size (\w+) would keep them", printed.err)
    _, printed = parity("record", tiny["ddpm"], *flags, enough)
    assert "warning" not in printed.err


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cpu,tunde=false", "did you mean 'tuned'"),
        ("cpu,tuned", "NAME=VALUE"),
        ("cpu,tuned=maybe", "bad setting: tuned"),
        ("cpu,tuned=true,tuned=false", "sets tuned twice"),
        ("cpu,dtype=float16", "PLATFORM[:INDEX][/DTYPE]"),
    ],
)
def test_a_bad_setting_of_a_target_is_refused_before_any_run(parity, target, message):
    status, printed = parity("run", "no-such-model", "--reference", "cpu", "--candidate", target)
    assert status == 2
    assert message in printed.err


@pytest.mark.parametrize("error", [ZeroDivisionError("a bug"), DeviceLostError("gone"), OSError("full"), SystemExit(1)])
def test_a_crash_of_parity_does_not_exit_as_differs_does(parity, error, monkeypatch):
    def crash(*arguments):
        raise error

    monkeypatch.setattr("omni_parity.cli.check_file", crash)
    status, printed = parity("check", "r", "--on", "cpu")
    assert status == 4
    assert "parity could not finish" in printed.err
