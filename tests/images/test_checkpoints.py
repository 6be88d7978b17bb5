"""Pipelines in diffusers' layout, as they come: variants, shards, dtypes, pickles, and a hub that may fail."""

import gc
import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

import diffusers
import pytest
import torch

from omni_core import ModelTransform, Omni, SetupError, get_platform
from omni_core.sdk import Transforms, resolve_settings
from omni_diffusers.model.checkpoint import find_checkpoint
from omni_diffusers.model.components import modules_of
from omni_diffusers.model.loading import load_pipeline
from support.pictures import Spy, ask, assert_like_stock, grey_levels, stock, without_weights

pytestmark = pytest.mark.xdist_group("images/checkpoints")  # its tests share fixtures

REQUEST = ask("sd", 0, 2)
REPO = "some/pipeline"


def metadata_of(result):
    return json.loads(result.images[0].info["omni"])


@pytest.fixture(scope="module")
def variants(tiny, tmp_path_factory):
    """Plain safetensors, plain pickles, and a sharded fp16 variant with other weights, which the VAE lacks."""
    folder = shutil.copytree(tiny["sd"], tmp_path_factory.mktemp("variants") / "sd")
    pipeline = stock(folder)
    pipeline.unet.save_pretrained(folder / "unet", safe_serialization=False)
    for name, shard_size in [("unet", "1MB"), ("text_encoder", "15KB")]:
        module = pipeline.components[name]
        for weight in module.parameters():
            weight.data = (weight.data * 1.25).half()
        module.save_pretrained(folder / name, variant="fp16", max_shard_size=shard_size)
        assert len(list((folder / name).glob("*fp16*-of-*.safetensors"))) > 1
    return folder


class TestFolders:
    def test_the_plain_files_or_the_chosen_variant(self, variants, tiny, load):
        [plain] = load(variants).generate(REQUEST)
        [half] = load(variants, variant="fp16").generate(REQUEST)
        assert_like_stock(tiny["sd"], [REQUEST], [plain])
        assert_like_stock(stock(variants, variant="fp16", dtype=torch.float32), [REQUEST], [half])
        assert grey_levels(plain.images[0], half.images[0]) > 1
        assert metadata_of(half)["variant"] == "fp16"
        assert "variant" not in metadata_of(plain)

    def test_the_only_variant(self, tiny, tmp_path):
        stock(tiny["sd"], dtype=torch.float16).save_pretrained(tmp_path, variant="fp16")
        with Omni(tmp_path, platform="cpu", dtype="auto") as omni:
            results = omni.generate(REQUEST)
        assert (results[0].settings["variant"], results[0].settings["dtype"]) == ("fp16", "float32")
        assert_like_stock(stock(tmp_path, variant="fp16", dtype=torch.float32), [REQUEST], results)

    def test_an_unknown_variant(self, variants):
        with pytest.raises(SetupError, match="no variant 'bf16'; it has: fp16"):
            Omni(variants, platform="cpu", variant="bf16")

    def test_auto_gives_each_weight_the_dtype_that_stock_does(self, tiny, tmp_path):
        stock(tiny["wan"], dtype={"vae": torch.float32, "default": torch.bfloat16}).save_pretrained(tmp_path)
        expected = modules_of(stock(tmp_path, dtype=torch.bfloat16))
        spy = Spy()
        with Omni(tmp_path, platform="sim", dtype="auto", probes=[spy]) as omni:
            assert omni.engine.settings.dtype == "bfloat16"
            for name, module in expected.items():
                dtypes = {key: weight.dtype for key, weight in spy.modules[name].named_parameters()}
                assert dtypes == {key: weight.dtype for key, weight in module.named_parameters()}
            assert {weight.dtype for weight in spy.denoiser.parameters()} == {torch.bfloat16, torch.float32}

    def test_a_pickle_names_a_variant_in_safetensors(self, variants, tmp_path):
        folder = shutil.copytree(variants, tmp_path / "sd")
        (folder / "unet/diffusion_pytorch_model.safetensors").unlink()
        with pytest.raises(SetupError, match=r"unet .* a pickle.*allow_pickle.*set variant .*fp16"):
            Omni(folder, platform="cpu")

    @pytest.mark.parametrize("component", ["unet", "text_encoder"])
    def test_a_quantised_component_is_refused(self, component, altered):
        folder = altered("sd", f"{component}/config.json", quantization_config={"quant_method": "quanto"})
        with pytest.raises(SetupError, match=rf"the {component} of .* is a quantized checkpoint \(quanto\)"):
            Omni(folder, platform="cpu")

    def test_a_tokenizer_without_its_vocabulary(self, altered):
        folder = altered("sd")
        (folder / "tokenizer/tokenizer.json").unlink()
        with pytest.raises(SetupError, match=r"tokenizer .* has no vocabulary"):
            Omni(folder, platform="cpu")

    def test_trusted_code_of_the_models_own(self, altered, tiny, hub, tmp_path, monkeypatch):
        monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        folder = altered("ddpm", _class_name=["own_pipeline", "OwnPipeline"], unet=["own", "Own"])
        (folder / "own_pipeline.py").write_text("import diffusers\nclass OwnPipeline(diffusers.DDPMPipeline): pass\n")
        (folder / "unet/own.py").write_text("import diffusers\nclass Own(diffusers.UNet2DModel): pass\n")
        hub.publish(REPO, folder)
        with Omni(REPO, platform="cpu", trust_remote_code=True) as omni:
            assert_like_stock(tiny["ddpm"], [ask("ddpm", 0, 1)], omni.generate(ask("ddpm", 0, 1)))


def weights_among(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".bin")))


def picture_of(model, **settings):
    with Omni(model, platform="cpu", **settings) as omni:
        return omni.generate(ask("sd", 0, 1))[0].images[0].tobytes()


class TestHub:
    def test_the_engine_downloads_no_weights(self, tiny, hub):
        hub.publish(REPO, tiny["wan"])  # its transformers are optional components
        skeleton = without_weights(REPO)
        assert [module.device.type for module in modules_of(skeleton).values()] == ["meta"] * 4
        assert "tokenizer/tokenizer.json" in hub.downloaded()
        assert not weights_among(hub.downloaded())

    @pytest.mark.parametrize("variant", [None, "fp16"])
    def test_a_worker_downloads_one_variant_and_one_format(self, variant, variants, hub):
        hub.publish(REPO, variants)
        assert picture_of(REPO, variant=variant) == picture_of(variants, variant=variant)
        files = [path.relative_to(variants).as_posix() for path in variants.glob("*/*.safetensors")]
        expected = [name for name in files if ("fp16" in name) == bool(variant) or name.startswith("vae")]
        assert weights_among(hub.downloaded()) == sorted(expected)

    def test_a_pickle_is_refused_before_it_is_downloaded(self, tiny, hub, tmp_path):
        stock(tiny["ddpm"]).save_pretrained(tmp_path, safe_serialization=False)
        hub.publish(REPO, tmp_path)
        with pytest.raises(SetupError, match="allow_pickle"):
            Omni(REPO, platform="cpu")
        assert not weights_among(hub.downloaded())

    def test_an_old_pipeline_with_all_its_files_in_one_folder(self, tiny, hub, tmp_path):
        for path in tiny["ddpm"].rglob("*.*"):
            shutil.copy(path, tmp_path)
        (tmp_path / "original.ckpt").write_text("not needed")
        hub.publish(REPO, tmp_path)
        with Omni(REPO, platform="cpu") as omni:
            assert_like_stock(tiny["ddpm"], [ask("ddpm", 0, 1)], omni.generate(ask("ddpm", 0, 1)))
        assert "original.ckpt" not in hub.downloaded()

    def test_a_revision_is_loaded_and_named_in_the_png(self, tiny, altered, hub):
        commit = hub.publish(REPO, tiny["sd"], branch="old")
        hub.publish(REPO, altered("sd", "unet/config.json", act_fn="relu"))
        with Omni(REPO, platform="cpu", revision="old") as omni:
            [result] = omni.generate(REQUEST)
        assert_like_stock(tiny["sd"], [REQUEST], [result])
        assert metadata_of(result)["revision"] == commit

    def test_an_outage_at_any_request_is_an_error(self, tiny, hub):
        hub.publish(REPO, tiny["sd"])
        picture_of(REPO)
        for first_failure in range(len(hub.requests)):
            hub.empty_cache()
            hub.fail_when = lambda request, first=first_failure: request.number >= first
            with pytest.raises(SetupError, match=r"hub|download"):
                picture_of(REPO)
            with hub.offline(), pytest.raises(SetupError):  # on what that has left in the cache
                picture_of(REPO)

    @pytest.mark.slow
    @pytest.mark.parametrize("failure", [503, "drop", "cut"])
    def test_one_failed_request_never_gives_another_result(self, failure, tiny, hub):
        hub.publish(REPO, tiny["sd"])
        expected = picture_of(REPO)
        hub.failure = failure
        for failing in range(len(hub.requests)):
            hub.empty_cache()
            hub.fail_when = lambda request, number=failing: request.number == number
            with suppress(SetupError):
                assert picture_of(REPO) == expected  # the hub's library tries some requests again

    @pytest.mark.parametrize("has_file_list", [True, False])
    def test_offline_a_cache_that_lacks_any_file_is_an_error(self, has_file_list, tiny, hub):
        commit = hub.publish(REPO, tiny["sd"])
        expected = picture_of(REPO)
        [snapshot] = hub.cache.glob(f"*/snapshots/{commit}")
        if not has_file_list:  # as an older library leaves it
            shutil.rmtree(snapshot.parents[1] / "trees")
        with hub.offline():
            assert picture_of(REPO) == expected
            for path in list(snapshot.glob("*/*")):
                hidden = path.rename(hub.cache / "hidden")
                with pytest.raises(SetupError):
                    picture_of(REPO)
                hidden.rename(path)


@pytest.fixture
def sim():
    platform = get_platform("sim")
    platform.activate(resolve_settings({}))
    return platform.device(0)


def watch_copies(monkeypatch, folder):
    """A list that says, for each copy to the simulated device, whether the UNet or the text encoder is mapped."""
    from omni_sim import counting

    copies = []

    def note(*args, **kwargs):
        maps = Path("/proc/self/maps").read_text()
        copies.append(f"{folder}/unet" in maps or f"{folder}/text_encoder" in maps)

    gc.collect()  # the pipelines of earlier tests
    monkeypatch.setattr(counting, "count_copy_to_device", note)
    return copies


class Witness(ModelTransform):
    """Notes where the modules that it has seen are, each time that it sees another."""

    name = "witness"

    def __init__(self):
        self.modules = []
        self.places = []

    def apply(self, component, module):
        self.modules.append(module)
        self.places.append([seen.device.type for seen in self.modules])


def loaded(folder, *transforms, devices=None, **settings):
    settings = resolve_settings({"dtype": "float32"} | settings)
    return load_pipeline(find_checkpoint(str(folder), settings), settings, Transforms(transforms), devices=devices)


class TestDevices:
    @pytest.mark.parametrize("variant", [None, "fp16"])
    def test_weights_go_to_their_devices_from_files_that_are_not_mapped(self, variant, variants, sim, monkeypatch):
        copies = watch_copies(monkeypatch, variants)
        pipeline = loaded(variants, devices={"unet": sim, "text_encoder": sim}, variant=variant, dtype="bfloat16")

        assert len(copies) >= len(pipeline.unet.state_dict()) + len(pipeline.text_encoder.state_dict())
        assert not any(copies)
        expected = stock(variants, variant=variant, dtype=torch.bfloat16)
        for name, module in modules_of(pipeline).items():
            devices = {tensor.device.type for tensor in (*module.parameters(), *module.buffers())}
            assert devices == {"cpu" if name == "vae" else "sim"}
            weights = {key: weight.cpu() for key, weight in module.state_dict().items()}
            torch.testing.assert_close(weights, expected.components[name].state_dict(), rtol=0, atol=0)

    def test_a_transform_sees_one_component_at_a_time_on_the_host(self, tiny, sim):
        witness = Witness()
        devices = dict.fromkeys(["text_encoder", "unet", "vae"], sim)
        pipeline = loaded(tiny["sd"], witness, devices=devices)
        assert witness.places == [["cpu"], ["sim", "cpu"], ["sim", "sim", "cpu"]]
        assert pipeline.vae.device == sim

    def test_a_pipeline_that_would_undo_a_transform_is_refused(self, altered):
        folder = altered("sd", _class_name="AnimateDiffPipeline", motion_adapter=["diffusers", "MotionAdapter"])
        sizes = {"block_out_channels": (32, 64), "motion_layers_per_block": 1, "motion_norm_num_groups": 8}
        diffusers.MotionAdapter(**sizes).save_pretrained(folder / "motion_adapter")
        with pytest.raises(SetupError, match=r"builds a new unet.*save_pretrained"):
            loaded(folder, Witness())

    def test_hub_kernels_stay_off(self, tiny, monkeypatch):
        asked = []
        monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda _, use, *rest: asked.append(use))
        loaded(tiny["sd"])
        assert asked == [False]

    def test_each_component_is_logged(self, tiny, sim, caplog):
        with caplog.at_level(logging.INFO, "omni_core"):
            loaded(tiny["sd"], devices={"unet": sim})
        assert caplog.messages == [
            "loading text_encoder (1 of 3) onto cpu",
            "loading unet (2 of 3) onto sim:0",
            "loading vae (3 of 3) onto cpu",
        ]
