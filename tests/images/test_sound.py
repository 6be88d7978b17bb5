"""A video pipeline's sound reaches the result and the MP4."""

from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from omni_bitexact.digest import values_hash
from omni_core import GenerationError, Omni, Output
from omni_diffusers.run.audio import first_audio, sample_rate_of
from omni_diffusers.tiny import save_tiny
from support.pictures import stock
from sweeps.pipeline_classes import build_named


def sound_in(path):
    with av.open(path) as container:
        rate = container.streams.audio[0].rate
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1), rate


def test_ltx2s_sound_is_stocks(tmp_path):
    folder = save_tiny(lambda: build_named("LTX2Pipeline"), tmp_path / "model")
    fields = {"prompt": "a cat", "width": 32, "height": 32, "num_frames": 9, "num_inference_steps": 1}
    extra = {"max_sequence_length": 32, "spatio_temporal_guidance_blocks": [0]}
    with Omni(folder, platform="cpu") as omni:
        [result] = omni.generate(fields, seed=1, extra_params=extra)
    pipeline = stock(folder)
    expected = pipeline(**fields, **extra, generator=torch.Generator().manual_seed(1)).audio[0]
    np.testing.assert_allclose(result.audio, expected, atol=1e-5)
    assert (result.sample_rate, result.warnings) == (pipeline.vocoder.config.output_sampling_rate, [])
    result.outputs[0].save_video(tmp_path / "out.mp4")
    assert len(sound_in(tmp_path / "out.mp4")[0]) == 2
    assert values_hash(result.outputs[0]) != values_hash(replace(result.outputs[0], audio=-result.audio))


@pytest.mark.parametrize(("pitches", "sample_rate"), [([440], 44100), ([440, 1000], 25000)])
def test_the_mp4_has_each_channel_at_its_pitch_and_length(tmp_path, pitches, sample_rate):
    audio = 0.5 * np.sin(2 * np.pi * np.outer(pitches, np.arange(sample_rate)) / sample_rate)
    frames = [Image.new("RGB", (16, 16))] * 8
    Output(frames=frames, fps=8, audio=audio, sample_rate=sample_rate).save_video(path := tmp_path / "out.mp4")
    heard, rate = sound_in(path)
    assert heard.shape[1] / rate == pytest.approx(1, abs=0.05)
    assert np.abs(np.fft.rfft(heard[:, :rate])).argmax(axis=1).tolist() == pitches
    with av.open(path) as container:
        assert len(list(container.decode(video=0))) == 8


def test_other_forms_of_sound():
    assert first_audio(SimpleNamespace(audio=np.zeros((1, 9))), "float32").shape == (1, 9)  # Kandinsky 6
    assert first_audio(SimpleNamespace(sound=torch.zeros(2, 9).bfloat16()), "float32").shape == (2, 9)  # Cosmos 3
    with pytest.raises(GenerationError, match="decoded sound"):
        first_audio(SimpleNamespace(audio=torch.full((1, 9), torch.nan)), "float16")
    with pytest.raises(GenerationError, match="makes sound"):
        sample_rate_of(SimpleNamespace())
