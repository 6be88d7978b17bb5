"""Checkpoints in one file: each loads as stock's `from_single_file` does, or is refused with its cause."""

import shutil

import pytest
import torch
from diffusers import StableDiffusionPipeline
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file
from transformers import CLIPConfig, CLIPImageProcessor

from omni_core import Omni, SetupError
from support.pictures import Spy, ask, assert_like_stock, grey_levels, stock
from support.pipelines import save_lora
from support.single_file import original_weights

DEFAULT_BASE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
REQUEST = ask("sd", 0, 2)
ONE = torch.ones(1)


@pytest.fixture(scope="module")
def tuned(tiny):
    """The tiny Stable Diffusion with other weights, so that it shows whether a module came from the file."""
    pipeline = stock(tiny["sd"])
    for name in ("unet", "vae", "text_encoder"):
        for weight in pipeline.components[name].parameters():
            weight.data = (weight.data * 1.25).half().float()
    return pipeline


@pytest.fixture(scope="module")
def whole(tuned, tmp_path_factory):
    path = tmp_path_factory.mktemp("single_file") / "model.safetensors"
    save_file({key: tensor.half() for key, tensor in original_weights(tuned).items()}, path)
    return path


@pytest.fixture(scope="module")
def configs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    return str(shutil.copytree(tiny["sd"], folder / "sd", ignore=shutil.ignore_patterns("*.safetensors")))


@pytest.mark.parametrize("platform", ["sim"])
def test_a_file_matches_stock(whole, configs, tuned, load):
    results = load(whole, base_pipeline=configs, dtype="float32").generate(REQUEST)
    reference = StableDiffusionPipeline.from_single_file(str(whole), config=configs, dtype=torch.float32)
    assert_like_stock(reference, [REQUEST], results)
    assert_like_stock(tuned, [REQUEST], results)


def test_auto_takes_the_files_dtype(whole, configs):
    spy = Spy()
    with Omni(whole, platform="sim", dtype="auto", base_pipeline=configs, probes=[spy]):
        assert {(module.dtype, module.device.type) for module in spy.modules.values()} == {(torch.float16, "sim")}


def test_configs_come_from_the_hub_and_then_from_its_cache(whole, tiny, tuned, hub):
    hub.publish(DEFAULT_BASE, tiny["sd"])
    with hub.offline(), pytest.raises(SetupError, match=f"configs and tokenizers from {DEFAULT_BASE}.*base_pipeline"):
        Omni(whole, platform="cpu")
    Omni(whole, platform="cpu").close()
    assert not [request for request in hub.requests if request.file.endswith(".safetensors")]
    with hub.offline(), Omni(whole, platform="cpu") as omni:
        assert_like_stock(tuned, [REQUEST], omni.generate(REQUEST))


def test_a_denoiser_takes_the_rest_from_the_base_pipeline(tiny, tuned, tmp_path, hub):
    path = tmp_path / "unet.safetensors"
    save_file(original_weights(tuned, ["unet"]), path)
    with pytest.raises(SetupError, match=f"only a denoiser; set base_pipeline.*{DEFAULT_BASE}"):
        Omni(path, platform="cpu")
    assert not hub.requests

    hub.publish("some/base", tiny["sd"])
    with Omni(path, platform="cpu", base_pipeline="some/base") as omni:
        results = omni.generate(REQUEST)
    assert_like_stock(stock(tiny["sd"], unet=tuned.unet), [REQUEST], results)
    assert grey_levels(results[0].images[0], stock(tiny["sd"])("a cat", num_inference_steps=2).images[0]) > 1
    assert {name.split("/")[0] for name in hub.downloaded() if name.endswith("safetensors")} == {"text_encoder", "vae"}


def test_a_missing_text_encoder_is_not_taken_from_the_hub_unasked(tiny, tuned, tmp_path, hub):
    hub.publish(DEFAULT_BASE, tiny["sd"])
    save_file(original_weights(tuned, ["unet", "vae"]), tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="has no text_encoder; set base_pipeline"):
        Omni(tmp_path / "model.safetensors", platform="cpu")


def test_a_ckpt_needs_consent(tuned, configs, tmp_path):
    path = tmp_path / "model.ckpt"
    torch.save({"state_dict": original_weights(tuned), "global_step": 1}, path)
    with pytest.raises(SetupError, match=r"pickle.*allow_pickle"):
        Omni(path, platform="cpu", base_pipeline=configs)
    with Omni(path, platform="cpu", base_pipeline=configs, allow_pickle=True) as omni:
        assert_like_stock(tuned, [REQUEST], omni.generate(REQUEST))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["double_blocks.0.img_attn.norm.key_norm.scale"], r"only a denoiser.*FLUX\.1-schnell"),
        (["lora_unet_mid_block_to_q.lora_down.weight"], "LoRA adapter.*lora_modules"),
        (["head.modulation", "blocks.0.ffn.0.scale_weight"], "quantised.*scale_weight"),
        (["control_model.time_embed.0.weight"], "only a ControlNet"),
        (["decoder.conv_in.weight"], "only a VAE"),
        (["model.embed_tokens.weight"], "does not recognise; give the folder"),
        ([], "no weights"),
    ],
)
def test_other_contents_are_named(keys, cause, tmp_path, hub):
    save_file({key: ONE.clone() for key in keys}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=cause):
        Omni(tmp_path / "model.safetensors", platform="cpu")
    assert not hub.requests


def test_a_lora_of_diffusers_is_named(tuned, tmp_path):
    with pytest.raises(SetupError, match=r"LoRA adapter.*lora_modules"):
        Omni(save_lora(tuned, tmp_path / "ink.safetensors", 0), platform="cpu")


def test_a_file_that_is_cut_short(whole, tmp_path):
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:-100])
    with pytest.raises(SetupError, match="cut short"):
        Omni(tmp_path / whole.name, platform="cpu")


@pytest.mark.parametrize(
    ("file", "changes"),
    [("unet/config.json", {"cross_attention_dim": 16}), ("text_encoder/config.json", {"num_hidden_layers": 2})],
)
def test_configs_that_do_not_fit(file, changes, whole, altered):
    with pytest.raises(SetupError, match=f"the {file.split('/')[0]} in .* does not fit.*base_pipeline"):
        Omni(whole, platform="cpu", base_pipeline=str(altered("sd", file, **changes)))


def test_one_file_cannot_fill_two_denoisers(whole, tiny):
    with pytest.raises(SetupError, match=r"one denoiser.*transformer_2"):
        Omni(whole, platform="cpu", base_pipeline=str(tiny["wan"]))


def test_the_base_pipelines_safety_checker_runs_or_each_result_says_that_it_did_not(whole, altered):
    base = altered(
        "sd",
        safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"],
        feature_extractor=["transformers", "CLIPImageProcessor"],
    )
    CLIPImageProcessor(size=8, crop_size=8).save_pretrained(base / "feature_extractor")
    with Omni(whole, platform="cpu", base_pipeline=str(base)) as omni:
        assert "no safety checker was run" in omni.generate(REQUEST)[0].warnings[0]

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPConfig(vision_config=sizes | {"image_size": 8, "patch_size": 4}, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)  # it objects to every picture
    checker.save_pretrained(base / "safety_checker")
    with Omni(whole, platform="cpu", base_pipeline=str(base)) as omni:
        [result] = omni.generate(REQUEST)
    assert result.warnings == ["the model's safety checker blacked out a picture"]
    assert result.images[0].getbbox() is None


def test_settings_that_would_be_ignored(whole, tiny, configs):
    with pytest.raises(SetupError, match="base_pipeline is for a checkpoint in one file"):
        Omni(tiny["sd"], platform="cpu", base_pipeline=configs)
    with pytest.raises(SetupError, match="no variant 'fp16'"):
        Omni(whole, platform="cpu", base_pipeline=configs, variant="fp16")
