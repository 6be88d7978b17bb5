import pytest

from omni_core import DeviceLostError, EngineDeadError, ImageRequest, Omni
from parity.comparing import check, record
from support.helpers import drain, python
from support.pictures import CIFAR, ask, grey_levels


def test_listing_and_auto_leave_the_device_slot_free(bert):
    code = """
import sys, torch, omni_core
assert omni_core.get_platform("sim").status()[0]
with omni_core.Omni(sys.argv[1]) as omni:
    print(omni.engine.platform.name, torch._C._get_privateuse1_backend_name())"""
    assert "sim" not in python(code, bert).stdout


def gaps_to_the_cpu(model, requests):
    """For each request, how many grey levels its picture on sim's second device is from the CPU's."""
    with Omni(model, platform="cpu") as on_cpu:
        expected = on_cpu.generate(requests)
    with Omni(model, platform="sim:1") as on_sim:
        results = on_sim.generate(requests)
    return [grey_levels(ours.images[0], cpus.images[0]) for ours, cpus in zip(results, expected, strict=True)]


def test_real_weights_agree_under_host_noise_only():
    requests = [ImageRequest(seed=0, num_inference_steps=5, generator_device=name) for name in ("host", "device")]
    with_host_noise, with_device_noise = gaps_to_the_cpu(CIFAR, requests)
    assert with_host_noise <= 1
    assert with_device_noise > 30


def test_a_scheduler_that_ignores_the_generator_agrees(altered):
    folder = altered("flux", "scheduler/scheduler_config.json", stochastic_sampling=True)
    assert max(gaps_to_the_cpu(folder, [ask("flux", 1), ask("flux", 2)])) <= 1


def test_parity_names_the_noise(tiny):
    recording = record(tiny["ddpm"], {"generator_device": "device", "num_inference_steps": 2, "seed": 0})
    [cause] = check(recording, platform="sim").causes
    assert cause.kind == "noise"
    assert "'host' and 'sim'" in cause.evidence


def test_a_lost_device_ends_every_request(tiny, tmp_path):
    with Omni(tiny["ddpm"], platform="sim", sim_kill_switch=tmp_path / "switch", max_num_seqs=1) as omni:
        running, waiting = omni.engine.add([ask("ddpm", 1), ask("ddpm", 2)])
        omni.engine.step()
        (tmp_path / "switch").touch()
        results = drain(omni.engine)
        assert isinstance(results[running].error, DeviceLostError)
        assert isinstance(results[waiting].error, EngineDeadError)
        with pytest.raises(EngineDeadError, match="fallen off the bus"):
            omni.generate(ask("ddpm", 3))
