import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from support.helpers import omni


def test_run_finds_a_fault_proves_it_and_reproduces_it(tiny, tmp_path):
    flags = ["--reference", "cpu", "--candidate", "sim:1/float32", "--sim-faults", "group_norm_eps", "--steps", 2]
    files = ["--seeds", "0,1", "--json", "report.json", "--html", "report.html", "-o", "sheet.png"]
    done = omni("parity", "run", tiny["ddpm"], *flags, *files, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("differs: sim:1/float32 against cpu/float32")
    assert len(done.stdout.splitlines()) <= 24
    report = json.loads((tmp_path / "report.json").read_text())
    [cause], gaps = report["causes"], [case["gap"] for case in report["cases"]]
    named = [cause[key] for key in ("kind", "op", "module", "step", "reproduces")]
    assert named == ["kernel", "group_norm", "unet.down_blocks.0.resnets.0.norm1", 1, True]
    assert (cause["gap_closed"] > 0.99, len(gaps), gaps[0] >= gaps[1]) == (True, 2, True)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width > 3 * 256
    for faults, status in (("group_norm_eps", 1), ("", 0)):
        script = subprocess.run(
            [sys.executable, cause["reproducer"]], cwd=tmp_path, env=os.environ | {"OMNI_SIM_FAULTS": faults}
        )
        assert script.returncode == status


@pytest.mark.slow
def test_record_here_and_check_there(llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\nWhy?\n")
    flags = ["--file", "prompts.txt", "--max-tokens", 3, "-o", "chat.parity"]
    assert omni("parity", "record", llama, "--on", "cpu", *flags, cwd=tmp_path).returncode == 0
    done = omni("parity", "check", "chat.parity", "--on", "cpu/bfloat16", "--model", llama, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("\nrounding ")) == (0, 2), done.stdout + done.stderr
    refused = omni("parity", "check", "prompts.txt", "--on", "cpu", cwd=tmp_path)
    assert (refused.returncode, refused.stderr.count("\n"), "not a parity recording" in refused.stderr) == (2, 1, True)
