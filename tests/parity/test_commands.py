import json

import numpy as np
import pytest
from omni_parity._compare import compare
from omni_parity._sides import _trace
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from omni_parity._metrics import psnr, relative_error, ssim
from support.helpers import omni
from support.pictures import CIFAR, ask


def test_metrics_equal_scikit_images():
    random = np.random.default_rng(0)
    first = random.integers(0, 200, (20, 31, 3), dtype=np.uint8)
    second = first + random.integers(0, 50, first.shape, dtype=np.uint8)
    assert psnr(first, second) == pytest.approx(peak_signal_noise_ratio(first, second))
    assert ssim(first, second) == pytest.approx(structural_similarity(first, second, channel_axis=2))
    assert relative_error(np.array([3.0, 4, -np.inf]), np.array([3.0, 3, -np.inf])) == pytest.approx(0.2)
    assert relative_error(np.array([1.0]), np.array([np.nan])) == 2


def test_run_from_the_command_line(tiny, tmp_path):
    targets = ["--reference", "cpu/float32", "--candidate", "cpu:0/bfloat16"]
    done = omni("parity", "run", tiny["ddpm"], *targets, "--steps", 3, "--json", "report.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("rounding: cpu:0/bfloat16 against cpu/float32")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["same_noise"], report["causes"], len(report["steps"])) == (True, [], 3)
    assert all(1e-4 < step["error"] < 0.2 for step in report["steps"])
    with Image.open(tmp_path / "parity.png") as sheet:
        assert sheet.width > 3 * 256


def report(model, candidate_model=None, candidate_seed=1, **settings):
    [reference] = _trace("", model, {"platform": "cpu"}, ask("sd", 1), None)
    traces = _trace("", candidate_model or model, {"platform": "cpu", **settings}, ask("sd", candidate_seed), reference)
    return compare(reference, *traces)


@pytest.mark.parametrize(("settings", "verdict"), [({}, "identical"), ({"tuned": False}, "rounding")])
def test_harmless_differences(tiny, settings, verdict):
    assert report(tiny["sd"], **settings)["verdict"] == verdict


def test_bfloat16_on_real_weights_is_rounding_over_many_steps():
    request = {"seed": 0, "num_inference_steps": 12}
    [reference] = _trace("", CIFAR, {"platform": "cpu"}, request, None)
    traces = _trace("", CIFAR, {"platform": "cpu", "dtype": "bfloat16"}, request, reference)
    assert compare(reference, *traces)["verdict"] == "rounding"


def test_other_noise_is_named_and_replaying_it_closes_the_gap(tiny):
    found = report(tiny["sd"], candidate_seed=2)
    assert (found["verdict"], found["causes"][0]["kind"], found["first_beyond_rounding"]) == ("differs", "noise", None)


@pytest.mark.parametrize(
    ("file", "change", "place"),
    [
        ("unet/config.json", {"norm_eps": 0.1}, "step 1"),
        ("text_encoder/config.json", {"layer_norm_eps": 0.1}, "step 1"),
        ("vae/config.json", {"act_fn": "relu"}, "decoding"),
    ],
)
def test_a_real_difference_is_not_called_rounding(tiny, altered, file, change, place):
    found = report(tiny["sd"], altered("sd", file, **change))
    assert (found["verdict"], found["same_noise"], found["first_beyond_rounding"]) == ("differs", True, place)
