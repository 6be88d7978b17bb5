"""What the supervisor does about a request that cannot travel, a start that is stuck, and files that change."""

import shutil

import pytest

from omni_core import EngineDeadError, GenerationError, InvalidRequestError, SetupError
from omni_core.executors import supervisor
from support.helpers import wait_until
from support.supervised import SupervisedPlugin
from support.toy import SOUVENIRS, ToyFamily, draws, values

pytestmark = pytest.mark.usefixtures("workers_as_threads")


@pytest.mark.parametrize("name", SOUVENIRS)
@pytest.mark.parametrize("stages", [1, 2])
def test_a_value_that_cannot_travel_fails_its_own_request_only(name, stages):
    items = [{}, {"baggage": SOUVENIRS[name]}, {}, {"souvenir": name}]
    with SupervisedPlugin().open(pipeline_parallel_size=stages) as omni:
        first, outward, third, homeward = omni.generate(items, seed=5, on_error="return")
        assert omni.engine.status().replicas_lost == 0
    assert values(first) == values(third) == [draws(5, 3)]
    assert isinstance(outward.error, InvalidRequestError)
    assert "cannot be sent to a worker" in str(outward.error)
    assert isinstance(homeward.error, GenerationError)
    assert "cannot be sent back" in str(homeward.error)


def test_a_worker_that_is_stuck_in_its_first_start_is_an_error():
    plugin = SupervisedPlugin()
    plugin.stuck_starts = 1
    with pytest.raises(SetupError, match=r"did not start within 1 s \(worker_start_timeout\)"):
        plugin.open(worker_start_timeout=1)


def test_a_worker_that_is_stuck_while_it_starts_again_is_replaced(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_SHORTEST_RESTART_SECONDS", 0.5)
    plugin = SupervisedPlugin()
    with plugin.open() as omni:
        plugin.stuck_starts = 1
        plugin.kill()
        assert values(omni.generate({"seed": 1})[0]) == [draws(1, 3)]
    assert "did not start within" in caplog.text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_ATTEMPTS", 1)
    monkeypatch.setattr(ToyFamily, "extra_files", lambda self, settings: [tmp_path / "lora.safetensors"])
    (tmp_path / "model/unet").mkdir(parents=True)
    (tmp_path / "model/model_index.json").write_text('{"unet": []}')
    for name in ("model/unet/weights.safetensors", "model/tokenizer.json", "model/log.txt", "lora.safetensors"):
        (tmp_path / name).write_text("one")
    return tmp_path / "model"


def restart(plugin, omni):
    plugin.kill()
    wait_until(lambda: omni.engine.status().replicas_lost)
    return omni.generate({"seed": 1}, on_error="return")[0]


@pytest.mark.parametrize(
    "name", ["unet/weights.safetensors", "tokenizer.json", "../lora.safetensors", "unet/new.safetensors"]
)
def test_a_worker_does_not_start_again_on_other_files(name, folder):
    plugin = SupervisedPlugin()
    with plugin.open(folder) as omni:
        (folder / name).write_text("two")
        error = restart(plugin, omni).error
    assert isinstance(error, EngineDeadError)
    assert name.rpartition("/")[2] in str(error)
    assert "since the engine started" in str(error)


def test_a_folder_that_is_copied_back_is_the_same_model(folder):
    plugin = SupervisedPlugin()
    with plugin.open(folder) as omni:
        wait_until(lambda: len(omni.engine._executor._files._digests) == 4)
        away = folder.rename(folder.with_name("away"))
        assert "cannot read" in str(restart(plugin, omni).error)
        (away / "log.txt").write_text("no part of the model")
        shutil.copytree(away, folder.with_name("copy")).rename(folder)
        wait_until(lambda: omni.engine.status().replicas_ready)
        assert values(omni.generate({"seed": 1})[0]) == [draws(1, 3)]
