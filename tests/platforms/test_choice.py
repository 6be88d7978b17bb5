import importlib
import json
import os

import pytest
import torch

from omni_core import DeviceLostError, Settings, SetupError, get_platform, hookimpl
from omni_core.startup.registry import Registry
from omni_cpu.platform import CpuPlatform
from omni_cuda.streams import CudaStreams
from omni_npu import import_guard
from support.helpers import omni, python


class Card(CpuPlatform):
    """An accelerator that is its own plugin."""

    OMNI_INTERFACE = 2
    name = "card"
    auto_priority = 1000

    def __init__(self, devices):
        super().__init__(())
        self.devices = devices

    def discover(self):
        if not self.devices:
            raise SetupError("it is not plugged in")
        return self.devices

    @hookimpl
    def omni_platforms(self):
        return [self]


def test_auto_takes_a_usable_accelerator_first():
    platform, _ = Registry([Card(["one"])]).choose_platform("auto")
    assert platform.name == "card"
    platform, _ = Registry([Card([])]).choose_platform("auto")
    assert platform.name != "card"


@pytest.mark.parametrize(
    ("ids", "node", "name"),
    [
        ("v000010DEd00002330sv000010DEsd000016C1bc03sc02i00", None, "cuda"),  # an H100
        ("v000019E5d0000D802sv000019E5sd00003000bc12sc00i00", None, "npu"),  # a 910B
        ("v000010DEd000022A3sv000010DEsd00001796bc06sc80i00", None, None),  # an NVSwitch
        ("v000019E5d00001711sv00000000sd00000000bc03sc00i00", None, None),  # a Huawei server's management chip
        ("v00001A03d00002000sv000010DEsd00002000bc03sc00i00", None, None),  # such a chip on a board of NVIDIA's
        ("", "nvidiactl", "cuda"),
        ("", "davinci_manager", "npu"),
    ],
)
def test_auto_warns_of_hardware_that_it_cannot_use(tmp_path, monkeypatch, caplog, ids, node, name):
    card = tmp_path / "pci/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "modalias").write_text(f"pci:{ids}\n")
    if node:
        (tmp_path / node).touch()
    monkeypatch.setattr("omni_cuda.platform._PCI_DEVICES", card.parent)
    monkeypatch.setattr("omni_npu.discovery._PCI_DEVICES", card.parent)
    monkeypatch.setattr("omni_cuda.platform._DRIVER_NODE", tmp_path / "nvidiactl")
    monkeypatch.setattr("omni_npu.discovery._DRIVER_NODE", tmp_path / "davinci_manager")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(import_guard, "is_installed", lambda: False)
    monkeypatch.setattr(import_guard, "is_imported", lambda: False)

    platform, _ = Registry().choose_platform("auto")
    assert platform.name == "cpu"
    reasons = {"cuda": "built without CUDA", "npu": "torch-npu is not installed"}
    assert [vendor for vendor, reason in reasons.items() if reason in caplog.text] == ([name] if name else [])


def test_an_index_chooses_the_device():
    _, index = Registry([Card(["one", "two"])]).choose_platform("card:1")
    assert index == 1


@pytest.mark.parametrize("package", ["omni_cpu", "omni_cuda", "omni_npu", "omni_sim"])
def test_a_platform_gets_the_noise_streams_through_its_constructor(package):
    [platform] = importlib.import_module(package).omni_platforms(streams=(CudaStreams(),))
    assert platform.noise(0, "cuda-t4").name == "cuda-t4"


def test_a_rocm_build_of_torch_is_not_taken_for_nvidias(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("omni_cuda.platform._AMD_DRIVER_NODE", tmp_path)
    with pytest.raises(SetupError, match="AMD's ROCm"):
        Registry().choose_platform("cuda")
    with pytest.raises(SetupError, match="AMD's ROCm"):
        get_platform("cuda").activate(Settings())
    assert Registry().choose_platform("auto")[0].name != "cuda"
    assert "AMD's ROCm" in caplog.text


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("card", "not plugged in"), ("tpu", "installed: card, cpu"), ("cpu:1", "0 to 0"), ("cpu:x", "0 to 0")],
)
def test_a_named_platform_never_falls_back(choice, cause):
    with pytest.raises(SetupError, match=cause):
        Registry([Card([])]).choose_platform(choice)


def test_the_health_probe_checks_the_value(monkeypatch):
    cpu = get_platform("cpu")
    cpu.check_health(0)
    assert 0 < cpu.memory(0).free <= cpu.memory(0).total
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.zeros_like(a))
    with pytest.raises(DeviceLostError, match="computed 0"):
        cpu.check_health(0)


@pytest.mark.skipif(import_guard.is_installed(), reason="the real torch-npu is installed")
@pytest.mark.slow
def test_torch_npu_without_cann_leaves_the_cpu_usable(tmp_path, tiny):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    metadata = tmp_path / "torch_npu-2.13.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: torch-npu\nVersion: 2.13.0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    with pytest.raises(AssertionError, match="Failed to load the backend extension"):
        python("import torch", env=env)
    rows = {row["name"]: row for row in json.loads(omni("platforms", "--json", env=env).stdout)["platforms"]}
    assert rows["cpu"]["usable"]
    assert "CANN is not installed" in rows["npu"]["reason"]
    done = omni("generate", tiny["ddpm"], "--steps", 1, "-o", tmp_path / "a.png", env=env)
    assert done.returncode == 0
    assert "CANN is not installed" in done.stderr
