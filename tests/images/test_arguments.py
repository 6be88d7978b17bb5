"""Empty negative prompts, samplers and `extra_params`: stock's picture, or the request's own error."""

import diffusers
import pytest
from diffusers.utils import dummy_torch_and_scipy_objects, dummy_torch_and_torchsde_objects

from omni_core import GenerationError, InvalidRequestError, Omni
from support.pictures import Spy, ask, assert_like_stock, grey_levels, stock

pytestmark = pytest.mark.xdist_group("images/arguments")  # its tests share fixtures

SIZE = {"width": 16, "height": 16}


@pytest.mark.parametrize(("name", "fields"), [("sdxl", {}), ("flux", {"true_cfg_scale": 3}), ("qwen", {})])
def test_an_empty_negative_prompt_is_not_none(name, fields, shared, tiny):
    requests = [ask("sd", 0, negative_prompt="", **SIZE, **fields), ask("sd", 0, **SIZE)]
    empty, none = shared[name].generate(requests)
    assert_like_stock(tiny[name], requests, [empty, none])
    assert grey_levels(empty.images[0], none.images[0]) > 0


def test_the_result_has_the_true_cfg_scale_that_took_effect(shared):
    guided, unguided = shared["qwen"].engine.validate([ask("sd", 0, negative_prompt=""), ask("sd", 0)])
    assert (guided.true_cfg_scale, unguided.true_cfg_scale) == (4.0, 1.0)


@pytest.mark.parametrize(("name", "fields"), [("ddpm", {}), ("flux", {}), ("sd", {"guidance_scale": 1})])
def test_an_empty_negative_prompt_that_cannot_matter_is_accepted(name, fields, shared):
    [empty] = shared[name].generate(ask(name, 0, negative_prompt="", **fields))
    [none] = shared[name].generate(ask(name, 0, **fields))
    assert grey_levels(empty.images[0], none.images[0]) == 0


@pytest.mark.parametrize("sampler", ["LCMScheduler", "TCDScheduler", "SASolverScheduler", "DDIMParallelScheduler"])
def test_samplers_that_diffusers_does_not_list_as_compatible(sampler, shared, tiny):
    pipeline, request = stock(tiny["sd"]), ask("sd", 0, 4, sampler=sampler)
    pipeline.scheduler = getattr(diffusers, sampler).from_config(pipeline.scheduler.config)
    assert_like_stock(pipeline, [request], shared["sd"].generate(request))


def test_a_model_that_was_saved_with_lcm_can_use_the_usual_samplers(altered):
    folder = altered("sd", scheduler=["diffusers", "LCMScheduler"])
    pipeline, request = stock(folder), ask("sd", 0, sampler="euler")
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    with Omni(folder, platform="cpu") as omni:
        assert_like_stock(pipeline, [request], omni.generate(request))


def test_samplers_without_torchsde_and_scipy(tiny, monkeypatch):
    """Where a scheduler's package is missing, diffusers exports these stand-ins."""
    missing = [
        dummy_torch_and_torchsde_objects.DPMSolverSDEScheduler,
        dummy_torch_and_scipy_objects.LMSDiscreteScheduler,
    ]
    for stand_in in missing:
        monkeypatch.setattr(diffusers, stand_in.__name__, stand_in)
    for package in ("torchsde", "scipy"):
        monkeypatch.setitem(diffusers.utils.import_utils.BACKENDS_MAPPING, package, (lambda: False, "{0} is missing"))
    samplers = ["euler", "euler_a", "heun", "dpmpp_2m", "unipc", "ddim", "ddpm", "LCMScheduler", "PNDMScheduler"]
    requests = [ask("sd", 0, 4, sampler=name) for name in [*samplers, *(stand_in.__name__ for stand_in in missing)]]
    with Omni(tiny["sd"], platform="cpu") as omni:
        *finished, without_torchsde, without_scipy = omni.generate(requests, on_error="return")
    assert [result.finish_reason for result in finished] == ["stop"] * len(samplers)
    assert str(without_torchsde.error).endswith("pip install torchsde")
    assert str(without_scipy.error).endswith("pip install scipy")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("sd", {"extra_params": {"sigmas": [9, 5, 1]}}, "EulerAncestralDiscreteScheduler takes no sigmas"),
        ("sd", {"extra_params": {"timesteps": [1, 2, 3]}, "sampler": "ddpm"}, "refuses these timesteps"),
        ("sd", {"extra_params": {"timesteps": []}, "sampler": "ddpm"}, "timesteps is empty"),
        ("sd", {"extra_params": {"clip_skip": 1e9}}, "clip_skip is 1000000000, and this text encoder allows 0 to 1"),
        ("sdxl", {"extra_params": {"clip_skip": 1}}, "allows 0 to 0"),
        ("sd", {"extra_params": {"eta": "inf"}}, "eta must be finite"),
        ("sd", {"extra_params": {"sigmas": nested(5000)}}, "nested over 4 deep"),
        ("sd", {"extra_params": {"sigmas": [0.5] * 10**6}}, "over 10000 values"),
        ("sdxl", {"extra_params": {"prompt_2": "a" * 10**6}}, "over 100000 characters"),
    ],
)
def test_extra_params_that_cannot_work_are_refused_before_queueing(name, fields, cause, shared):
    with pytest.raises(InvalidRequestError, match=cause):
        shared[name].engine.validate(ask("sd", 0, **fields))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("sdxl", {"extra_params": {"clip_skip": 0}}),
        ("flux", {"extra_params": {"sigmas": [1, 0.6, 0.2]}}),
        ("sdxl", {"extra_params": {"timesteps": [900, 500, 100]}}),
    ],
)
def test_extra_params_at_the_edge_still_work(name, fields, shared, tiny):
    request = ask("sd", 0, **SIZE, **fields)
    assert_like_stock(tiny[name], [request], shared[name].generate(request))


@pytest.mark.parametrize("extra_params", [{"original_size": [10**400, 1]}, {"guidance_rescale": 1e39}])
def test_what_only_the_run_can_find_is_still_the_requests_fault(extra_params, shared):
    requests = [ask("sd", 0, extra_params=extra_params), ask("sd", 0)]
    bad, good = shared["sdxl"].generate(requests, on_error="return")
    assert isinstance(bad.error, InvalidRequestError)
    assert f"failed with this {next(iter(extra_params))}" in str(bad.error)
    assert good.finish_reason == "stop"


def test_a_fault_of_the_model_is_not_blamed_on_extra_params(tiny):
    def fail(module, args):
        raise RuntimeError("a broken kernel")

    spy = Spy()
    with Omni(tiny["sd"], platform="cpu", probes=[spy]) as omni:
        spy.modules["vae"].decoder.register_forward_pre_hook(fail)
        with pytest.raises(GenerationError, match="a broken kernel"):
            omni.generate(ask("sd", 0, extra_params={"eta": 0.5}))


def test_limits_see_converted_values_and_what_multiplies_the_cost(shared, monkeypatch):
    def limits(request):
        if (request.extra_params or {}).get("max_sequence_length", 0) > 4096:
            raise InvalidRequestError("max_sequence_length is over 4096")
        if request.num_inference_steps > 200:
            raise InvalidRequestError("num_inference_steps is over 200")

    for name in ("wan", "kandinsky22"):
        monkeypatch.setattr(shared[name].engine, "policy", limits)
    [request] = shared["wan"].engine.validate(ask("wan", 0, extra_params={"max_sequence_length": "64"}))
    assert request.extra_params == {"max_sequence_length": 64}
    with pytest.raises(InvalidRequestError, match="over 4096"):
        shared["wan"].engine.validate(ask("wan", 0, extra_params={"max_sequence_length": "40000"}))
    with pytest.raises(InvalidRequestError, match=r"prior_num_inference_steps counts as num_inference_steps.*over 200"):
        shared["kandinsky22"].engine.validate(ask("sd", 0, extra_params={"prior_num_inference_steps": "999"}))


@pytest.mark.parametrize(("name", "fps", "frames"), [("wan", 16, 65), ("wan_ti2v", 24, 97)])
def test_each_video_family_has_its_own_frame_rate(name, fps, frames, shared):
    [request] = shared[name].engine.validate({"prompt": "a cat", "seconds": 4})
    assert (request.fps, request.num_frames) == (fps, frames)


def test_eulers_last_sigma_is_no_step(shared, tiny):
    fields = {"prompt": "a cat", "seed": 0, **SIZE, "sampler": "euler", "extra_params": {"sigmas": [14, 6, 2, 0]}}
    requests = [fields, fields | {"num_inference_steps": 3}]
    for result in shared["sdxl"].generate(requests):
        assert result.request.num_inference_steps == result.steps_done == 3
    for changes, cause in [({"num_inference_steps": 4}, "makes 3 steps"), ({"extra_params": {"sigmas": [1]}}, "two")]:
        with pytest.raises(InvalidRequestError, match=cause):
            shared["sdxl"].generate(fields | changes)
