"""Parity on rerankers, classifiers, speech models and pictures in a chat."""

import pytest

from omni_parity.report.text import as_text
from omni_parity.target import Target
from omni_transformers.tiny import conformance_models
from support.pictures import noise_picture
from support.serving import data_url
from support.speech import audio_file, tone
from support.texts import user


@pytest.mark.filterwarnings("error:module forward hook")
@pytest.mark.parametrize("name", ["rerank", "classify", "transcription", "vision"])
def test_a_sound_device_agrees_and_a_faulty_op_is_named(name, tmp_path):
    folder = tmp_path / "model"
    next(model for model in conformance_models() if model.name == name).save(folder)
    (tmp_path / "a.wav").write_bytes(audio_file(tone(0.5)))
    picture = {"type": "image_url", "image_url": {"url": data_url(noise_picture(0))}}
    request = {
        "rerank": {"query": "cats", "input": "A cat sat."},
        "classify": {"input": "A cat sat."},
        "transcription": {"audio": str(tmp_path / "a.wav")},
        "vision": {"messages": user([picture]), "max_tokens": 3, "temperature": 0},
    }[name]
    with Target(folder, platform="cpu") as reference:
        recording = reference.record([(request, {})], 2e8)
    with Target(folder, platform="sim") as sound:
        report = sound.check(recording)
    assert report.verdict in ("identical", "rounding"), as_text(report)
    with Target(folder, platform="sim", sim_faults="tf32") as faulty:
        report = faulty.check(recording)
    assert (report.verdict, report.causes[0].op) == ("differs", "linear"), as_text(report)
