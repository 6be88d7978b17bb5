"""The hardware report: how it survives its checks, what they measure, what fails them, and what it runs without."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from omni_core import GeneratorNoise, Omni, get_platform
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


@pytest.fixture
def context(package, tmp_path):
    """For calling a check, or a part of one, in this process."""
    module = package("context")
    return module.Context(module.Options("cpu", "small", "bfloat16", None), tmp_path)


def verdicts(context, prefix=""):
    return {row.name: row.passed for row in context.rows() if row.name.startswith(prefix)}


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
    assert figures(checks["speed-chat"])["Outputs, HTTP, 8 chats"]["best_token_share"] > 0.99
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
    assert "omni: `omni serve` needs a package that cannot be imported: " in done.stderr


@pytest.mark.slow
def test_the_text_engine_is_compared_with_enforce_eager(tmp_path):
    status, checks = run_report(tmp_path, "sim", "--only", "text-engine")
    rows = figures(checks["text-engine"])
    assert status == 0
    assert rows["Default, 1 chat"]["tokens_per_second"] > 0
    assert rows["Outputs: Eager, 1 chat"]["best_token_share"] > 0.9
    assert rows["A repeated prompt"]["cached_tokens"] == 288


@pytest.mark.parametrize(
    ("fast_paths", "passes"),
    [
        ({"decoding graphs": "on", "packed batches": "on"}, True),
        ({"decoding graphs": "on", "packed batches": "off: its results differ"}, False),
        ({"packed batches": "on"}, False),
    ],
)
def test_a_fast_path_that_steps_down_fails_the_text_engine(fast_paths, passes, package, context):
    package("checks.text_engine").judge_fast_paths(context, "Default", fast_paths, needs_graphs=True)
    [row] = context.rows()
    assert row.passed is passes


def test_a_file_of_an_earlier_report_is_still_valid(package):
    row = {"name": "Outputs, 32 at once", "text": "", "passed": None, "figures": {"equal_tokens": 0.9}}
    check = {
        "name": "speed-chat",
        "about": "",
        "status": "passed",
        "summary": "",
        "seconds": 1,
        "rows": [row],
        "log": "",
    }
    stored = {"format": 1, "platform": "cuda", "size": "full", "dtype": "bfloat16", "started": "", "seconds": 1}
    stored |= {"checks": [check], "passed": True}
    assert package("results").Report.model_validate(stored).model_dump() == stored


# The speed of chats


def test_chats_are_timed_in_python_over_http_and_by_stock(tmp_path):
    status, checks = run_report(tmp_path, "cpu", "--only", "speed-chat")
    assert status == 0, checks["speed-chat"]
    rows = figures(checks["speed-chat"])
    passed = {row["name"]: row["passed"] for row in checks["speed-chat"]["rows"]}

    for way in ("Python", "HTTP"):
        for load in ("1 chat", "4 chats", "8 chats", "8 chats, sampled", "8 chats, sampled, top_p 0.9"):
            assert rows[f"{way}, {load}"]["first_token_ms"] > 0
            assert passed[f"{way}, {load}"] is None  # the target is not for the small size
            assert passed[f"Outputs, {way}, {load}"]
    eight = rows["Python, 8 chats"]
    reads = rows["A step reads"]
    step_bytes = reads["weight_bytes"] + 8 * eight["mean_context"] * reads["cached_token_bytes"]
    assert eight["limit_ms"] == pytest.approx(1000 * step_bytes / rows["Bandwidth"]["bytes_per_second"])
    assert eight["share_of_limit"] == pytest.approx(eight["limit_ms"] / eight["step_ms"])
    assert eight["tokens_per_second"] == pytest.approx(8000 / eight["step_ms"])
    stock = rows["Stock, 8 chats"]
    assert stock["python_speedup"] == pytest.approx(stock["step_ms"] / eight["step_ms"])


def timing_of(package, *seconds_of_each_chat):
    """The timing of chats with prompts of 10 tokens, whose tokens arrive at these times."""
    timing = package("chat.timing")
    load = package("models.workloads").ChatLoad(len(seconds_of_each_chat), 10, 6)

    def stream_replies(requests):
        return [
            timing.Reply(request, arrivals=[timing.Arrival(time, count) for count, time in enumerate(times, 1)])
            for request, times in zip(requests, seconds_of_each_chat, strict=True)
        ]

    return timing.time_load(stream_replies, load)


def test_a_step_is_timed_only_while_all_chats_decode(package):
    # The first chat is slowed by the second's prefill, and the second is faster once it is alone.
    timing = timing_of(package, [10, 20, 30, 32, 34, 36], [30, 32, 34, 36, 37, 38])
    assert timing.step_seconds == 2
    assert timing.mean_context == 10 + (4.5 + 2.5) / 2
    assert (timing.first_token_seconds, timing.slowest_first_token_seconds) == (20, 30)


@pytest.mark.parametrize(
    ("second_chat", "bandwidth", "is_enforced", "passed"),
    [
        ([1, 2, 3], 124, True, True),
        ([1, 2, 3], 126, True, False),
        ([1, 2, 3], 126, False, None),
        ([4, 5, 6], 1, True, False),  # one chat after the other
    ],
)
def test_a_step_must_reach_80_percent_of_the_limit(second_chat, bandwidth, is_enforced, passed, package, context):
    chat_speed = package("checks.chat_speed")
    sizes = package("chat.limit").ModelBytes(weights=90, step_weights=76, cached_token=1)  # a step reads 100 bytes
    target = chat_speed.Target(sizes, bandwidth, is_enforced)
    chat_speed.add_timing(context, "row", timing_of(package, [1, 2, 3], second_chat), target)
    assert verdicts(context) == {"row": passed}


def test_the_full_model_has_the_sizes_of_llama_8b(package):
    config = package("models.building").timed_llama_config("full", full_depth=True)
    sizes = package("chat.limit").ModelBytes.of(config, "bfloat16")
    assert sizes.weights == 2 * 8_030_261_248
    milliseconds_at_3_tb_a_second = [sizes.read_by_step(count, 1024) / 3e9 for count in (1, 32, 128)]
    assert milliseconds_at_3_tb_a_second == pytest.approx([5.05, 6.44, 10.7], rel=0.005)


def test_no_two_prompts_share_a_prefix(package):
    workloads = package("models.workloads")
    requests = [request for load in workloads.chat_loads("full") for turn in (0, 1) for request in load.requests(turn)]
    assert len({tuple(request["prompt"].split()[:4]) for request in requests}) == len(requests)


# Wrong outputs


def test_replies_are_held_to_stocks_logits(package, context, tmp_path):
    building = package("models.building")
    building.save_timed_chat_model(
        building.timed_llama_config("small", full_depth=True), tmp_path / "model", "bfloat16"
    )
    load = package("models.workloads").ChatLoad(8, 64, 32)
    stream = package("chat.in_python").stream_in_python
    with Omni(tmp_path / "model", platform="cpu", dtype="bfloat16", max_model_len=128) as omni:
        greedy = stream(omni, load.requests(0))
        sampled = stream(omni, replace(load, temperature=1, is_seeded=True).requests(0))
    first, second, *others = greedy

    def claiming(replies, **fields):
        return [replace(reply, request=reply.request | fields) for reply in replies]

    right = {"greedy": greedy, "sampled": sampled}
    wrong = {
        "one wrong token": [second, replace(first, tokens=[*first.tokens[:-1], 7]), *others],
        "another chat's reply": [replace(first, tokens=second.tokens)],
        "cut short": [replace(first, tokens=first.tokens[:-1])],
        "not sampled": claiming(greedy, temperature=1),
        "top_p ignored": claiming(sampled, top_p=0.5),
        "random tokens": [replace(reply, tokens=list(range(32))) for reply in sampled],
    }
    stock = package("chat.stock").StockChat(tmp_path / "model", "bfloat16", torch.device("cpu"))
    for name, replies in (right | wrong).items():
        package("chat.agreement").add_reply_agreement(context, name, replies, stock.logits_of)
    assert verdicts(context) == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


@pytest.mark.slow
def test_wrong_replies_fail_the_chat_check_which_runs_without_the_server(package, context, monkeypatch):
    stock_chat = package("chat.stock").StockChat
    logits_of = stock_chat.logits_of
    monkeypatch.setattr(stock_chat, "logits_of", lambda self, reply: -logits_of(self, reply))
    monkeypatch.setitem(sys.modules, "uvicorn", None)  # this makes importing it fail
    for name in [name for name in sys.modules if name.startswith("omni_server.")]:
        monkeypatch.delitem(sys.modules, name)

    assert "HTTP was skipped" in package("checks.chat_speed").measure_chat_speed(context)
    assert list(verdicts(context, "Outputs").values()) == [False] * 5
    assert "uvicorn" in next(row.text for row in context.rows() if row.name == "HTTP")


@pytest.mark.parametrize(
    "name", ["embedding", "sd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("flux", "wan"))]
)
def test_one_wrong_output_fails_a_speed_check(name, package, context, monkeypatch):
    class GivesTheFirstResultTwice(Omni):
        def generate(self, requests):
            results = super().generate(requests)
            return [*results[:-1], results[0]]

    speed = package("checks.speed")
    monkeypatch.setattr(speed, "Omni", GivesTheFirstResultTwice)
    monkeypatch.setattr(speed, "_ROUNDS", 1)
    speed.measure_speed(name, context)
    assert list(verdicts(context, "Outputs").values()) == [True, False]  # for one request, and for many


def test_each_setting_is_timed_and_held_to_stock(package, context, monkeypatch):
    speedups = package("checks.speedups")
    monkeypatch.setattr(speedups, "ProcessPoolExecutor", lambda *arguments: ThreadPoolExecutor(1))
    monkeypatch.setattr(package("checks.speed"), "_ROUNDS", 1)
    variants = [speedups.Variant({"quantization": "fp8"}, 1.8), speedups.Variant({"step_cache": "first_block"})]
    monkeypatch.setitem(speedups.VARIANTS, "embedding", variants)
    assert re.fullmatch(r"the defaults: \S+x stock; fp8: \S+x stock", speedups.measure_speedups("embedding", context))
    assert verdicts(context, "Outputs") == {"Outputs, the defaults": True, "Outputs, fp8": True}
    assert verdicts(context, "first_block") == {"first_block": False}


@pytest.mark.parametrize(
    ("card", "seconds", "passed"),
    [("NVIDIA H100 80GB", 7.9, True), ("NVIDIA H100 80GB", 8.1, False), ("A100", 9, None)],
)
def test_a_target_holds_on_an_h100(card, seconds, passed, package, context, monkeypatch):
    monkeypatch.setattr(type(get_platform("cpu")), "discover", lambda self: [card])
    speedups = package("checks.speedups")
    context = replace(context, options=replace(context.options, size="full"))
    speedups.add_speedups(context, speedups.VARIANTS["flux"][-1:], {"the defaults": 1, "bit_exact": seconds})
    assert [row.passed for row in context.rows()] == [passed]


@pytest.mark.parametrize(
    ("ours", "unrelated"),
    [([1, np.nan], [5, 5]), ([1, 2, 0], [5, 5]), ([1, 2], [1, 2]), ([1, 2.001], [1.001, 2])],
    ids=["not finite", "another shape", "all outputs are the same", "near, but no nearer than an unrelated one"],
)
def test_outputs_that_prove_nothing_fail(ours, unrelated, package, context):
    package("checks.speed").add_agreement(context, "row", [np.array(ours)], [np.array([1, 2])], [np.array(unrelated)])
    assert verdicts(context) == {"row": False}


@pytest.mark.slow
def test_stock_has_our_noise_even_if_half_precision_draws_other_values(package, context, monkeypatch):
    randn = torch.randn

    def differs_in_bfloat16(*args, **kwargs):
        values = randn(*args, **kwargs)
        return -values if values.dtype == torch.bfloat16 else values

    load_stock = package("models.stock").load_stock

    def load_with_other_noise(*args):
        monkeypatch.setattr(torch, "randn", differs_in_bfloat16)
        return load_stock(*args)

    monkeypatch.setattr(package("models.stock"), "load_stock", load_with_other_noise)
    package("checks.speed").measure_speed("sd", context)
    assert list(verdicts(context, "Outputs").values()) == [True, True]


@pytest.mark.parametrize("name", ["hybrid", "experts", "speculation"])
def test_todays_architectures_and_speculation_are_timed_and_held_to_stock(name, package, context, monkeypatch):
    architectures = package("checks.architectures")
    monkeypatch.setattr(package("chat.timing"), "_ROUNDS", 1)
    if name == "speculation":
        summary = architectures.measure_speculation(context)
    else:
        summary = architectures.measure_architecture(name, context)
    assert re.search(r"\d\.\d\dx", summary)
    assert set(verdicts(context, "Outputs").values()) == {True}
    assert False not in [row.passed for row in context.rows()]


@pytest.mark.slow
def test_two_ranks_are_timed_and_held_to_stock(package, context, monkeypatch):
    monkeypatch.setattr(package("chat.timing"), "_ROUNDS", 1)
    assert re.search(r"\d\.\d\dx", package("checks.ranks").measure_two_ranks(context))
    assert list(verdicts(context, "Outputs").values()) == [True, True]
    assert False not in [row.passed for row in context.rows()]
