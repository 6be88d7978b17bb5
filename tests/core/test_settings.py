import pickle

import pytest

from omni_core import ImageRequest, InvalidRequestError, SettingsSection, SetupError
from omni_core.startup.settings_sources import load_settings


class Section(SettingsSection):
    toy_size: int = 1


def test_a_keyword_beats_a_variable_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "omni.toml").write_text('dtype = "float16"\nmax_num_seqs = 2\ntuned = false\ntoy_size = 5')
    monkeypatch.setenv("OMNI_CONFIG", str(tmp_path / "omni.toml"))
    monkeypatch.setenv("OMNI_MAX_NUM_SEQS", "3")
    monkeypatch.setenv("OMNI_DTYPE", "float32")
    settings = pickle.loads(pickle.dumps(load_settings([Section], {"dtype": "bfloat16"})))
    assert (settings.dtype, settings.max_num_seqs, settings.tuned) == ("bfloat16", 3, False)
    assert settings.section(Section).toy_size == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "omni.toml").write_bytes("max_num_seqs = 2\r\n".encode(encoding))
    assert load_settings([], {"config": tmp_path / "omni.toml"}).max_num_seqs == 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_num_seq": 1}, "did you mean 'max_num_seqs'"),
        ({"dtype": "int8"}, "dtype.*float32.*'int8'"),
        ({"toy_size": "big"}, "toy_size"),
        ({"config": "missing.toml"}, "missing.toml"),
    ],
)
def test_a_bad_setting_is_named(given, cause):
    with pytest.raises(SetupError, match=cause):
        load_settings([Section], given)


@pytest.mark.parametrize(
    "fields", [{"seed": -1}, {"n": 0}, {"guidance_scale": float("nan")}, {"steps": 3}, {"prompt": "\ud800"}]
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(fields))}: "):
        ImageRequest(**fields)


class ServingSection(SettingsSection):
    command = "serve"
    port: int = 8000


def test_the_variable_that_kubernetes_sets_for_a_service_is_no_setting(monkeypatch):
    monkeypatch.setenv("OMNI_PORT", "tcp://127.0.0.1:80")
    assert load_settings([ServingSection], {}).section(ServingSection).port == 8000


def test_a_bad_variable_for_one_command_stops_only_that_command(monkeypatch):
    monkeypatch.setenv("OMNI_PORT", "eighty")
    settings = pickle.loads(pickle.dumps(load_settings([ServingSection], {})))
    with pytest.raises(SetupError, match="port"):
        settings.section(ServingSection)
    with pytest.raises(SetupError, match="port"):
        load_settings([ServingSection], {"port": -1.5})
