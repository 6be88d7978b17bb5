"""A setting that a model's family cannot use is refused, however it was given."""

import pytest

import omni_core as oc
from omni_core import Omni, SetupError
from omni_core.sdk import resolve_settings, share_settings
from omni_transformers.tiny import save_whisper

PIPELINE = {
    "enable_cpu_offload": True,
    "enable_layerwise_offload": True,
    "vae_use_tiling": True,
    "allow_vae_tiling": True,
    "component_devices": {"vae": 0},
    "base_pipeline": "no-such-folder",
    "step_cache": "first_block",
}
CHAT = {
    "kv_cache_memory_bytes": 2**20,
    "gpu_memory_utilization": 0.5,
    "enable_prefix_caching": False,
    "pipeline_layers": "1,1",
    "pipeline_parallel_size": 2,
    "language_model_only": True,
    "max_chat_pictures": 1,
    "speculative_method": "ngram",
}
LORA = {"lora_modules": {"tuned": "no-such-folder"}}
TEXT = {"max_model_len": 16}
SPEECH = {"max_audio_seconds": 5}


@pytest.fixture
def whisper(tmp_path):
    return save_whisper(tmp_path)


@pytest.fixture
def pipeline(tiny):
    return tiny["sd"]


@pytest.mark.parametrize(
    ("model", "unusable"),
    [
        ("llama", PIPELINE | SPEECH),
        ("bert", PIPELINE | SPEECH | CHAT | LORA | {"max_input_pixels": 9}),
        ("whisper", PIPELINE | CHAT | TEXT | LORA | {"max_num_batched_tokens": 9}),
        ("pipeline", SPEECH | CHAT | TEXT),
    ],
)
def test_each_family_refuses_the_settings_of_the_others(request, model, unusable):
    for name, value in unusable.items():
        with pytest.raises(SetupError, match=f"cannot use {name}; leave it unset"):
            Omni(request.getfixturevalue(model), **{name: value})


def test_the_error_names_the_variable_or_the_file(bert, tmp_path, monkeypatch):
    (tmp_path / "omni.toml").write_text("vae_use_tiling = true\nport = 1")
    monkeypatch.setenv("OMNI_LORA_MODULES", "tuned=folder")
    monkeypatch.setenv("OMNI_API_KEY", "for the server")
    cause = r"use lora_modules \(from OMNI_LORA_MODULES\), vae_use_tiling \(from .*omni.toml\); leave them"
    with pytest.raises(SetupError, match=cause):
        Omni(bert, config=tmp_path / "omni.toml")
    Omni(bert, config=tmp_path / "omni.toml", lora_modules=None, vae_use_tiling=False).close()


class CountSettings(oc.SettingsSection):
    count_step: int = 1


class CountPreparer(oc.Preparer):
    request_type = oc.ChatRequest

    def prepare(self, request):
        raise NotImplementedError


class CountRunner(oc.Runner):
    step = release = None


class CountFamily(oc.RunnerFamily):
    name = "count"
    priority = 1

    def serves(self, model):
        return model == "count"

    def make_preparer(self, spec):
        return CountPreparer()

    def runner(self, spec):
        return CountRunner()


class CountPlugin:
    """It says nothing about which settings it uses."""

    OMNI_INTERFACE = 2

    @oc.hookimpl
    def omni_runners(self):
        return [CountFamily()]

    @oc.hookimpl
    def omni_settings(self):
        return [CountSettings]


class PictureSettings(oc.SettingsSection):
    picture_frame: int = 0

    @classmethod
    def applies_to(cls, name, request_type):
        return issubclass(request_type, oc.ImageRequest)


class PicturePlugin:
    OMNI_INTERFACE = 2

    @oc.hookimpl
    def omni_settings(self):
        return [PictureSettings]


def test_another_plugin_s_family_and_settings(llama):
    plugins = [CountPlugin(), PicturePlugin()]
    Omni("count", plugins=plugins, count_step=2, max_input_pixels=9).close()
    for model, name in [("count", "max_model_len"), ("count", "picture_frame"), (llama, "count_step")]:
        with pytest.raises(SetupError, match=f"cannot use {name}"):
            Omni(model, plugins=plugins, **{name: 16})


def test_a_shared_setting_goes_to_the_models_that_can_use_it(llama, pipeline, monkeypatch):
    monkeypatch.setenv("OMNI_VAE_USE_TILING", "1")
    shared = {"max_model_len": 16, "max_num_seqs": 3}
    models = [(str(llama), {"max_num_seqs": 2}), (str(pipeline), {})]
    for_chat, for_pictures = share_settings(shared, models)
    with Omni(llama, **for_chat) as omni:
        values = omni.engine.settings.all_values()
    assert (values["max_model_len"], values["max_num_seqs"], values["vae_use_tiling"]) == (16, 2, False)
    values = resolve_settings(for_pictures).all_values()
    assert (values["max_model_len"], values["max_num_seqs"], values["vae_use_tiling"]) == (None, 3, True)

    with pytest.raises(SetupError, match="no served model can use max_audio_seconds"):
        share_settings(SPEECH, models)
    with pytest.raises(SetupError, match=r"chat runner.* cannot use vae_use_tiling;"):
        share_settings({}, [(str(llama), {"vae_use_tiling": True}), (str(pipeline), {})])
