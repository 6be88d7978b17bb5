"""Platforms that are written from the guide alone. None is named after its type of device."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from omni_core import Omni, Platform, SetupError, hookimpl
from omni_core.testing import Conformance
from omni_sim import backend
from parity.comparing import check, kinds_and_ops, record
from support.pictures import ask, grey_levels

ROOT = Path(__file__).parents[2]
GUIDE = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs/platforms.md").read_text(), re.S)


def from_the_guide(class_name):
    """Run the block that defines a class, and return all that it defines."""
    [block] = [block for block in GUIDE if f"class {class_name}(" in block]
    names = {"__name__": __name__}
    exec(block, names)
    globals()[class_name] = names[class_name]  # where pickle looks for it
    return names


def as_plugin(platform_type):
    return SimpleNamespace(OMNI_INTERFACE=2, omni_platforms=hookimpl(lambda streams: [platform_type(streams)]))


@pytest.fixture
def acme():
    names = from_the_guide("AcmePlatform")
    names["AcmePlatform"].torch_extension = None  # which saves the process for the CPU's outputs
    return SimpleNamespace(OMNI_INTERFACE=names["OMNI_INTERFACE"], omni_platforms=names["omni_platforms"])


def failures(kit, left_out):
    results = [kit.run(name) for name in kit.names if not re.match(left_out, name)]
    assert len(results) > 15
    return [result for result in results if not result.passed]


def test_the_tutorials_platform_passes_conformance(acme):
    """sim's own suite has the ops of the same backend, and the larger models."""
    left_out = "op: (?!linear)|runner: (?!ddpm$|chat$|embedding)"
    assert failures(Conformance("acme:1", plugins=[acme]), left_out) == []


@pytest.mark.slow
def test_the_tutorials_platform_passes_every_check(acme):
    assert failures(Conformance("acme", plugins=[acme]), left_out="$") == []


def test_it_offloads_and_names_its_own_noise(acme, tiny):
    with Omni(tiny["flux"], platform="cpu") as omni:
        [expected] = omni.generate(ask("flux", 1))
    with Omni(tiny["flux"], platform="acme", plugins=[acme], enable_layerwise_offload=True) as omni:
        same, native = omni.generate([ask("flux", 1), ask("flux", 1, generator_device="acme")])
    assert grey_levels(same.images[0], expected.images[0]) <= 1
    assert native.generator_device == "acme"


def test_parity_finds_its_faulty_op(acme, bert):
    recording = record(bert, {"input": "a cat"})
    backend.kernels[torch.ops.aten.gelu.default] = torch.ops.aten.silu
    try:
        report = check(recording, platform="acme", plugins=[acme])
    finally:
        del backend.kernels[torch.ops.aten.gelu.default]
    assert kinds_and_ops(report) == [("kernel", "gelu")]


def test_a_platform_on_the_hosts_tensors_passes_conformance():
    plugin = as_plugin(from_the_guide("ZenPlatform")["ZenPlatform"])
    assert failures(Conformance("zen", plugins=[plugin]), "op: (?!linear)|runner: (?!embedding$)") == []


class Intel(Platform):
    """It has every default. Its device is sim's, which only a stand-in for torch.accelerator can drive."""

    name = "intel"
    device_type = "sim"
    auto_priority = None


def test_the_defaults_call_torch_accelerator_as_torch_defines_it(monkeypatch, llama):
    driver = backend.driver
    functions = {"set_device_index": driver.set_device, "get_memory_info": driver.mem_get_info}
    for name in ("synchronize", "empty_cache", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        functions[name] = getattr(driver, name)
    stand_ins = {
        name: create_autospec(getattr(torch.accelerator, name), side_effect=function)
        for name, function in functions.items()
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)

    with Omni(llama, platform="cpu") as omni:
        [expected] = omni.chat("Hi", seed=1, max_tokens=4)
    with Omni(llama, platform="intel:1", plugins=[as_plugin(Intel)], gpu_memory_utilization=0.01) as omni:
        assert omni.chat("Hi", seed=1, max_tokens=4)[0].token_ids == expected.token_ids
        omni.engine.platform.empty_cache()
    assert [name for name, stand_in in stand_ins.items() if not stand_in.called] == []


def test_the_defaults_do_not_drive_another_accelerator():
    xpu = from_the_guide("XpuPlatform")["XpuPlatform"](())
    assert xpu.status() == ([], "torch finds no xpu device; check the driver, and the build of torch")
    with pytest.raises(SetupError, match=r"derive the platform 'xpu' from sdk\.CudaLikePlatform"):
        xpu.synchronize(0)
