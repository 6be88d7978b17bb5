"""Plugins that were written against release 65001a1 still work."""

import importlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_core import DeviceOutOfMemoryError, Engine, InvalidRequestError, Omni
from omni_core.testing import Conformance
from support.helpers import drain, omni


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """The plugin's module, installed as a distribution with an entry point."""
    shutil.copy(Path(__file__).parents[1] / "fixtures/plugin_65001a1.py", tmp_path / "acme_plugin.py")
    metadata = tmp_path / "acme_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[omni_core]\nacme = acme_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ACME_READY", "")
    return importlib.import_module("acme_plugin")


@pytest.mark.parametrize("executor", ["inline", "process", "direct"])
def test_a_runner_a_stream_and_a_platform_on_each_executor(executor, acme):
    with Omni("sum", platform="acme", distributed_executor_backend=executor) as engine:
        requests = [{"generator_device": "constant"}, {"generator_device": "device"}, {"terms": 0}]
        constant, native, refused = engine.generate(requests, seed=5, terms=3, on_error="return")
    assert constant.embedding == [15]
    assert native.embedding == torch.randn(3, generator=torch.Generator().manual_seed(1005)).sum().item()
    assert isinstance(refused.error, InvalidRequestError)


def test_a_platform_translates_its_errors(acme):
    with Omni("sum", platform="acme") as engine, pytest.raises(DeviceOutOfMemoryError):
        engine.generate({"terms": 101})


def test_a_scheduler_that_overrides_only_rank(acme):
    with Engine("sum", platform="cpu", scheduler="shortest", max_num_seqs=1) as engine:
        engine.add([{"request_id": "long", "terms": 9}, {"request_id": "short", "terms": 1}])
        engine.add({"request_id": "middle", "terms": 4})
        assert list(drain(engine)) == ["short", "middle", "long"]


def test_a_probe_its_setting_and_a_platforms_switches_and_kernels(acme, bert):
    with Omni(bert, platform="cpu") as engine:
        [plain] = engine.embed("a cat")
    calls = acme.AcmePlatform.attention_calls
    with Omni(bert, platform="acme", acme_gain=2, allow_tf32=True) as engine:
        [doubled] = engine.embed("a cat")
    np.testing.assert_allclose(doubled.embedding, 2 * plain.embedding, atol=1e-4)
    assert doubled.outputs[0].probe_data == {"gain": {"modules": ["head", "model"], "fast_math": True}}
    assert acme.AcmePlatform.attention_calls > calls


def test_a_command_and_work_before_torch(acme):
    assert omni("greet", "you").stdout == "hello you from acme\n"


def test_a_tiny_model_joins_the_conformance_checks(acme):
    assert Conformance("acme").run("runner: sum").passed
