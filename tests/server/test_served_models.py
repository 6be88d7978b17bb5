"""What `omni serve` works out about its models before it loads any."""

import shutil
from contextlib import ExitStack

import pytest

from omni_core import SetupError
from omni_server.loading import load_models, service_awaiting
from omni_server.served_models import served_models, with_shared_settings
from omni_server.settings import ServerSettings


def test_local_models_are_named_without_their_paths(llama, tmp_path):
    first, second = (tmp_path / name / "final" for name in "ab")
    for path in (first, second):
        shutil.copytree(llama, path)
    tables = {str(first): {"max_model_len": 32}, "final-2": {"max_model_len": 64}}
    models = served_models([str(first), f"{second}/"], {"models": tables})
    assert [(model.name, model.settings["max_model_len"]) for model in models] == [("final", 32), ("final-2", 64)]


def planned(sources, given):
    return with_shared_settings(served_models(sources, given), given)


def test_a_shared_setting_goes_to_the_models_that_use_it(llama, tiny):
    sources = [str(llama), str(tiny["sd"])]
    assert [model.settings["vae_use_tiling"] for model in planned(sources, {"vae_use_tiling": True})] == [0, 1]
    with pytest.raises(SetupError, match="no served model can use vae_use_tiling"):
        planned(sources[:1], {"vae_use_tiling": True})
    with pytest.raises(SetupError, match="cannot use vae_use_tiling"):
        planned(sources, {"models": {llama.name: {"vae_use_tiling": True}}})


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "table", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), {}, "no runner serves"),
        (lambda folder: cut_short(folder / "model.safetensors"), {}, "cut short"),
        (lambda folder: (folder / "model.safetensors").unlink(), {}, "weights"),
        (lambda folder: None, {"request_defaults": {"temperature": -1}}, "request_defaults: temperature"),
        (lambda folder: None, {"max_model_len": 10**6}, "max_model_len"),
    ],
)
def test_a_fault_of_the_last_model_is_found_before_the_first_is_loaded(spoil, table, cause, llama, tmp_path):
    spoil(shutil.copytree(llama, tmp_path / "last"))
    given = {"models": {"last": table}, "distributed_executor_backend": "inline"}
    models = served_models([str(llama), str(tmp_path / "last")], given)
    with ExitStack() as stack, pytest.raises(SetupError, match=cause):
        next(load_models(models, given, service_awaiting(models, ServerSettings()), stack))
