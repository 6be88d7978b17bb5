"""Every runner gives the CPU's results on a simulated device that has the limits of an Ascend 910B."""

import re

import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus

from omni_core import ImageRequest, Omni, VideoRequest
from omni_core.testing import Conformance
from support.pictures import grey_levels, noise_picture
from support.pipelines import PictureOnlyProcessor

ASCEND = {"platform": "sim", "sim_profile": "ascend"}
SIZE = {"width": 16, "height": 16}
CLIP = SIZE | {"num_frames": 5}
PICTURE = {"image": noise_picture(1)}
TEXTS = ["a", "a longer text", "the longest text of them all"]


def on_both(model, run, **settings):
    """What `run` gives on the CPU, what it gives under the profile, and the counters of the second run."""
    with Omni(model, platform="cpu", **settings) as omni:
        expected = run(omni)
    with Omni(model, **ASCEND, **settings) as omni:
        torch.sim.reset_counters()
        return expected, run(omni), torch.sim.counters()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("flux", SIZE),
        ("flux", SIZE | PICTURE | {"mask": noise_picture(2).convert("L")}),
        ("qwen", SIZE | {"negative_prompt": "fog"}),
        ("qwen_edit", SIZE | PICTURE),
        ("wan", CLIP),
        ("wan_i2v", CLIP | PICTURE),
    ],
    ids=["flux", "flux inpainting", "qwen", "qwen edit", "wan", "wan from a picture"],
)
def test_pictures_and_videos(tiny, monkeypatch, name, fields):
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 32 * 32)  # it would be a megapixel
    monkeypatch.setitem(vars(transformers), "Qwen2VLProcessor", PictureOnlyProcessor)  # it needs no torchvision
    request_type = VideoRequest if "num_frames" in fields else ImageRequest
    requests = [
        request_type(prompt="a cat", seed=1, num_inference_steps=2, **fields),
        request_type(prompt="two dogs", seed=2, num_inference_steps=3, generator_device="cuda-h100", **fields),
    ]
    expected, results, counters = on_both(tiny[name], lambda omni: omni.generate(requests))
    for ours, cpus in zip(results, expected, strict=True):
        assert grey_levels(ours.images or ours.frames, cpus.images or cpus.frames) <= 1
    assert counters.fused_attention > counters.unfused_attention
    if not name.startswith(("flux", "wan")):  # their T5 encoders add a bias to the scores, which is never fused
        assert counters.unfused_attention == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "n": 2},
        {"seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}, "logprobs": True},
    ],
    ids=["greedy", "sampled", "penalised"],
)
def test_chat(llama, fields):
    def replies(omni):
        return [output.token_ids for result in omni.chat(TEXTS, max_tokens=6, **fields) for output in result.outputs]

    expected, tokens, _ = on_both(llama, replies, max_num_seqs=8)
    assert tokens == expected


def test_embeddings(bert):
    expected, vectors, counters = on_both(bert, lambda omni: [result.embedding for result in omni.embed(TEXTS)])
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert counters.fused_attention > 0
    assert counters.unfused_attention == 0


def test_conformance():
    kit = Conformance(**ASCEND)
    # The other runners ran above, and tests/bitexact has the other digests under this profile.
    results = [kit.run(name) for name in kit.names if not re.match("runner: (?!stable_diffusion|embedding, bit)", name)]
    assert [result for result in results if not result.passed] == []
