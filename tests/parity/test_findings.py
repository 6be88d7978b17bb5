import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch.nn import functional as F

from omni_core import Omni, Probe, SetupError
from omni_parity.capture.sketch import sketch, sketch_distance
from omni_parity.compare.metrics import psnr, ssim
from omni_parity.target import Side
from support.pictures import CIFAR, ask, grey_levels, noise_picture
from support.texts import MINILM, SMOL, user

PICTURE = {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}


def compare(model, request, candidate_model=None, budget=2e8, reference=(), **settings):
    with Side(str(model), platform="cpu", **dict(reference)) as side:
        recording = side.record([(request, {})], budget)
    with Side(str(candidate_model or model), **{"platform": "cpu", **settings}) as side:
        return side.check(recording)


def named(report):
    return [(cause["kind"], cause["op"]) for cause in report["causes"]]


def test_metrics_equal_scikit_images():
    random = np.random.default_rng(0)
    first = random.integers(0, 200, (20, 31, 3), dtype=np.uint8)
    second = first + random.integers(0, 50, first.shape, dtype=np.uint8)
    assert psnr(first, second) == pytest.approx(peak_signal_noise_ratio(first, second))
    assert ssim(first, second) == pytest.approx(structural_similarity(first, second, channel_axis=2))


def test_a_sketch_sees_a_permutation_and_not_a_layout_or_a_kind_of_mask():
    x = torch.randn(4, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    assert sketch_distance(sketch([x]), sketch([x.flip(-1)])) > 0.7
    assert sketch_distance(sketch([x]), sketch([x * 1.001])) == pytest.approx(1e-3, rel=0.5)
    assert sketch_distance(sketch([x]), sketch([x.contiguous(memory_format=torch.channels_last)])) == 0
    masks = [x.masked_fill(x > 1, low) for low in (-torch.inf, torch.finfo(x.dtype).min)]
    assert sketch_distance(*(sketch([mask]) for mask in masks)) == 0


@pytest.mark.parametrize(
    ("model", "asked"),
    [
        (CIFAR, {"seed": 0, "num_inference_steps": 3}),
        pytest.param(SMOL, {"messages": user("Hi"), "seed": 0, "max_tokens": 3}, marks=pytest.mark.slow),
        (MINILM, {"input": "The river runs under the old bridge."}),
    ],
    ids=["ddpm", "smollm2", "minilm"],
)
def test_bfloat16_is_rounding_and_a_target_is_identical_to_itself(model, asked):
    with Side(model, platform="cpu") as side:
        recording = side.record([(asked, {})], 2e8)
        assert side.check(recording)["verdict"] == "identical"
    with Side(model, platform="cpu", dtype="bfloat16") as side:
        report = side.check(recording)
    assert (report["verdict"], report["causes"]) == ("rounding", [])
    assert report["cases"][0]["checked"]["module_outputs"] > 100


def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("parity_study")


@pytest.mark.parametrize("group", ["faults", "held_out", "harmless"])
@pytest.mark.slow
def test_a_quick_part_of_the_study(group, monkeypatch):
    runner, trials = study(monkeypatch), importlib.import_module(f"parity_trials.{group}").TRIALS
    quick = [trial for trial in trials if trial.model in ("flux", "minilm")]
    for trial in sorted(quick[::3] if group == "harmless" else quick[::2], key=lambda trial: trial.model):
        report, _ = runner.run(trial)
        assert report["verdict"] == ("differs" if trial.kind else "rounding"), trial.name
        assert not trial.kind or trial.is_named_by(report["causes"][0]), (trial.name, report["causes"])


@pytest.mark.slow
def test_several_causes_at_once_are_all_found_in_an_edit(tiny, altered):
    request = PICTURE | {"image": noise_picture(0), "mask": Image.new("L", (16, 16), 200), "generator_device": "device"}
    other = altered("sd", "vae/config.json", act_fn="relu")
    report = compare(tiny["sd"], request, other, platform="sim", sim_faults="tf32,layer_norm_eps")
    assert named(report) == [("setup", None), ("noise", None), ("kernel", "layer_norm"), ("precision", "linear")]
    assert "config.vae.act_fn is relu, not silu" in report["causes"][0]["evidence"]
    assert report["causes"][1]["gap_closed"] > 0


def test_a_patched_function_is_found_and_can_be_kept_on_the_host(tiny, monkeypatch):
    with Side(str(tiny["sd"]), platform="cpu") as side:
        recording, [expected] = side.record([(PICTURE, {})], 2e8), side.omni.generate(PICTURE)
        own = F.group_norm
        monkeypatch.setattr(F, "group_norm", patch := lambda x, groups, *rest: own(x, groups // 2, *rest))
        [cause] = side.check(recording)["causes"]
    assert cause["op"] == "group_norm"
    assert "replaced torch's function" in cause["evidence"]
    assert cause["gap_after"] < 1e-5  # not 0: the recording used the tuned kernel, and the host uses torch's
    with Omni(tiny["sd"], platform="cpu", host_ops="group_norm") as omni:
        assert grey_levels(omni.generate(PICTURE)[0].images[0], expected.images[0]) == 0
    assert F.group_norm is patch


def test_host_ops_keep_a_faulty_device_serving(tiny):
    def picture(**settings):
        with Omni(tiny["sd"], platform="sim", **settings) as omni:
            return omni.generate(ask("sd", 1, 2))[0].images[0]

    faulty = {"sim_faults": "input_overwritten,last_tile"}
    broken, mended, right = picture(**faulty), picture(**faulty, host_ops="silu, conv2d"), picture()
    assert grey_levels(mended, right) <= 1 < grey_levels(broken, right)
    with pytest.raises(SetupError, match="'sillu', which is not an op"):
        picture(host_ops="sillu")


@pytest.mark.parametrize("kernel", ["linear", "cached_attention"])
def test_the_tuned_kernels_are_checked_as_deployed(kernel, llama, monkeypatch):
    from omni_cpu.kernels import attention, native

    with Side(str(llama), platform="cpu") as side:
        recording = side.record([({"prompt": "abc", "max_tokens": 3, "seed": 0}, {})], 2e8)
        owner, name = (native.NativeLinear, "run") if kernel == "linear" else (attention, "_run")
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: own(*arguments) * 1.001)
        report = side.check(recording)
    assert named(report) == [("kernel", kernel)]
    assert len(report["cases"][0]["output"]["positions"]) == 3


def test_a_real_overflow_is_placed_where_it_begins(bert):
    class Amplify(Probe):
        def attach(self, modules):
            modules["model"].encoder.layer[1].output.dense.weight.mul_(3e4)

    report = compare(bert, {"input": "a cat"}, reference={"probes": [Amplify()]}, probes=[Amplify()], dtype="float16")
    [cause] = report["causes"]
    assert (cause["kind"], cause["module"]) == ("precision", "model.encoder.layer.1.output.dense")
    assert "the candidate failed" in report["cases"][0]["notes"][0]


def test_a_flipped_token_is_called_a_near_tie(llama):
    report = compare(llama, {"prompt": "a", "temperature": 0, "max_tokens": 40, "ignore_eos": True}, dtype="bfloat16")
    assert (report["verdict"], report["cases"][0]["output"]["near_tie"]) == ("rounding", True)


def test_a_fault_that_hooks_cure_is_inconclusive(bert):
    class Shy(Probe):
        def attach(self, modules):
            layer = modules["model"].encoder.layer[0].output
            layer.register_forward_hook(lambda _, args, output: output if layer._forward_pre_hooks else output.flip(-1))

    report = compare(bert, {"input": "a cat"}, probes=[Shy()])
    assert report["verdict"] == "inconclusive"


def test_a_small_budget_is_kept_and_owned_up_to(tiny):
    request = PICTURE | {"num_inference_steps": 8, "width": 32, "height": 32}
    report = compare(tiny["flux"], request, budget=60_000, platform="sim")
    assert report["verdict"] == "rounding"
    assert any("not recorded whole" in line for line in report["not_checked"])
