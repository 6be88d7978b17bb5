"""Parity on a kind of request that it has never heard of."""

import json
import os
from pathlib import Path

import pytest

from omni_core import SetupError
from omni_parity.capture.stored.recording import load, save
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text
from parity import wave_plugin
from parity.comparing import BUDGET, check, kinds_and_ops, record
from support.helpers import omni

PLUGIN = {"plugins": [wave_plugin]}


def compare(model, request=None, **settings):
    return check(record(model, {"seed": 0, **(request or {})}, **PLUGIN), **PLUGIN, **settings)


def test_an_unseeded_text_is_replayed_from_a_file(tmp_path):
    save(record("wave", "sea", **PLUGIN), tmp_path / "recording", BUDGET)
    report = check(load(tmp_path / "recording"), **PLUGIN)
    [case] = report.cases
    assert (report.kind, report.verdict) == ("wave", "identical")
    assert case.output.texts == ["The sea", "The sea"]
    assert [array.name for array in case.output.arrays] == ["samples", "count", "gaps"]
    assert case.output.pictures is None
    assert "no array for: mood" in report.not_checked[-1]


@pytest.mark.parametrize("model", ["wave", "wave-hidden"])
def test_bfloat16_is_rounding(model):
    report = compare(model, dtype="bfloat16")
    assert report.verdict == "rounding", as_text(report)
    assert report.cases[0].output.arrays[0].differing > 200


def test_a_faulty_op_is_placed_and_its_effect_is_shown():
    report = compare("wave", platform="sim", sim_faults="layer_norm_eps")
    [cause] = report.causes
    assert (cause.kind, cause.op, cause.module, cause.step) == ("kernel", "layer_norm", "network.1", 1)
    assert cause.gap_closed > 0.99
    assert "samples: 256 of 256 values differ, by at most" in as_text(report)
    page = as_html(report)
    assert "<td>samples</td><td>[8, 32]</td><td>256 of 256 values differ" in page
    assert "<img" not in page


def test_other_noise_is_named():
    report = compare("wave", {"generator_device": "device"}, platform="sim")
    assert kinds_and_ops(report) == [("noise", None)]
    assert report.causes[0].gap_closed > 0.99


def test_a_hidden_runner_is_judged_by_its_outputs_and_ops():
    report = compare("wave-hidden")
    assert report.verdict == "identical"
    for subject in ("weights and module outputs", "single steps", "the noise"):
        assert any(line.startswith(subject) for line in report.not_checked), subject
    faulty = compare("wave-hidden", platform="sim", sim_faults="layer_norm_eps")
    assert kinds_and_ops(faulty) == [("kernel", "layer_norm")]
    assert compare("wave-hidden", {"generator_device": "device"}, platform="sim").verdict == "inconclusive"


@pytest.mark.parametrize("model", ["wave", "wave-hidden"])
@pytest.mark.parametrize("loudness", [1, 1e-7])
def test_a_fault_that_no_probe_sees_is_never_called_rounding(model, loudness):
    report = compare(model, {"loudness": loudness}, wave_fault=1.002)
    assert report.verdict == "inconclusive"
    assert "the output 'samples' differs by more than rounding explains" in report.cases[0].notes[0]


def test_an_output_that_is_not_finite_is_reported_as_valid_json():
    report = compare("wave-hidden", wave_fault=float("inf"))
    assert report.verdict == "inconclusive"
    assert "some are not finite" in as_text(report)
    assert "Infinity" not in report.as_json()


def test_a_plugins_setting_that_affects_numbers_is_a_cause():
    [cause] = compare("wave", wave_offset=0.5).causes
    assert (cause.kind, cause.evidence) == ("setup", "setting.wave_offset is 0.5, not 0.0")


def test_an_output_that_is_only_text():
    assert compare("wave-text").verdict == "identical"
    report = compare("wave-text", wave_fault=2)
    assert report.verdict == "inconclusive"
    assert "seed 0: different texts" in as_text(report)


def test_nothing_to_compare_is_not_identical():
    report = compare("wave-silent", wave_fault=2)
    assert report.verdict == "inconclusive"
    assert "nothing to compare" in report.cases[0].notes[0]


def test_a_recording_of_another_kind_is_refused(bert):
    with pytest.raises(SetupError, match="its kind is wave, and this model's is embedding"):
        check(record("wave", {}, **PLUGIN), bert)


def test_the_command_has_the_flags_of_an_installed_kind(tmp_path):
    metadata = tmp_path / "wave-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: wave\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[omni_core]\nwave = parity.wave_plugin\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])}
    targets = ["--reference", "cpu", "--candidate", "cpu/bfloat16"]
    flags = ["--prompt", "sea", "--loudness", 2, "--steps", 3, "--seed", 0, "--json", "report.json", "-o", "a.png"]
    done = omni("parity", "run", "wave", *targets, *flags, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a.png is not written" in done.stdout
    [case] = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert case["request"].items() >= {"title": "The sea", "loudness": 2.0, "steps": 3}.items()
    assert len(case["steps"]) == 3
    assert case["output"]["arrays"][0]["shapes"] == [[8, 32], [8, 32]]
