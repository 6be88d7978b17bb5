"""What a run without weights finds out before a request is queued, for pipelines whose rules are not known."""

import diffusers
import pytest
import torch

from omni_core import ImageRequest, InvalidRequestError, Omni, VideoRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
from omni_diffusers.prepare.shape_inference import InferredShape, ShapeInference
from omni_diffusers.prepare.shapes_only import ShapesOnly, Undecidable
from omni_diffusers.tiny import save_tiny
from support.pictures import assert_like_stock, noise_picture, stock, without_weights
from sweeps.pipeline_classes import build_named

pytestmark = pytest.mark.xdist_group("sweeps/pipeline_shapes")  # its tests share fixtures

CLIP = {"prompt": "a cat", "seed": 1, "num_inference_steps": 2, "extra_params": {"max_sequence_length": 16}}


@pytest.fixture(scope="module")
def cogvideox(tmp_path_factory):
    folder = save_tiny(lambda: build_named("CogVideoXPipeline"), tmp_path_factory.mktemp("cogvideox"))
    with Omni(folder, platform="cpu") as omni:
        yield omni, stock(folder)


@pytest.fixture(scope="module")
def upscaler(tmp_path_factory):
    return save_tiny(lambda: build_named("LDMSuperResolutionPipeline"), tmp_path_factory.mktemp("upscaler"))


def test_the_pipeline_decides_which_frame_counts_are_valid(cogvideox):
    omni, pipeline = cogvideox
    request = VideoRequest(**CLIP, num_frames=8)
    assert_like_stock(pipeline, [request], omni.generate(request))
    with pytest.raises(InvalidRequestError, match="would make 8 frames, not 5"):
        omni.engine.add([VideoRequest(**CLIP, num_frames=5)])


def test_the_result_has_the_shape_that_the_pipeline_chose(cogvideox):
    (result,) = cogvideox[0].generate(VideoRequest(**CLIP))
    assert (result.request.width, result.request.height, result.request.num_frames) == (32, 32, 9)
    assert len(result.frames) == 9


def test_a_shape_is_inferred_once_and_draws_no_noise(cogvideox, monkeypatch):
    meta_run, results = ShapeInference._meta_run, []

    def counted(*arguments):
        before = torch.get_rng_state()
        results.append(meta_run(*arguments))
        assert torch.equal(before, torch.get_rng_state())
        return results[-1]

    monkeypatch.setattr(ShapeInference, "_meta_run", counted)
    shape = {"width": 16, "height": 48, "num_frames": 1}
    first = VideoRequest(**CLIP, **shape, guidance_scale=3)
    second = first.model_copy(update={"prompt": "two dogs", "num_inference_steps": 3, "guidance_scale": 5})
    cogvideox[0].generate([first, second])
    assert results == [InferredShape(shape)]


def test_an_upscaler_is_asked_for_the_size_of_its_output(upscaler):
    fields = {"image": noise_picture(0, (32, 32)), "seed": 1, "num_inference_steps": 2}
    with Omni(upscaler, platform="cpu") as omni:
        unasked, asked = omni.generate([ImageRequest(**fields), ImageRequest(**fields, size="64x64")])
        assert (unasked.request.width, unasked.request.height) == unasked.images[0].size == (64, 64)
        assert asked.images[0].tobytes() == unasked.images[0].tobytes()
        with pytest.raises(InvalidRequestError, match="would make 64x64, not 32x32"):
            omni.engine.add([ImageRequest(**fields, size="32x32")])
        with pytest.raises(InvalidRequestError, match=r"would fail on this request \(ValueError.*it works at 64x64"):
            omni.engine.add([ImageRequest(**fields | {"image": noise_picture(0, (40, 24))})])


def test_a_size_that_could_not_be_foreseen_comes_with_a_warning(upscaler, monkeypatch):
    monkeypatch.setattr(ShapeInference, "_meta_run", lambda *arguments: InferredShape())
    request = ImageRequest(image=noise_picture(0, (32, 32)), seed=1, num_inference_steps=2)
    with Omni(upscaler, platform="cpu") as omni:
        results = omni.generate(request)
    assert_like_stock(stock(upscaler), [request], results)
    assert results[0].outputs[0].warnings == ["the pipeline made 64x64, not 32x32"]


def test_a_pipeline_whose_guidance_starts_at_zero_takes_a_negative_prompt(tmp_path):
    folder = save_tiny(lambda: build_named("ZImagePipeline"), tmp_path)
    fields = {**CLIP, "width": 16, "height": 16, "negative_prompt": "fog"}
    with Omni(folder, platform="cpu") as omni:
        request = ImageRequest(**fields, guidance_scale=1)
        assert_like_stock(diffusers.ZImagePipeline.from_pretrained(folder), [request], omni.generate(request))
        with pytest.raises(InvalidRequestError, match="negative_prompt would be ignored"):
            omni.generate(ImageRequest(**fields, guidance_scale=0))


def test_small_tensors_keep_their_values_and_large_ones_take_no_memory():
    with ShapesOnly():
        steps = torch.arange(4) * 2
        mask = torch.ones(60_000)
        square = mask[:, None] * mask[None]
        assert steps.tolist() == [0, 2, 4, 6]
        with pytest.raises(Undecidable):
            square.sum().item()
        with pytest.raises(RuntimeError, match=r"size|shape"):
            square + steps
    assert square.is_meta
    assert square.shape == (60_000, 60_000)


def test_a_model_that_compiles_a_part_of_itself_is_left_to_the_real_run(upscaler):
    pipeline = without_weights(upscaler)
    compiled = torch.compile(lambda sample: sample + 1, backend="eager", fullgraph=True)
    pipeline.unet.conv_in.register_forward_hook(lambda module, inputs, output: compiled(output))
    inference = ShapeInference(pipeline, vae_tiling=False)
    assert (
        inference.infer(MetaPipeline(pipeline), ImageRequest(), {"image": noise_picture(0, (32, 32))})
        == InferredShape()
    )
