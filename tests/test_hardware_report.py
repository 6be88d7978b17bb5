"""The hardware report: how it survives its checks, a quick part of the real ones, and what it runs without."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from omni_core import GeneratorNoise, get_platform
from support.helpers import python, wait_until

ROOT = Path(__file__).parents[1]
SCRIPT = [sys.executable, ROOT / "benchmarks/hardware.py"]

# A check's function must be importable in a new process, which those of a test module are not.
UNRULY_CHECKS = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from hardware_report.context import SkipError

def crash(context):
    context.add("before the crash", "<script>alert(1)</script>", passed=True)
    os.kill(os.getpid(), signal.SIGSEGV)

def hang(context):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    context.add("child", str(child.pid))
    time.sleep(60)

def leave(context):
    os._exit(0)

def throw(context):
    raise ValueError("no such kernel")

def fail_then_skip(context):
    context.add("an op", "it is wrong", passed=False)
    raise SkipError("no second device")

def skip(context):
    raise SkipError("no second device")

def look(context):
    saved = json.loads(Path(__file__).with_name("hardware-cpu.json").read_text())
    return ", ".join(check["status"] for check in saved["checks"])
"""


@pytest.fixture
def package(monkeypatch):
    """Imports a module of the report, which is not installed."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"hardware_report.{name}")


@pytest.fixture
def report_of(package, tmp_path, monkeypatch):
    """Makes a report from some of the unruly checks."""
    (tmp_path / "unruly_checks.py").write_text(UNRULY_CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "unruly_checks", raising=False)
    functions = importlib.import_module("unruly_checks")
    context = package("context")

    def make(*names, time_limit=60):
        checks = [context.Check(name, "", getattr(functions, name)) for name in names]
        options = context.Options("cpu", "small", "float32", time_limit)
        return package("report").make_report(checks, options, tmp_path)

    return make


def run_report(folder, platform, *flags, **variables):
    """Run the command, and return its exit status and its checks by name."""
    command = [*SCRIPT, platform, "--output", folder, "--time-limit", "280", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    [file] = folder.glob("*.json")
    report = json.loads(file.read_text())
    assert report["format"] == 1
    assert report["passed"] == (done.returncode == 0)
    return done.returncode, {check["name"]: check for check in report["checks"]}


def statuses(checks):
    return {name: check["status"] for name, check in checks.items()}


def figures(check):
    return {row["name"]: row["figures"] for row in check["rows"]}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_check_that_goes_wrong_costs_one_row(report_of, tmp_path):
    report = report_of("crash", "leave", "throw", "fail_then_skip", "look")

    assert not report.passed
    assert [(check.status, check.summary) for check in report.checks] == [
        ("failed", f"its process crashed: {signal.strsignal(signal.SIGSEGV)}"),
        ("failed", "its process exited early, with status 0"),
        ("failed", "ValueError: no such kernel"),
        ("failed", "an op: it is wrong"),
        ("passed", "failed, failed, failed, failed, not run"),  # the file as it was while the last check ran
    ]
    assert "in crash" in report.checks[0].log
    page = (tmp_path / "hardware-cpu.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


def test_a_check_that_hangs_is_ended_with_what_it_started(report_of):
    [check] = report_of("hang", time_limit=5).checks
    assert (check.status, check.summary) == ("failed", "it was stopped after 5 s; --time-limit allows more")
    wait_until(lambda: not is_alive(int(check.rows[0].text)))


def test_a_report_in_which_nothing_could_run_has_not_passed(report_of):
    report = report_of("skip")
    assert (report.checks[0].status, report.checks[0].summary) == ("skipped", "no second device")
    assert not report.passed


def test_a_quick_part_on_the_simulated_device(tmp_path):
    status, checks = run_report(tmp_path, "sim:1", "--only", "noise-device", "speed-embedding")

    assert statuses(checks) == {"noise-device": "skipped", "speed-embedding": "passed"}
    assert status == 0
    speed = figures(checks["speed-embedding"])
    time = speed["Time, 32 at once"]
    assert time["speedup"] == pytest.approx(time["stock_seconds"] / time["seconds"])
    assert speed["Outputs, 32 at once"]["relative_difference"] < 1e-5
    assert speed["Peak memory, 32 at once"]["stock_peak_bytes"] > speed["Peak memory, one request"]["stock_peak_bytes"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["tpu"], "'tpu'"), (["cpu", "--only", "sped"], "no check 'sped'"), (["cpu", "--time-limit", "0"], "seconds")],
)
def test_bad_usage_is_refused_before_anything_runs(arguments, cause, tmp_path):
    done = subprocess.run([*SCRIPT, *arguments, "--output", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("real_card", ["cuda-h100", "cuda-a100", None])
def test_a_gpus_generator_is_held_to_the_stream_that_it_is_named_for(real_card, package, tmp_path, monkeypatch):
    """The stand-in for the GPU says that it is an H100. It draws as `real_card` does, or as no GPU does."""
    platform = get_platform("cpu")

    def device_noise(seed, index):
        source = platform.noise(seed, real_card) if real_card else GeneratorNoise("", seed, "cpu")
        source.name = "cuda-h100"
        return source

    monkeypatch.setattr(platform, "device_noise", device_noise)
    monkeypatch.setattr(package("context").Context, "open_device", lambda self: (platform, 0))
    context = package("context").Context(None, tmp_path)
    package("checks.noise").check_device_noise(context)

    passed = {row.name: row.passed for row in context.rows()}
    assert passed["Printed: seed0_8x8"] == (real_card is not None)
    assert passed["Seed 0, 1x16x128x128"] == (real_card == "cuda-h100")
    assert all(passed.values()) == (real_card == "cuda-h100")


@pytest.mark.slow
def test_an_unusable_device_fails_once_and_skips_the_rest(tmp_path):
    status, checks = run_report(tmp_path, "sim:7")
    assert status == 1
    assert all("no device 'sim:7'" in check["summary"] for check in checks.values())
    assert checks.pop("environment")["status"] == "failed"
    assert set(statuses(checks).values()) == {"skipped"}


@pytest.mark.slow
def test_a_faulty_kernel_is_named(tmp_path):
    status, checks = run_report(tmp_path, "sim", "--only", "parity-flux", OMNI_SIM_FAULTS="scale_omitted")
    assert status == 1
    assert "kernel in scaled_dot_product_attention" in checks["parity-flux"]["summary"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_report_on_the_simulated_device(tmp_path):
    status, checks = run_report(tmp_path, "sim")
    assert checks.pop("noise-device")["status"] == "skipped"
    assert statuses(checks) == dict.fromkeys(checks, "passed")
    assert status == 0
    assert figures(checks["speed-chat"])["Outputs, 8 at once"]["equal_tokens"] == 1
    for name in ("speed-sd", "speed-flux", "speed-wan"):
        assert figures(checks[name])["Outputs, one request"]["relative_difference"] < 1e-3


WITHOUT_PACKAGES = """
import sys
from pathlib import Path

for name in ("av", "fastapi", "starlette", "uvicorn", "prometheus_client", "python_multipart", "multipart", "ray"):
    sys.modules[name] = None  # this makes importing it fail

from omni_core import Omni, SetupError
from omni_core.cli import main

folder, llama, bert, flux, wan = sys.argv[1:]

def omni(*arguments):
    sys.argv = ["omni", *arguments]
    try:
        main()
    except SystemExit as ending:
        return ending.code or 0

picture = ["--prompt", "a cat", "--width", "16", "--height", "16", "--steps", "1"]
Path(folder, "texts.txt").write_text("a cat")
assert omni("platforms", "--json") == 0
assert omni("conformance", "--help") == 0
assert omni("chat", llama, "--prompt", "a cat", "--max-tokens", "2") == 0
assert omni("embed", bert, f"{folder}/texts.txt") == 0
assert omni("generate", flux, *picture, "-o", f"{folder}/cat.png") == 0
assert omni("parity", "record", wan, *picture, "--num-frames", "5", "--on", "cpu", "-o", f"{folder}/cat.parity") == 0
assert omni("parity", "check", f"{folder}/cat.parity", "--on", "cpu", "--html", f"{folder}/cat.html") == 0

assert omni("generate", "no model is loaded", *picture, "-o", f"{folder}/cat.mp4") == 2
assert omni("serve", llama) == 2
with Omni(wan) as model:
    [result] = model.generate("a cat", width=16, height=16, num_frames=5, num_inference_steps=1)
try:
    result.outputs[0].save_video(f"{folder}/cat.mp4")
except SetupError as error:
    print(f"save_video: {error}", file=sys.stderr)
"""


def test_all_but_mp4_and_serving_works_without_their_packages(tmp_path, llama, bert, tiny):
    models = (llama, bert, tiny["flux"], tiny["wan"])
    done = python(WITHOUT_PACKAGES, tmp_path, *models, env=os.environ | {"OMNI_PLATFORM": "cpu"})

    assert '"problems": []' in done.stdout
    assert "omni: writing MP4 needs PyAV" in done.stderr
    assert "save_video: writing MP4 needs PyAV" in done.stderr
    assert "omni: `omni serve` needs a package that cannot be imported: import of uvicorn" in done.stderr


@pytest.mark.slow
def test_the_text_engine_is_tried_with_device_graphs(tmp_path):
    status, checks = run_report(tmp_path, "sim", "--only", "text-engine")
    rows = figures(checks["text-engine"])
    assert status == 0
    assert rows["Device graphs, one chat"]["tokens_per_second"] > 0
    assert rows["A repeated prompt"]["cached_tokens"] == 288
