"""The picture is stock's own, whatever a pipeline's range, post-processing or way with sizes."""

import diffusers
import pytest
import torch
from PIL import Image

from omni_core import GenerationError, ImageRequest, InvalidRequestError, Omni
from support.pictures import Spy, ask, assert_like_stock, grey_levels, noise_picture, stock, stock_call, stock_class

pytestmark = pytest.mark.xdist_group("images/output_forms")  # its tests share fixtures

KANDINSKY = {"prompt": "a cat", "num_inference_steps": 2, "width": 64, "height": 64}
PLAIN_CAPTION = {"clean_caption": False}


def test_kandinsky_3_whose_tensors_run_from_minus_one(shared, tiny):
    request = ImageRequest(**KANDINSKY, seed=0)
    assert_like_stock(tiny["kandinsky3"], [request], shared["kandinsky3"].generate(request))


def test_the_inner_pipelines_of_kandinsky_2_have_a_scheduler_for_each_request(shared, tiny):
    fields = {**KANDINSKY, "extra_params": {"prior_num_inference_steps": 2}}
    requests = [
        ImageRequest(**fields, seed=0),
        ImageRequest(**fields | {"num_inference_steps": 3}, seed=1),
        ImageRequest(**fields, seed=2, sampler="ddpm"),
    ]
    results = shared["kandinsky22"].generate(requests)
    assert_like_stock(tiny["kandinsky22"], requests[:2], results[:2])
    ddpm = diffusers.DDPMScheduler.from_pretrained(tiny["kandinsky22"], subfolder="scheduler")
    assert_like_stock(stock(tiny["kandinsky22"], scheduler=ddpm), requests[2:], results[2:])


def test_a_size_that_kandinsky_would_round_up_is_refused(shared):
    with pytest.raises(InvalidRequestError, match="multiples of 64; use width 64 or 128"):
        shared["kandinsky22"].engine.validate({**KANDINSKY, "width": 72})


def test_nan_is_caught_in_a_pipeline_that_converts_for_itself(tiny):
    spy = Spy()
    with Omni(tiny["kandinsky22"], platform="cpu", probes=[spy]) as omni:
        spy.modules["movq"].decoder.register_forward_hook(lambda module, args, output: output * torch.nan)
        with pytest.raises(GenerationError, match="the decoded picture holds NaN"):
            omni.generate(KANDINSKY)


def test_a_pipeline_that_cannot_convert_bfloat16_itself(tiny, load):
    omni = load(tiny["ddpm"], dtype="bfloat16")
    [result] = omni.generate(ask("ddpm", 0, 2))
    [exact] = load(tiny["ddpm"]).generate(ask("ddpm", 0, 2))
    assert 0 < grey_levels(result.images[0], exact.images[0]) < 30


@pytest.mark.parametrize("side", [32, 16])
def test_padding_mask_crop_pastes_into_the_picture_at_its_own_size(side, shared, tiny):
    mask = Image.new("L", (32, 32))
    mask.paste(255, (8, 8, 20, 20))
    fields = {"prompt": "a cat", "num_inference_steps": 2, "width": side, "height": side}
    fields["image"] = noise_picture(0, (32, 32))
    [result] = shared["sd"].generate({**fields, "mask": mask, "seed": 0, "extra_params": {"padding_mask_crop": 4}})
    pipeline = stock_class(tiny["sd"], "StableDiffusionInpaintPipeline")
    assert grey_levels(result.images[0], stock_call(pipeline, **fields, mask_image=mask, padding_mask_crop=4)) <= 1


@pytest.mark.parametrize(
    ("sides", "size"),
    [
        ({"width": 320, "height": 320}, (320, 320)),
        ({"width": 101, "height": 75}, (101, 75)),
        ({"width": 128}, (128, 256)),
        ({}, (256, 256)),
    ],
)
def test_pixart_scales_back_from_its_bins(sides, size, shared, tiny):
    request = ImageRequest(prompt="a cat", num_inference_steps=1, seed=0, extra_params=PLAIN_CAPTION, **sides)
    [result] = shared["pixart"].generate(request)
    assert_like_stock(tiny["pixart"], [request], [result])
    assert (result.request.width, result.request.height) == size


def test_a_size_that_pixart_would_crop_away_is_refused(shared, tiny):
    fields = {"prompt": "a cat", "num_inference_steps": 1, "width": 88, "height": 232}
    assert stock_call(stock(tiny["pixart"]), **fields, **PLAIN_CAPTION).size != (88, 232)
    with pytest.raises(InvalidRequestError, match="when it scales back from"):
        shared["pixart"].engine.validate(fields)


def test_hunyuan_makes_the_size_asked_for_and_not_its_nearest_bin(shared, tiny):
    fields = {"prompt": "a cat", "num_inference_steps": 1, "width": 64, "height": 32}
    [result] = shared["hunyuan"].generate({**fields, "seed": 0})
    expected = stock_call(stock_class(tiny["hunyuan"], "HunyuanDiTPipeline"), **fields, use_resolution_binning=False)
    assert grey_levels(result.images[0], expected) <= 1
    with pytest.raises(InvalidRequestError, match="would make 1280x768"):
        shared["hunyuan"].engine.validate({**fields, "extra_params": {"use_resolution_binning": True}})
