import json
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from omni_core import SetupError
from omni_parity.capture.stored.recording import load, save
from omni_parity.target import Target
from support.pictures import noise_picture
from support.texts import MINILM

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1.parity"


def test_a_recording_of_format_1_opens_and_still_finds_a_fault():
    for faults, verdict in ((None, "rounding"), ("layer_norm_eps", "differs")):
        with Target(MINILM, platform="sim", sim_faults=faults) as target:
            assert target.check(load(FORMAT_1)).verdict == verdict


@pytest.mark.parametrize("name", ["format_1.parity", "format_2.parity"])
def test_an_older_recording_says_that_it_lacks_the_stored_weights(name):
    with Target(MINILM, platform="cpu", dtype="bfloat16") as target:
        report = target.check(load(FORMAT_1.with_name(name)))
    assert report.verdict == "rounding"
    assert "as they are stored, which a recording of format 1 or 2 lacks" in report.not_checked[0]
    assert "under 3.1" in report.not_checked[0]


def test_format_5_only_adds_to_format_1_and_says_that_it_is_newer(tmp_path):
    def index_of(path):
        return json.loads(zlib.decompress(load_file(path)["index"].numpy().tobytes()))

    with Target(MINILM, platform="cpu") as target:
        save(target.record([("a cat", {})], 10**7), tmp_path / "recording", 10**7)
    new = index_of(tmp_path / "recording")
    old = index_of(FORMAT_1)
    assert new.keys() - old.keys() == {"cost", "fast_paths"}
    assert new["setup"].keys() - old["setup"].keys() == {"stored_weights", "commit", "other_settings"}
    assert new["cases"][0]["passes"][0].keys() - old["cases"][0]["passes"][0].keys() == {
        "arguments",
        "argument_sketches",
    }
    with safe_open(tmp_path / "recording", "pt") as file:
        assert file.metadata() == {"omni_parity_format": "5"}


def with_header(path, header):
    save_file(load_file(FORMAT_1), path, header)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (
            lambda path: path.write_bytes(FORMAT_1.read_bytes()[:9000] + b"flip" + FORMAT_1.read_bytes()[9004:]),
            "checksum",
        ),
        (lambda path: with_header(path, {"omni_parity_format": "6"}), "has format 6, and this omni-core reads up to 5"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not a parity recording"),
        (lambda path: None, "no such file"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(damage, cause, tmp_path):
    path = tmp_path / "recording"
    damage(path)
    with pytest.raises(SetupError, match=cause):
        load(path)


def test_a_recording_for_another_model(bert, llama):
    for model in (bert, llama):
        with Target(str(model), platform="cpu") as target, pytest.raises(SetupError, match="for another model.*MiniLM"):  # noqa: RUF043
            target.check(load(FORMAT_1))


def test_the_file_keeps_to_its_budget(tiny, tmp_path):
    with Target(str(tiny["ddpm"]), platform="cpu") as target:
        for budget in (10**6, 120_000):
            save(target.record([({"seed": 0, "num_inference_steps": 12}, {})], budget), tmp_path / "r", budget)
            assert 60_000 < (tmp_path / "r").stat().st_size <= budget
            assert target.check(load(tmp_path / "r")).verdict == "identical"
        with pytest.raises(SetupError, match="do not fit in 1000 bytes"):
            save(target.record([({"num_inference_steps": 1}, {})], 1000), tmp_path / "r", 1000)
    assert load(tmp_path / "r").cases


@pytest.mark.parametrize("filling", [b" " * 2**26, b"{}," * 2**19, b'"",' * 2**23], ids=["spaces", "objects", "texts"])
def test_an_index_that_expands_is_refused_at_a_stated_limit(filling, tmp_path):
    index = torch.frombuffer(bytearray(zlib.compress(b'{"cases": [' + filling + b"{}]}")), dtype=torch.uint8)
    save_file({"index": index}, tmp_path / "recording", {"omni_parity_format": "1"})
    with pytest.raises(SetupError, match="expands past 32 MiB"):
        load(tmp_path / "recording")


def test_the_settings_that_affect_numbers_are_recorded(tiny):
    case = ({"prompt": "a cat", "seed": 0, "num_inference_steps": 1}, {})
    with Target(str(tiny["sd"]), platform="cpu", vae_use_tiling=True, host_ops="silu") as target:
        recording = target.record([case], 10**7)
    assert recording.setup.facts["setting.host_ops"] == "silu"
    assert "setting.lora_modules" in recording.setup.facts
    with Target(str(tiny["sd"]), platform="cpu") as target:
        [report] = target.check(recording).cases
    assert [row.name for row in report.setup if row.material] == ["setting.vae_use_tiling"]


def test_a_control_image_is_recorded_and_replayed(tiny, tmp_path):
    fields = {"prompt": "a cat", "seed": 0, "num_inference_steps": 1, "control_image": noise_picture(0)}
    with Target(str(tiny["sd_controlnet"]), platform="cpu") as target:
        save(target.record([(fields, {})], 10**7), tmp_path / "recording", 10**7)
        assert target.check(load(tmp_path / "recording")).verdict == "identical"
