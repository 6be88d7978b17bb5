"""Every family of pipeline against stock diffusers. The table in docs/models.md is what these tests find."""

from pathlib import Path

import diffusers
import pytest
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image

from omni_core import ImageRequest, Omni, SetupError, VideoRequest
from support.helpers import drain
from support.pictures import Spy, assert_like_stock, grey_levels, noise_picture, stock, stock_picture
from support.pipelines import PictureOnlyProcessor, save_lora

DOCS = Path(__file__).parents[2] / "docs/models.md"
SIZE = {"width": 16, "height": 16}
PICTURE = {"image": noise_picture(0)}
REDRAW = {**PICTURE, "strength": 0.7}
MASKED = {**REDRAW, **SIZE, "mask": Image.linear_gradient("L").resize((16, 16))}
CLIP = {**SIZE, "num_frames": 5}
WITHOUT_T5 = {"text_encoder_3": None, "tokenizer_3": None}
CASES = [  # the folder, the class that stock diffusers needs, its task, and its fields
    ("sd", "StableDiffusionPipeline", "text to image", SIZE),
    ("sd", "StableDiffusionImg2ImgPipeline", "image to image", REDRAW),
    ("sd", "StableDiffusionInpaintPipeline", "inpainting", MASKED),
    ("pix2pix", "StableDiffusionInstructPix2PixPipeline", "instruction edit", PICTURE),
    ("sdxl", "StableDiffusionXLPipeline", "text to image", SIZE),
    ("sdxl", "StableDiffusionXLImg2ImgPipeline", "image to image", REDRAW),
    ("sdxl", "StableDiffusionXLInpaintPipeline", "inpainting", MASKED),
    ("sd3", "StableDiffusion3Pipeline", "text to image", SIZE),
    ("flux", "FluxPipeline", "text to image", SIZE),
    ("flux", "FluxImg2ImgPipeline", "image to image", REDRAW | SIZE),
    ("flux", "FluxInpaintPipeline", "inpainting", MASKED),
    ("kontext", "FluxKontextPipeline", "instruction edit", PICTURE | SIZE),
    ("qwen", "QwenImagePipeline", "text to image", SIZE | {"negative_prompt": "fog"}),
    ("qwen", "QwenImageImg2ImgPipeline", "image to image", REDRAW | SIZE),
    ("qwen_edit", "QwenImageEditPlusPipeline", "edit of several pictures", SIZE | {"image": [noise_picture(1)] * 2}),
    ("wan", "WanPipeline", "text to video", CLIP),
    ("wan_i2v", "WanImageToVideoPipeline", "image to video", CLIP | PICTURE),
]


@pytest.fixture
def _small_references(monkeypatch):
    """These two scale every input picture to a megapixel."""
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 32 * 32)
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(16, 16)])
    monkeypatch.setitem(vars(transformers), "Qwen2VLProcessor", PictureOnlyProcessor)


def oracle(folder, name):
    pipeline = getattr(diffusers, name).from_pretrained(folder, **(WITHOUT_T5 if "Diffusion3" in name else {}))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.mark.usefixtures("_small_references")
@pytest.mark.parametrize(("folder", "name", "task", "fields"), CASES, ids=[case[1] for case in CASES])
def test_alone_in_twos_and_in_mixed_traffic(folder, name, task, fields, tiny, load, tmp_path):
    pipeline, kind = oracle(tiny[folder], name), VideoRequest if "video" in task else ImageRequest
    adapters = {key: save_lora(pipeline, tmp_path / f"{key}.safetensors", seed) for seed, key in enumerate("ab")}
    omni = load(tiny[folder], spy := Spy(), lora_modules=adapters)

    def ask(seed, **changes):
        request = {"prompt": "a cat", "seed": seed, "num_inference_steps": 2, **fields, **changes}
        area = {"extra_params": {"max_area": request["width"] * 16}} if folder == "kontext" else {}
        return kind(**request, **area)

    assert_like_stock(pipeline, [ask(1)], omni.generate(ask(1)))
    rows_alone = max(spy.rows)
    assert_like_stock(pipeline, [ask(2, n=2)], omni.generate(ask(2, n=2)))
    sharing = "joined" if spy.rows[-1] == 2 * rows_alone else "interleaved"
    assert f"| `{name}` | {task} | {sharing} |" in DOCS.read_text()

    wider = {"width": 32} if "width" in fields else {"image": noise_picture(2, (32, 16))}
    guidance = {"true_cfg_scale": 2, "negative_prompt": "mud"} if "qwen" in folder else {"guidance_scale": 1}
    crowd = [ask(4, **wider), ask(5, prompt="two dogs", num_inference_steps=3), ask(6, **guidance)]
    styled = [ask(1, lora="a"), ask(1, lora={"name": "a", "scale": 0.5}), ask(1, lora="b")]
    cancelled, *names = omni.engine.add([ask(7, num_inference_steps=9), *styled, *crowd])
    early = {result.request_id: result for result in omni.engine.step()}
    omni.abort(cancelled)
    results = early | drain(omni.engine)
    assert results[cancelled].finish_reason == "abort"
    results = [results[key] for key in names]
    assert_like_stock(pipeline, crowd, results[3:])
    plain = stock_picture(pipeline, ask(1))
    for key, path in adapters.items():
        pipeline.load_lora_weights(path, adapter_name=key)
    for request, result in zip(styled, results, strict=False):
        pipeline.set_adapters([request.lora.name], [request.lora.scale])
        assert_like_stock(pipeline, [request], [result])
    assert grey_levels(results[0].frames or results[0].images[0], plain) > 1


def test_one_wan_checkpoint_serves_text_and_pictures(tiny, load):
    omni, request = load(tiny["wan_ti2v"]), VideoRequest(prompt="a cat", seed=1, num_inference_steps=2, **CLIP)
    from_picture = request.model_copy(update={"image": [noise_picture(0)]})
    results = omni.generate([request, from_picture])
    assert_like_stock(stock(tiny["wan_ti2v"]), [request], results[:1])
    assert_like_stock(oracle(tiny["wan_ti2v"], "WanImageToVideoPipeline"), [from_picture], results[1:])


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tiny):
    with pytest.raises(SetupError, match="pip install torchvision"):
        Omni(tiny["qwen_edit"], platform="cpu")
