"""Every family of pipeline against stock diffusers."""

from typing import NamedTuple

import pytest
import torch
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image

from omni_core import ImageRequest, Omni, SetupError, VideoRequest
from support.helpers import drain
from support.pictures import Spy, assert_like_stock, grey_levels, noise_picture, stock_class, stock_picture
from support.pipelines import PictureOnlyProcessor, save_lora

SIZE = {"width": 16, "height": 16}
PICTURE = {"image": noise_picture(0)}
REDRAW = {**PICTURE, "strength": 0.7}
MASKED = {**REDRAW, **SIZE, "mask": Image.linear_gradient("L").resize((16, 16))}
CLIP = {**SIZE, "num_frames": 5}


class Case(NamedTuple):
    folder: str
    stock_class: str
    fields: dict
    sharing: str  # how two requests of one size are expected to share the denoiser


CASES = [
    Case("sd", "StableDiffusionPipeline", SIZE, "joined"),
    Case("sd", "StableDiffusionImg2ImgPipeline", REDRAW, "joined"),
    Case("sd", "StableDiffusionInpaintPipeline", MASKED, "joined"),
    Case("pix2pix", "StableDiffusionInstructPix2PixPipeline", PICTURE, "joined"),
    Case("sdxl", "StableDiffusionXLPipeline", SIZE, "joined"),
    Case("sdxl", "StableDiffusionXLImg2ImgPipeline", REDRAW, "joined"),
    Case("sdxl", "StableDiffusionXLInpaintPipeline", MASKED, "joined"),
    Case("sd3", "StableDiffusion3Pipeline", SIZE, "joined"),
    Case("flux", "FluxPipeline", SIZE, "joined"),
    Case("flux", "FluxImg2ImgPipeline", REDRAW | SIZE, "joined"),
    Case("flux", "FluxInpaintPipeline", MASKED, "joined"),
    Case("kontext", "FluxKontextPipeline", PICTURE | SIZE, "joined"),
    Case("qwen", "QwenImagePipeline", SIZE | {"negative_prompt": "fog"}, "joined"),
    Case("qwen", "QwenImageImg2ImgPipeline", REDRAW | SIZE, "joined"),
    Case("qwen_edit", "QwenImageEditPlusPipeline", SIZE | {"image": [noise_picture(1)] * 2}, "joined"),
    Case("wan", "WanPipeline", CLIP, "joined"),
    Case("wan_i2v", "WanImageToVideoPipeline", CLIP | PICTURE, "joined"),
]
QUICK_ON_SIM = {
    "StableDiffusionXLInpaintPipeline",
    "FluxImg2ImgPipeline",
    "QwenImagePipeline",
    "WanImageToVideoPipeline",
}
JOBS_IN_A_PASS = {"joined": 2, "interleaved": 1}  # of two


@pytest.fixture
def _small_references(monkeypatch):
    """Two pipelines scale every input picture to a megapixel, which would be slow."""
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 32 * 32)
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(16, 16)])


@pytest.fixture
def _no_torchvision_needed(monkeypatch):
    monkeypatch.setitem(vars(transformers), "Qwen2VLProcessor", PictureOnlyProcessor)


def request_for(case, seed, **changes):
    fields = {"prompt": "a cat", "seed": seed, "num_inference_steps": 2} | case.fields | changes
    if case.folder == "kontext":
        fields["extra_params"] = {"max_area": fields["width"] * fields["height"]}
    request_type = VideoRequest if "num_frames" in fields else ImageRequest
    return request_type(**fields)


def mixed_traffic(case):
    """Requests with other adapters, sizes, prompts, steps and guidance, by name."""
    wider = {"width": 32} if "width" in case.fields else {"image": noise_picture(2, (32, 16))}
    guidance = {"true_cfg_scale": 2, "negative_prompt": "mud"} if "qwen" in case.folder else {"guidance_scale": 1}
    return {
        "adapter a": request_for(case, 1, lora="a"),
        "half of adapter a": request_for(case, 1, lora={"name": "a", "scale": 0.5}),
        "adapter b": request_for(case, 1, lora="b"),
        "wider": request_for(case, 4, **wider),
        "longer": request_for(case, 5, prompt="two dogs", num_inference_steps=3),
        "other guidance": request_for(case, 6, **guidance),
    }


@pytest.fixture(scope="module")
def references(tiny, tmp_path_factory):
    """A function that gives a case's adapters, and stock's pictures by name. Both platforms share them."""
    known = {}

    def references_for(case):
        if case.stock_class not in known:
            known[case.stock_class] = make_references(case, tiny[case.folder], tmp_path_factory.mktemp("adapters"))
        return known[case.stock_class]

    return references_for


def make_references(case, model, folder):
    pipeline = stock_class(model, case.stock_class)
    adapters = {name: save_lora(pipeline, folder / f"{name}.safetensors", seed) for seed, name in enumerate("ab")}
    requests = {f"seed {seed}": request_for(case, seed) for seed in (1, 2, 3)} | mixed_traffic(case)
    pictures = {name: stock_picture(pipeline, request) for name, request in requests.items() if not request.lora}
    for name, path in adapters.items():
        pipeline.load_lora_weights(path, adapter_name=name)
    for name, request in requests.items():
        if request.lora:
            pipeline.set_adapters([request.lora.name], [request.lora.scale])
            pictures[name] = stock_picture(pipeline, request)
    assert grey_levels(pictures["adapter a"], pictures["seed 1"]) > 1
    return adapters, pictures


def on(platform, case):
    marks = [pytest.mark.xdist_group(case.stock_class)]  # so that stock's pictures are made once
    if platform == "sim" and case.stock_class not in QUICK_ON_SIM:
        marks.append(pytest.mark.slow)
    return pytest.param(case, platform, id=f"{platform}-{case.stock_class}", marks=marks)


@pytest.mark.usefixtures("_small_references", "_no_torchvision_needed")
@pytest.mark.parametrize(("case", "platform"), [on(platform, case) for case in CASES for platform in ("cpu", "sim")])
def test_alone_in_twos_and_in_mixed_traffic(case, tiny, load, references):
    adapters, expected = references(case)
    spy = Spy()
    omni = load(tiny[case.folder], spy, lora_modules=adapters)
    outputs = {}

    [outputs["seed 1"]] = omni.generate(request_for(case, 1))[0].outputs
    rows_alone = max(spy.rows)
    outputs["seed 2"], outputs["seed 3"] = omni.generate(request_for(case, 2, n=2))[0].outputs
    assert spy.rows[-1] == JOBS_IN_A_PASS[case.sharing] * rows_alone

    traffic = mixed_traffic(case)
    cancelled, *request_ids = omni.engine.add([request_for(case, 7, num_inference_steps=9), *traffic.values()])
    results = {result.request_id: result for result in omni.engine.step()}
    omni.abort(cancelled)
    results |= drain(omni.engine)
    assert results[cancelled].finish_reason == "abort"
    for name, request_id in zip(traffic, request_ids, strict=True):
        assert results[request_id].finish_reason == "stop", results[request_id].error
        [outputs[name]] = results[request_id].outputs

    for name, picture in expected.items():
        assert grey_levels(outputs[name].image or outputs[name].frames, picture) <= 1, name


def test_one_wan_checkpoint_serves_text_and_pictures(tiny, load):
    omni = load(tiny["wan_ti2v"])
    request = VideoRequest(prompt="a cat", seed=1, num_inference_steps=2, **CLIP)
    from_picture = request.model_copy(update={"image": [noise_picture(0)]})
    results = omni.generate([request, from_picture])
    assert_like_stock(tiny["wan_ti2v"], [request], results[:1])
    assert_like_stock(stock_class(tiny["wan_ti2v"], "WanImageToVideoPipeline"), [from_picture], results[1:])


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tiny):
    advice = rf"\.\[vision\]' 'torch=={torch.__version__.split('+')[0]}' 'torchvision==0\.\d+\.\*'"
    with pytest.raises(SetupError, match=advice):
        Omni(tiny["qwen_edit"], platform="cpu")
