import pytest

from omni_core import ImageRequest, InvalidRequestError, Omni, SetupError
from support.pictures import ask, assert_like_stock, stock


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("ddpm", {"prompt": "a cat"}, "takes no prompt; it takes num_inference_steps"),
        ("ddpm", {"guidance_scale": 2}, "takes no guidance_scale"),
        ("ddpm", {"width": 32}, "16x16 pictures only"),
        ("ddpm", {"num_inference_steps": 1001}, "1000 would do"),
        ("sd", {"num_inference_steps": 1000}, "999 would do"),
        ("sd", {"prompt": ""}, "needs a prompt"),
        ("sd", {"prompt": "a " * 80}, "82 tokens, and the model reads 77"),
        ("sd", {"width": 20}, "multiples of 8; use width 16 or 24$"),
        ("sd", {"width": 3, "height": 9}, "width 8, height 8 or 16$"),
        ("sd", {"negative_prompt": "fog", "guidance_scale": 1}, "set guidance_scale above 1"),
        ("sd", {"true_cfg_scale": 2}, "takes no true_cfg_scale"),
        ("flux", {"height": 18}, "multiples of 4; use height 16 or 20$"),
        ("flux", {"negative_prompt": "fog"}, "set true_cfg_scale above 1"),
        ("flux", {"true_cfg_scale": 2}, "give a negative_prompt"),
        ("flux", {"prompt": "a " * 300}, "the model reads 512"),
        ("flux", {"generator_device": "dice"}, "not one of: host"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_queueing(shared, name, fields, cause):
    engine = shared[name].engine
    with pytest.raises(InvalidRequestError, match=cause):
        engine.add([ask(name, 0), ask(name, 1, **fields)])
    assert not engine.has_unfinished()


def test_what_looks_odd_and_is_fine(shared):
    assert shared["ddpm"].generate(ask("ddpm", 0, prompt="", width=16))[0].images[0].size == (16, 16)
    assert shared["flux"].generate(ask("flux", 0, prompt="a " * 100))[0].images  # too long for CLIP alone


def test_guidance_on_a_model_that_has_none(altered):
    folder = altered("flux", "transformer/config.json", guidance_embeds=False)
    with Omni(folder, platform="cpu") as omni, pytest.raises(InvalidRequestError, match="ignore guidance_scale"):
        omni.generate(ask("flux", 0, guidance_scale=4))


def test_defaults_are_the_pipelines_own(shared):
    request = shared["sd"].generate(ImageRequest(prompt="a cat", num_inference_steps=1))[0].request
    assert (request.width, request.height, request.guidance_scale) == (16, 16, 7.5)


def test_pickled_weights_need_consent(tiny, tmp_path):
    (pipeline := stock(tiny["ddpm"])).save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(SetupError, match="allow_pickle"):
        Omni(tmp_path, platform="cpu")
    with Omni(tmp_path, platform="cpu", allow_pickle=True) as omni:
        assert_like_stock(pipeline, [ask("ddpm", 0)], omni.generate(ask("ddpm", 0)))


@pytest.mark.parametrize(
    ("file", "index"),
    [
        ("own.py", {"_class_name": ["own", "Own"]}),
        ("unet/own.py", {"unet": ["own", "Own"]}),
        ("unet/diffusers.py", {}),
    ],
)
def test_a_models_own_code_needs_consent(altered, tmp_path, file, index):
    folder = altered("ddpm", **index)
    (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match="trust_remote_code"):
        Omni(folder, platform="cpu")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model_index.json", lambda path: path.unlink(), "no runner serves"),
        ("model_index.json", lambda path: path.write_text("{"), "model_index.json is not JSON"),
        ("unet/config.json", lambda path: path.unlink(), "config.json"),
        ("unet/diffusion_pytorch_model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:99]), "damaged"),
    ],
)
def test_a_damaged_model_is_a_setup_error(altered, file, damage, cause):
    damage((folder := altered("ddpm")) / file)
    with pytest.raises(SetupError, match=cause):
        Omni(folder, platform="cpu")
