import json
import re
import sys

import pytest
from PIL import Image

from omni_core.cli import main
from support.helpers import omni, python
from support.pictures import ask, grey_levels, stock, stock_picture


def test_help_and_import_load_nothing_heavy():
    code = """
import atexit, sys, omni_core, omni_core.cli
heavy = lambda: {"torch", "diffusers", "transformers", "pydantic"} & set(sys.modules)
atexit.register(lambda: print(heavy()))
omni_core.cli.main()
"""
    output = python(code, "--help").stdout
    assert "generate" in output
    assert output.endswith("set()\n")
    python("import sys; from omni_core import *; get_platform('npu'); assert 'torch' not in sys.modules")


def test_generate(tiny, tmp_path):
    flags = ["--prompt", "a cat", "--seed", 4, "--steps", 3, "-n", 2, "--no-tuned"]
    done = omni("generate", tiny["sd"], *flags, "-o", tmp_path / "cat.png")
    assert done.returncode == 0
    loading, *details, ready = done.stderr.splitlines()
    assert all(line.startswith(("omni: placement: ", "omni: loading ")) for line in details)
    assert re.match(rf"omni: loading {tiny['sd']} on cpu:0 \(.+\), in float32", loading)
    assert re.match(r"omni: ready in [\d.]+ s: up to 8 ", ready)
    assert "cat-1.png: 16x16, seed 5" in done.stdout
    with Image.open(tmp_path / "cat-1.png") as saved:
        assert grey_levels(saved, stock_picture(stock(tiny["sd"]), ask("sd", 5))) <= 1
        assert json.loads(saved.text["omni"])["request"]["seed"] == 5


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("frobnicate", 2, "No such command"),
        ("generate {sd}", 2, "--output"),
        ("generate {sd} -o a.png --seed x", 2, "seed"),
        ("generate {sd} -o a.png", 2, "needs a prompt"),
        ("generate {sd} -o a.txt", 2, ".png"),
        ("generate {sd} -o nowhere/a.png", 2, "cannot write"),
        ("generate {sd} -o a.png --platform tpu", 2, "no platform named 'tpu'"),
        ("generate ./missing -o a.png", 2, "not a folder"),
        ("generate {sd} -o a.png --prompt a --width 16777216 --height 16777216", 1, "allocate"),
        ("parity run {sd} --reference cpu --candidate cpu/int4", 2, "int4"),
        ("parity run {sd} --reference cpu:3 --candidate cpu", 2, "no device"),
    ],
)
def test_a_failure_is_one_last_line_and_a_status(tiny, tmp_path, monkeypatch, capsys, arguments, status, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["omni", *(word.format_map(tiny) for word in arguments.split())])
    with pytest.raises(SystemExit) as stop:
        main()
    *start_up, line = capsys.readouterr().err.splitlines()
    assert all(earlier.startswith(("omni: loading ", "omni: placement: ", "omni: ready ")) for earlier in start_up)
    assert cause in line
    assert stop.value.code == status
    assert list(tmp_path.iterdir()) == []


def test_version_and_help_with_a_commands_own_flags_in_groups_and_its_true_defaults():
    assert re.fullmatch(r"omni-core \d\S+\n", omni("--version").stdout)
    own, every, serve = (
        omni(*words.split()).stdout for words in ("embed --help", "embed --help-all", "serve --help-all")
    )
    assert re.search(r"^Request:\n  --prompt-name.*^Model and device:\n.*--max-model-len", own, re.M | re.S)
    for flag in ("--lora-modules", "--step-cache", "--max-input-pixels", "--pipeline-parallel-size"):
        assert flag not in own
        assert flag in every
    assert "--port" not in every
    assert "The executor: inline, process or ray. Default: process." in " ".join(serve.split())
