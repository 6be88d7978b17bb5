import ast
import inspect
import json
import re
from pathlib import Path

import pytest

import omni_core
from omni_core import DeviceLostError, EngineDeadError, ImageRequest, Omni
from omni_sim.platform import SimPlatform
from support.helpers import drain, omni, python
from support.pictures import CIFAR, ask, grey_levels

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/omni-platform-sim"


def test_the_example_is_short_and_uses_public_names_only():
    assert len(inspect.getsourcelines(SimPlatform)[0]) < 100
    nodes = [node for path in EXAMPLE.glob("omni_sim/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("omni_core")]
    assert {node.module for node in imports} == {"omni_core"}
    assert {alias.name for node in imports for alias in node.names} < set(omni_core.__all__)


def test_the_tutorial_is_the_examples_code():
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs/platforms.md").read_text(), re.S)
    sources = [path.read_text() for path in [*EXAMPLE.glob("*/*.py"), EXAMPLE / "pyproject.toml"]]
    assert len(blocks) >= 4
    assert [block for block in blocks if not any(block in source for source in sources)] == []


@pytest.mark.slow
def test_listing_and_auto_leave_the_device_slot_free(tiny):
    code = """
import sys, torch, omni_core
assert omni_core.get_platform("sim").status()[0]
with omni_core.Omni(sys.argv[1]) as omni:
    print(omni.engine.platform.name, torch._C._get_privateuse1_backend_name())"""
    assert "sim" not in python(code, tiny["ddpm"]).stdout


def pictures(model, requests):
    """On the CPU, and on sim's second device."""
    for platform in ("cpu", "sim:1"):
        with Omni(model, platform=platform) as omni:
            yield [result.images[0] for result in omni.generate(requests)]


def test_real_weights_agree_under_host_noise_only():
    requests = [ImageRequest(seed=0, num_inference_steps=5, generator_device=name) for name in ("host", "device")]
    host, device = map(grey_levels, *pictures(CIFAR, requests))
    assert (host <= 1, device > 30) == (True, True)


def test_a_scheduler_that_ignores_the_generator_agrees(altered):
    folder = altered("flux", "scheduler/scheduler_config.json", stochastic_sampling=True)
    assert max(map(grey_levels, *pictures(folder, [ask("flux", 1), ask("flux", 2)]))) <= 1


@pytest.mark.slow
def test_parity_names_the_noise(tiny, tmp_path):
    flags = ["--reference", "cpu", "--candidate", "sim", "--generator-device", "device", "--steps", 2]
    assert omni("parity", "run", tiny["ddpm"], *flags, "--json", "report.json", cwd=tmp_path).returncode == 1
    [cause] = json.loads((tmp_path / "report.json").read_text())["causes"]
    assert cause["kind"] == "noise"
    assert "'host' and 'sim'" in cause["evidence"]


def test_a_lost_device_ends_every_request(tiny, tmp_path):
    with Omni(tiny["ddpm"], platform="sim", sim_kill_switch=tmp_path / "switch", max_num_seqs=1) as omni:
        running, waiting = omni.engine.add([ask("ddpm", 1), ask("ddpm", 2)])
        omni.engine.step()
        (tmp_path / "switch").touch()
        results = drain(omni.engine)
        assert (type(results[running].error), type(results[waiting].error)) == (DeviceLostError, EngineDeadError)
        with pytest.raises(EngineDeadError, match="fallen off the bus"):
            omni.generate(ask("ddpm", 3))
