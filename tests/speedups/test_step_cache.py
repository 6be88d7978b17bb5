"""Each request has a step cache of its own, and gives what stock diffusers gives with that cache alone."""

import gc
import json

import diffusers
import pytest
from diffusers.hooks.hooks import StateManager

from omni_core import Engine, InvalidRequestError, Omni, SetupError
from support.helpers import drain
from support.pictures import Spy, ask, grey_levels, stock, stock_picture

STEPS = 8
CONFIGS = {
    "first_block:0.9": lambda pipeline: diffusers.FirstBlockCacheConfig(threshold=0.9),
    "taylorseer:4": lambda pipeline: diffusers.TaylorSeerCacheConfig(cache_interval=4),
    "pyramid:3": lambda pipeline: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=3, current_timestep_callback=lambda: pipeline.current_timestep
    ),
}


def stock_with_cache(folder, request, choice):
    pipeline = stock(folder)
    for name in ("transformer", "transformer_2"):
        if choice in CONFIGS and name in pipeline.components:
            pipeline.components[name].enable_cache(CONFIGS[choice](pipeline))
    return stock_picture(pipeline, request.model_copy(update={"step_cache": None}))


@pytest.mark.parametrize(
    ("platform", "name", "choices"), [("sim", "flux", list(CONFIGS)), ("cpu", "wan", ["first_block:0.9"])]
)
def test_concurrent_requests_each_equal_stock_with_that_cache_alone(name, choices, tiny, platform):
    choices = [*choices, choices[0], "none"]
    requests = [ask(name, seed, STEPS, step_cache=choice) for seed, choice in enumerate(choices)]
    with Engine(tiny[name], platform=platform) as engine:
        ids = engine.add(requests)
        engine.step()
        assert len(engine.scheduler.running) == len(requests)
        results = drain(engine)
    for request, request_id in zip(requests, ids, strict=True):
        made = results[request_id].outputs[0].image or results[request_id].frames
        expected = stock_with_cache(tiny[name], request, request.step_cache)
        assert grey_levels(made, expected) <= 1
        if request.step_cache != "none":
            assert grey_levels(expected, stock_with_cache(tiny[name], request, None)) > 0


def test_the_setting_is_a_default_that_results_and_pictures_name(tiny):
    with Omni(tiny["flux"], platform="cpu", step_cache="first_block:0.9") as omni:
        default, without = omni.generate([ask("flux", 1, STEPS), ask("flux", 1, STEPS, step_cache="none")])
    assert grey_levels(default.images[0], stock_with_cache(tiny["flux"], ask("flux", 1, STEPS), "first_block:0.9")) <= 1
    assert grey_levels(without.images[0], stock_with_cache(tiny["flux"], ask("flux", 1, STEPS), None)) <= 1
    assert (default.request.step_cache, default.transforms[0].name) == ("first_block:0.9", "step_cache")
    assert json.loads(default.images[0].info["omni"])["request"]["step_cache"] == "first_block:0.9"


def test_a_cancelled_request_leaves_nothing_behind(tiny):
    def count_states():
        gc.collect()
        return sum(type(each) is StateManager for each in gc.get_objects())

    spy = Spy()
    with Engine(tiny["flux"], platform="cpu", probes=[spy]) as engine:
        request = ask("flux", 1, STEPS, step_cache="first_block:0.9")
        engine.validate([request])
        before = count_states()
        ids = engine.add(request)
        for _ in range(3):
            engine.step()
        assert count_states() > before
        engine.abort(ids)
        [plain] = engine.add(ask("flux", 1, STEPS))
        result = drain(engine)[plain]
        assert count_states() == before
    assert not any("forward" in vars(layer) for layer in spy.denoiser.modules())
    assert grey_levels(result.images[0], stock_with_cache(tiny["flux"], ask("flux", 1, STEPS), None)) <= 1


@pytest.mark.parametrize(
    ("name", "choice", "cause"),
    [
        ("sd", "first_block", "no step cache for UNet2DConditionModel"),
        ("flux", "teacache", "is not one of: first_block"),
        ("flux", "first_block:nan", "threshold of 0 or more"),
        ("flux", "taylorseer:2.5", "whole number"),
    ],
)
def test_a_cache_that_cannot_be_used_is_refused_before_anything_runs(name, choice, cause, tiny):
    with pytest.raises(SetupError, match=cause):
        Omni(tiny[name], platform="cpu", step_cache=choice)
    with Omni(tiny[name], platform="cpu") as omni, pytest.raises(InvalidRequestError, match=cause):
        omni.generate(ask(name, 0, step_cache=choice))
