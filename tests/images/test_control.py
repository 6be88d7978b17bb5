"""`control_image`, for ControlNets, adapters and Flux Control."""

import json

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from omni_core import InvalidRequestError, Omni, SetupError
from omni_diffusers.cli import generate
from support.pictures import grey_levels, noise_picture, saved, stock_call, stock_class

pytestmark = pytest.mark.xdist_group("images/control")  # its tests share fixtures

FIELDS = {"prompt": "a cat", "num_inference_steps": 2, "width": 16, "height": 16}
CONTROL, SECOND, PICTURE = noise_picture(1), noise_picture(2), noise_picture(3)
MASK = Image.linear_gradient("L").resize((16, 16))
GUIDED = {"control_image": CONTROL}
REDRAWN = {**GUIDED, "image": PICTURE, "strength": 1.0}
MASKED = {**REDRAWN, "mask": MASK}
STOCK_MASKED = {**REDRAWN, "mask_image": MASK}
BOTH = [CONTROL, SECOND]
WEIGHTS = {"adapter_conditioning_scale": [1.0, 0.5]}
CASES = [  # the folder, our fields, stock's class, and stock's arguments
    ("sd_controlnet", GUIDED, "StableDiffusionControlNetPipeline", {"image": CONTROL}),
    ("sd_controlnet", {"image": CONTROL}, "StableDiffusionControlNetPipeline", {"image": CONTROL}),
    ("sd_controlnet", REDRAWN, "StableDiffusionControlNetImg2ImgPipeline", REDRAWN),
    ("sd_controlnet", MASKED, "StableDiffusionControlNetInpaintPipeline", STOCK_MASKED),
    ("sd_controlnets", {"control_image": BOTH}, "StableDiffusionControlNetPipeline", {"image": BOTH}),
    ("sdxl_controlnet", GUIDED, "StableDiffusionXLControlNetPipeline", {"image": CONTROL}),
    ("sdxl_controlnet", REDRAWN, "StableDiffusionXLControlNetImg2ImgPipeline", REDRAWN),
    ("sd_sketch_adapter", GUIDED, "StableDiffusionAdapterPipeline", {"image": CONTROL.convert("L")}),
    (
        "sd_adapters",
        {"control_image": BOTH, "extra_params": WEIGHTS},
        "StableDiffusionAdapterPipeline",
        {"image": BOTH, **WEIGHTS},
    ),
    ("sd3_controlnet", GUIDED, "StableDiffusion3ControlNetPipeline", GUIDED),
    (
        "sd3_inpainting_controlnet",
        {"image": PICTURE, "mask": MASK},
        "StableDiffusion3ControlNetInpaintingPipeline",
        {"control_image": PICTURE, "control_mask": MASK},
    ),
    (
        "sd3_inpainting_controlnet",
        {"control_image": PICTURE, "mask": MASK},
        "StableDiffusion3ControlNetInpaintingPipeline",
        {"control_image": PICTURE, "control_mask": MASK},
    ),
    ("flux_controlnet", GUIDED, "FluxControlNetPipeline", GUIDED),
    ("flux_controlnet", MASKED, "FluxControlNetInpaintPipeline", STOCK_MASKED),
    ("flux_control", GUIDED, "FluxControlPipeline", GUIDED),
    ("flux_control", REDRAWN, "FluxControlImg2ImgPipeline", REDRAWN),
]


@pytest.mark.parametrize(("folder", "fields", "class_name", "arguments"), CASES, ids=[case[2] for case in CASES])
def test_a_control_picture_gives_stocks_picture(folder, fields, class_name, arguments, shared, tiny):
    pipeline = stock_class(tiny[folder], class_name)
    [result] = shared[folder].generate({**FIELDS, **fields, "seed": 0, "n": 2})
    for seed, picture in enumerate(result.images):
        assert grey_levels(picture, stock_call(pipeline, seed, **FIELDS, **arguments)) <= 1
    for name in ("image", "control_image"):
        assert (getattr(result.request, name) is not None) == (name in fields)


@pytest.mark.parametrize("folder", ["sd_controlnet", "flux_controlnet"])
def test_joined_requests_keep_their_own_control_pictures(folder, shared):
    requests = [{**FIELDS, "seed": 0, "control_image": picture} for picture in BOTH]
    together = [result.images[0] for result in shared[folder].generate(requests)]
    alone = [shared[folder].generate(request)[0].images[0] for request in requests]
    assert grey_levels(together, alone) <= 1
    assert grey_levels(*together) > 1


@pytest.mark.parametrize("size", [None, "auto"])
def test_the_size_follows_the_control_picture(size, shared, tiny):
    fields, control = {"prompt": "a cat", "num_inference_steps": 1}, noise_picture(0, (25, 16))
    [result] = shared["sd_controlnet"].generate({**fields, "control_image": saved(control), "size": size, "seed": 0})
    expected = stock_call(stock_class(tiny["sd_controlnet"], CASES[0][2]), **fields, image=control)
    assert grey_levels(result.images[0], expected) <= 1
    assert (result.request.width, result.request.height) == (24, 16)
    assert result.request.control_image == [control]
    assert "control_image" not in json.loads(result.images[0].info["omni"])["request"]


@pytest.mark.parametrize(
    ("folder", "fields", "cause"),
    [
        ("sd", GUIDED, "takes no control_image"),
        ("sd_controlnet", {}, "needs a control_image"),
        ("sd_controlnet", {"image": PICTURE, "mask": MASK}, "needs a control_image"),
        ("sd_controlnet", {"control_image": BOTH}, "takes 1 control_image with this model, not 2"),
        ("sd_controlnet", {"control_image": b"<html>"}, "the control_image is not a picture"),
        ("sd_controlnets", GUIDED, "takes 2 control_image with this model, not 1"),
        ("flux_controlnet", {}, "needs a control_image"),
        ("flux_controlnet", {"image": PICTURE}, "needs a control_image"),
        ("flux_control", {}, "needs a control_image"),
        ("sd3_controlnet", {**GUIDED, "image": PICTURE, "mask": MASK}, "takes no image"),
    ],
)
def test_a_missing_or_spare_picture_is_refused_before_queueing(folder, fields, cause, shared):
    with pytest.raises(InvalidRequestError, match=cause):
        shared[folder].engine.validate({**FIELDS, **fields})


def test_a_pipeline_whose_input_no_field_can_give_is_refused_at_load(altered):
    with pytest.raises(SetupError, match="needs video, which no field of a request can give"):
        Omni(altered("wan", _class_name="WanVideoToVideoPipeline"), platform="cpu")
    with pytest.raises(SetupError, match="needs image_embeds, negative_image_embeds, which no field"):
        Omni(altered("kandinsky22", _class_name="KandinskyV22Pipeline"), platform="cpu")


def test_control_pictures_from_the_command_line(shared, tiny, tmp_path):
    flags = ["--prompt", "a cat", "--steps", 2, "--seed", 0, "-o", tmp_path / "out.png", "--platform", "cpu"]
    for index, picture in enumerate(BOTH):
        picture.save(tmp_path / f"{index}.png")
        flags += ["--control-image", tmp_path / f"{index}.png"]
    app = typer.Typer()
    app.command()(generate)
    done = CliRunner().invoke(app, [str(word) for word in (tiny["sd_controlnets"], *flags)])
    assert done.exit_code == 0, done.exception
    [expected] = shared["sd_controlnets"].generate({**FIELDS, "control_image": BOTH, "seed": 0})
    assert grey_levels(Image.open(tmp_path / "out.png"), expected.images[0]) == 0
