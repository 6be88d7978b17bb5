import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from omni_core.cli import main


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
    assert set(report) == {"verdict", "causes", "kind", "model", "reference", "candidate", "not_checked", "cases"}
    assert set(cause) == {
        *("kind", "module", "op", "step", "evidence", "calls", "modules", "steps"),
        *("gap_before", "gap_after", "gap_closed", "reproducer", "reproduces"),
    }
    assert set(worst) == {
        *("verdict", "causes", "seed", "request", "gap", "output"),
        *("steps", "map", "notes", "not_checked", "setup", "checked"),
    }
    assert set(worst["output"]) == {"psnr", "ssim", "largest_difference"}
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


def test_a_file_that_is_no_recording_is_refused_in_one_line(parity, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    status, printed = parity("check", "prompts.txt", "--on", "cpu")
    [line] = printed.err.splitlines()
    assert status == 2
    assert "not a parity recording" in line
