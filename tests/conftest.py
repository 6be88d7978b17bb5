import gc
import json
import logging
import os
import shutil
import sys

import pytest
import torch

from omni_core import Omni
from omni_diffusers.tiny import save_tiny
from omni_transformers.tiny import save_encoder, save_language_model
from support.mock_hub import MockHub
from support.pipelines import BUILDERS


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects, which each of the many collections would go through


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OMNI_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _a_quiet_log():
    """A command that a test runs in this process switches the log on, for good."""
    yield
    log = logging.getLogger("omni_core")
    log.handlers.clear()
    log.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _a_sound_simulated_device():
    """Its faults, its memory cap and its loss belong to the process, and would reach whichever test came next."""
    yield
    if backend := sys.modules.get("omni_sim.backend"):
        backend.plant(None)
        backend.ascend.enable(False)
        backend.driver.configure(4 * 2**30, None)
        for index in range(backend.driver.device_count()):
            backend.driver.lose_device(index, lost=False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny pipelines, by name."""

    class Folders(dict):
        def __missing__(self, name):
            return self.setdefault(name, save_tiny(BUILDERS[name], tmp_path_factory.mktemp(name)))

    return Folders()


@pytest.fixture
def altered(tiny, tmp_path):
    """A copy of a tiny pipeline, with keys of one of its JSON files changed."""

    def alter(name, file="model_index.json", **changes):
        folder = tmp_path / name
        if not folder.exists():
            shutil.copytree(tiny[name], folder)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return alter


@pytest.fixture
def hub(tmp_path_factory):
    """A hub on loopback and an empty cache, which this process and its children use in place of the real ones."""
    with MockHub(tmp_path_factory.mktemp("hub_caches")) as hub:
        yield hub


@pytest.fixture(params=["cpu", "sim"])
def platform(request):
    return request.param


@pytest.fixture
def load(platform):
    """Opens an `Omni` on each platform that runners are tested on, and closes it afterwards."""
    opened = []

    def load(model, *probes, **settings):
        opened.append(Omni(model, probes=probes, platform=platform, **settings))
        return opened[-1]

    yield load
    for omni in opened:
        omni.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_language_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_encoder("bert", tmp_path_factory.mktemp("bert"))
