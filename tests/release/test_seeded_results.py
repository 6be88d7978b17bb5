"""Seeds give what they gave in release 65001a1, up to rounding."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import omni_core
from support.pictures import CIFAR, noise_picture
from support.texts import SMOL

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/seeded_results.json").read_text())
PICTURE = {"prompt": "a cat", "seed": 7, "num_inference_steps": 3, "width": 16, "height": 16}
REPLY = {"prompt": "Once upon a time", "seed": 7, "max_tokens": 12, "ignore_eos": True}
SEEDED_REQUESTS = {
    "sd": [
        {**PICTURE, "n": 2},
        {**PICTURE, "sampler": "dpmpp_2m", "negative_prompt": "dog"},
        {**PICTURE, "generator_device": "cuda-a100"},
        {**PICTURE, "image": noise_picture(1), "strength": 0.7},
    ],
    "flux": [PICTURE],
    "wan": [{**PICTURE, "num_frames": 5}],
    "llama": [
        {**REPLY, "n": 2},
        {**REPLY, "temperature": 0},
        {**REPLY, "temperature": 1.5, "top_p": 0.8, "top_k": 40, "min_p": 0.01},
        {**REPLY, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {40: 4}},
    ],
    "bert": [{"input": "a cat"}],
    CIFAR: [{"seed": 0, "num_inference_steps": 4}],
    SMOL: [{"messages": [{"role": "user", "content": "Tell me a story."}], "seed": 7, "max_tokens": 12}],
}


def with_fixed_weights(model, folder):
    """A copy of a tiny model, whose weights do not depend on how a library's version initialises them."""
    shutil.copytree(model, folder)
    for path in folder.rglob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
            is_scale = weight.size == max(weight.shape, default=1) and name.endswith(("weight", "gamma"))
            fan_in = weight[0].size if weight.ndim > 1 else 100
            weights[name] = (1 + values / 10 if is_scale else values / fan_in**0.5).astype(weight.dtype)
        save_file(weights, path, {"format": "pt"})
    return folder


def seeded_results(name, model):
    """For each output: its tokens, some of its pixels, or the start of its vector."""
    with omni_core.Omni(model, platform="cpu") as engine:
        outputs = [output for result in engine.generate(SEEDED_REQUESTS[name]) for output in result.outputs]
    summaries = []
    for output in outputs:
        if output.image or output.frames:
            pixels = np.asarray(output.image or output.frames).ravel()
            summaries.append(pixels[np.linspace(0, len(pixels) - 1, 40).astype(int)].tolist())
        elif output.embedding is not None:
            summaries.append(output.embedding[:16].astype(float).round(6).tolist())
        else:
            summaries.append(output.token_ids)
    return summaries


@pytest.mark.parametrize("name", RELEASED)
def test_seeds_keep_their_results(name, tiny, llama, bert, tmp_path):
    text_models = {"llama": llama, "bert": bert}
    model = name
    if "/" not in name:
        model = with_fixed_weights(text_models.get(name) or tiny[name], tmp_path / name)
    rounding = {"llama": 0, SMOL: 0, "bert": 1e-4}.get(name, 1)  # a picture may be a grey level off
    np.testing.assert_allclose(seeded_results(name, model), RELEASED[name], rtol=0, atol=rounding)
