"""Sizes, samplers, further arguments and adapters: each is honoured or refused."""

import diffusers
import pytest
import torch

from omni_core import InvalidRequestError, Omni, SetupError
from support.pictures import ask, assert_like_stock, grey_levels, noise_picture, stock
from support.pipelines import save_lora

pytestmark = pytest.mark.xdist_group("images/options")  # its tests share fixtures

PICTURE = noise_picture(0)


@pytest.mark.parametrize(
    ("name", "fields", "size"),
    [
        ("sd", {"image": PICTURE, "size": "32x24"}, (32, 24)),
        ("sd", {"image": noise_picture(0, (21, 13))}, (20, 12)),
        ("flux", {"image": noise_picture(0, (22, 13)), "size": "auto", "width": None, "height": None}, (20, 12)),
        ("flux", {"size": "24x8", "width": None, "height": None}, (24, 8)),
    ],
)
def test_the_size_is_honoured_and_stated(name, fields, size, shared):
    [result] = shared[name].generate(ask(name, 0, **fields))
    assert result.images[0].size == (result.request.width, result.request.height) == size


def test_an_unset_strength_is_each_pipelines_own(shared):
    results = shared["sd"].generate([ask("sd", 0, image=PICTURE), ask("sd", 0, image=PICTURE, mask=PICTURE)])
    assert [result.request.strength for result in results] == [0.8, 1.0]


def test_the_vaes_sampling_follows_the_stream(tiny):
    request, pictures = ask("sd", 0, image=PICTURE, strength=0.4, generator_device="cuda-a100"), []
    for platform in ("cpu", "sim"):
        with Omni(tiny["sd"], platform=platform) as omni:
            pictures.append(omni.generate(request)[0].images[0])
            host = omni.generate(request.model_copy(update={"generator_device": "host"}))[0].images[0]
    assert grey_levels(*pictures) <= 1 < grey_levels(pictures[0], host)


@pytest.mark.parametrize("platform", ["sim"])
def test_editing_leaves_the_shared_weights_in_their_dtype(tiny, load):
    omni = load(tiny["sdxl"], dtype="bfloat16")
    before, _, after = (omni.generate(ask("sd", 0, 4, **fields))[0] for fields in ({}, {"image": PICTURE}, {}))
    assert before.images == after.images


@pytest.mark.parametrize(
    ("name", "fields", "scheduler", "changes"),
    [
        ("sd", {"sampler": "dpmpp_2m"}, "DPMSolverMultistepScheduler", {}),
        ("sd", {"sampler": "HeunDiscreteScheduler"}, "HeunDiscreteScheduler", {}),
        ("wan", {"sampler": "euler"}, "FlowMatchEulerDiscreteScheduler", {"shift": 3}),
        ("wan", {"flow_shift": 9}, "UniPCMultistepScheduler", {"flow_shift": 9}),
    ],
)
def test_a_sampler_is_its_requests_own(name, fields, scheduler, changes, tiny, shared):
    requests, pipeline = [ask(name, 1), ask(name, 1, **fields)], stock(tiny[name])
    results = shared[name].generate(requests)
    assert_like_stock(pipeline, requests[:1], results[:1])
    pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config, **changes)
    assert_like_stock(pipeline, requests[1:], results[1:])


def test_extra_params_reach_the_pipeline(tiny, load):
    request = ask("sd", 1, extra_params={"guidance_rescale": 0.7, "original_size": (64, 32)})
    assert_like_stock(tiny["sdxl"], [request], load(tiny["sdxl"]).generate(request))


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("wan", {"num_frames": 48}, r"4k \+ 1 frames; use num_frames 45 or 49"),
        ("wan", {"width": 480, "height": 700}, "multiples of 16; use height 688 or 704$"),
        ("wan", {"image": PICTURE}, "takes no image, and the request has an image"),
        ("ddpm", {"image": PICTURE}, "takes no image"),
        ("ddpm", {"sampler": "euler"}, "does not suit this model"),
        ("sd", {"strength": 0.5}, "takes no strength"),
        ("sd", {"mask": PICTURE}, "a mask needs an image"),
        ("sd", {"image": [PICTURE] * 2}, "1 image at most"),
        ("sd", {"image": PICTURE, "strength": 0.2}, "leaves none of 3 steps"),
        ("sd", {"image": PICTURE, "size": "1001x700"}, "use width 1000 or 1002"),
        ("sd", {"size": "16x16", "width": 32}, "contradicts"),
        ("sd", {"flow_shift": 2}, "would ignore flow_shift"),
        ("sd", {"lora": "ink"}, "no LoRA named 'ink'"),
        ("sd", {"extra_params": {"etaa": 1}}, "takes no 'etaa' here; it takes: timesteps, sigmas, eta,"),
        ("sd", {"extra_params": {"eta": "high"}}, "eta: Input should be a valid number"),
        ("sd", {"extra_params": {"output_type": "latent"}}, "takes no 'output_type'"),
        ("sd", {"extra_params": {"cross_attention_kwargs": {"scale": 0}}}, "takes no 'cross_attention_kwargs'"),
        ("sd", {"extra_params": {"width": 8}}, "a field of the request"),
        ("flux", {"extra_params": {"sigmas": [1, 0.5]}}, "num_inference_steps would be ignored"),
        ("flux", {"sampler": "ddim"}, "use one of: euler, FlowMatchEulerDiscreteScheduler$"),
    ],
)
def test_refusals(name, fields, cause, shared):
    with pytest.raises(InvalidRequestError, match=cause):
        shared[name].engine.validate(ask(name, 0, **fields))


def test_a_lora_at_scale_zero_changes_nothing_now_or_later(tiny, load, tmp_path):
    path = save_lora(stock(tiny["sd"]), tmp_path / "a.safetensors", 0)
    omni = load(tiny["sd"], lora_modules=f"my.style={path}")
    choices = ["my.style", {"name": "my.style", "scale": 0}, None, "my.style"]
    first, zero, plain, again = (omni.generate(ask("sd", 0, lora=lora))[0].images[0].tobytes() for lora in choices)
    assert first == again != zero == plain


def test_adapters_that_cannot_serve(tiny, tmp_path):
    torch.save({}, tmp_path / "a.bin")
    foreign = save_lora(stock(tiny["wan"]), tmp_path / "wan.safetensors", 0)
    for source, cause in [
        (tmp_path / "a.bin", "allow_pickle"),
        (tmp_path / "no", "is not at"),
        (foreign, "no weights"),
    ]:
        with pytest.raises(SetupError, match=cause):
            Omni(tiny["sd"], platform="cpu", lora_modules={"a": str(source)})


def test_a_lora_for_each_of_two_transformers(tiny, load, tmp_path):
    pipeline, request = stock(tiny["wan"]), ask("wan", 0, lora="a")
    high, low = (save_lora(pipeline, tmp_path / f"{seed}.safetensors", seed) for seed in (0, 1))
    results = load(tiny["wan"], lora_modules={"a": high, "a@transformer_2": low}).generate(request)
    pipeline.load_lora_weights(high, adapter_name="high")
    pipeline.load_lora_weights(low, adapter_name="low", load_into_transformer_2=True)
    assert_like_stock(pipeline, [request], results)
