"""A joined forward pass is limited by its size in tokens."""

from types import SimpleNamespace

import pytest
import torch

from omni_core import Omni
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.batching.tokens import LOWEST_TOKEN_LIMIT, count_tokens
from omni_diffusers.run.pipeline_run import PipelineRun
from support.pictures import Spy, ask, assert_like_stock

TOKENS = 64  # of the tiny DDPM, at 16x16
REQUESTS = [ask("ddpm", seed, 2) for seed in range(5)]


def test_calls_are_joined_up_to_the_limit(tiny):
    with Omni(tiny["ddpm"], platform="cpu", probes=[spy := Spy()], max_num_batched_tokens=3 * TOKENS) as omni:
        assert_like_stock(tiny["ddpm"], REQUESTS, omni.generate(REQUESTS))
    assert spy.rows[-2:] == [3, 2]
    assert max(spy.rows) == 3


@pytest.mark.parametrize("limit", [TOKENS // 2, 2 * TOKENS - 1])
def test_calls_that_are_too_large_take_turns_with_no_trials(tiny, monkeypatch, limit):
    starts = []
    start = PipelineRun.start
    monkeypatch.setattr(PipelineRun, "start", lambda *args, **kwargs: starts.append(start(*args, **kwargs)))
    with Omni(tiny["ddpm"], platform="cpu", probes=[spy := Spy()], max_num_batched_tokens=limit) as omni:
        omni.engine.add(REQUESTS)
        omni.engine.step()
        assert omni.engine.status().running == 5
        assert spy.rows == [1] * 5
    assert len(starts) == 5


def latents(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("config", "arguments", "tokens", "calls_in_a_pass"),
    [
        pytest.param({"in_channels": 3}, {"sample": latents(1, 3, 32, 32)}, 256, 24, id="DDPM"),
        pytest.param({"in_channels": 4}, {"sample": latents(2, 4, 64, 64)}, 2048, 3, id="SD 1.5"),
        pytest.param({"in_channels": 4}, {"sample": latents(2, 4, 128, 128)}, 8192, 0, id="SDXL"),
        pytest.param({"patch_size": 2}, {"hidden_states": latents(1, 4096, 64)}, 4096, 1, id="Qwen-Image"),
        pytest.param(
            {"in_channels": 16, "patch_size": [1, 2, 2]},
            {"timestep": latents(1), "hidden_states": latents(1, 16, 21, 60, 104)},
            32760,
            0,
            id="Wan",
        ),
        pytest.param(
            {"in_channels": 16, "patch_size": 2, "patch_size_t": 2},
            {"hidden_states": latents(2, 22, 16, 96, 170)},
            2 * 11 * 48 * 85,
            0,
            id="CogVideoX, whose frames come before its channels",
        ),
        pytest.param({"in_channels": 16}, {"x": [latents(16, 1, 64, 64)] * 2}, 2048, 3, id="Z-Image, with a list"),
        pytest.param({}, {"noisy": latents(1, 4, 8, 8), "t": latents(1)}, 16, 384, id="another name"),
    ],
)
def test_the_tokens_of_real_calls(config, arguments, tokens, calls_in_a_pass):
    call = DenoiserCall(SimpleNamespace(config=SimpleNamespace(**config)), arguments, "cpu", None)
    assert count_tokens(call) == tokens
    assert LOWEST_TOKEN_LIMIT // tokens == calls_in_a_pass
