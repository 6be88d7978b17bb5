"""What `omni serve` works out about its models before it loads any."""

import shutil

import pytest

from omni_core import SetupError
from omni_server.served_models import served_models


def test_local_models_are_named_without_their_paths(llama, tmp_path):
    first, second = (tmp_path / name / "final" for name in "ab")
    for path in (first, second):
        shutil.copytree(llama, path)
    tables = {str(first): {"max_model_len": 32}, "final-2": {"max_model_len": 64}}
    models = served_models([str(first), f"{second}/"], {"models": tables})
    assert [(model.name, model.settings["max_model_len"]) for model in models] == [("final", 32), ("final-2", 64)]


def test_a_shared_setting_goes_to_the_models_that_use_it(llama, tiny):
    sources = [str(llama), str(tiny["sd"])]
    assert [model.settings["vae_use_tiling"] for model in served_models(sources, {"vae_use_tiling": True})] == [0, 1]
    with pytest.raises(SetupError, match="no served model can use vae_use_tiling"):
        served_models(sources[:1], {"vae_use_tiling": True})
    with pytest.raises(SetupError, match="cannot use vae_use_tiling"):
        served_models(sources, {"models": {llama.name: {"vae_use_tiling": True}}})


def test_a_later_model_that_no_runner_serves_is_refused_at_once(llama, tmp_path):
    with pytest.raises(SetupError, match="no runner serves"):
        served_models([str(llama), str(tmp_path)], {})
