"""Models that barely fit, on the simulated device, whose memory cap is real."""

import gc
import threading

import pytest
import torch

from omni_core import DeviceOutOfMemoryError, Omni, SetupError
from omni_sim.backend import driver
from support.helpers import wait_until
from support.pictures import Spy, ask, grey_levels, noise_picture

pytestmark = pytest.mark.xdist_group("images/memory")  # its tests share fixtures

VIDEO = ask("wan", 1, 2, width=32, height=32, extra_params={"max_sequence_length": 16})


def live_bytes(index=0):
    gc.collect()
    return driver.memory_allocated(index)


def measured(model, request, **settings):
    """The result, the bytes of the weights on the device, and the most that it held."""
    with Omni(model, platform="sim", **settings) as omni:
        resting = live_bytes()
        driver.reset_peak_memory_stats(0)
        return omni.generate(request)[0], resting, driver.max_memory_allocated(0)


@pytest.fixture(scope="module")
def uncapped(tiny):
    settings = {"none": {}, "model": {"enable_cpu_offload": True}, "group": {"enable_layerwise_offload": True}}
    return {name: measured(tiny["wan"], VIDEO, **chosen) for name, chosen in settings.items()}


def test_offload_as_a_setting_holds_less_and_changes_nothing(uncapped):
    (plain, _, most), (model, _, less), (group, _, least) = uncapped.values()
    assert plain.frames == model.frames == group.frames
    assert most > less > least
    assert [result.outputs[0].measures for result in (plain, model, group)] == [
        [],
        ["model offload"],
        ["group offload"],
    ]


@pytest.mark.parametrize("level", ["model", "group"])
def test_a_video_that_fits_only_with_offload_completes_unasked(level, uncapped, tiny):
    expected, _, cap = uncapped[level]
    before = live_bytes()
    with Omni(tiny["wan"], platform="sim", sim_memory=cap + 1024, probes=[spy := Spy()]) as omni:
        [first] = omni.generate(VIDEO)
        passes = len(spy.rows)
        [second] = omni.generate(VIDEO)
        assert first.frames == second.frames == expected.frames
        assert first.outputs[0].measures == second.outputs[0].measures == [f"{level} offload"]
        assert len(spy.rows) - passes == 2 <= passes  # what fitted is remembered
        wait_until(lambda: live_bytes() == before)  # the weights stay on the host for the next such video


def test_weights_that_do_not_fit_are_offloaded_from_the_start(tiny):
    request = ask("sd", 1, 1)
    expected, weights, _ = measured(tiny["sd"], request)
    result, _, _ = measured(tiny["sd"], request, sim_memory=weights - 1)
    assert result.images == expected.images


@pytest.mark.slow
def test_200_failures_leave_nothing_behind(uncapped, tiny):
    expected, _, cap = uncapped["none"]
    hopeless, too_long = (VIDEO.model_copy(update={"num_frames": count}) for count in (40001, 41))
    with Omni(tiny["wan"], platform="sim", sim_memory=cap) as omni:
        omni.generate(VIDEO)
        weights = live_bytes()
        errors = [result.error for result in omni.generate(([hopeless] * 24 + [too_long]) * 8, on_error="return")]
        assert [type(error) for error in errors] == [DeviceOutOfMemoryError] * 200
        assert "32x32 with 41 frames does not fit, even alone and with group offload" in str(errors[-1])
        assert "fewer frames, dtype='bfloat16', allow_vae_tiling" in str(errors[-1])
        assert errors[0].requested_bytes > errors[0].total_bytes == cap
        wait_until(lambda: live_bytes() < weights)  # they stay on the host until a request needs them
        assert not any(thread.name == "omni-request" for thread in threading.enumerate())
        assert not omni.engine.has_unfinished()
        assert omni.engine.scheduler.running == []
        [after] = omni.generate(VIDEO)
        assert after.frames == expected.frames
        assert after.outputs[0].measures == []
        wait_until(lambda: live_bytes() == weights)


def test_requests_that_fit_only_apart_take_turns(tiny):
    requests = [ask("flux", seed, 2) for seed in range(4)]
    _, _, cap = measured(tiny["flux"], requests[0])
    with Omni(tiny["flux"], platform="sim") as omni:
        expected = omni.generate(requests)
    del omni
    live_bytes()
    with Omni(tiny["flux"], platform="sim", sim_memory=cap) as omni:
        for result, roomy in zip(omni.generate(requests), expected, strict=True):
            assert grey_levels(result.images[0], roomy.images[0]) <= 1
            assert result.outputs[0].measures == []


@pytest.mark.parametrize("platform", ["sim"])
def test_tiling_is_taken_only_if_allowed_and_the_result_says_so(tiny, load):
    def open_tight(**settings):
        omni = load(tiny["sd"], spy := Spy(), **settings)
        decoder = spy.modules["vae"].decoder
        decoder.register_forward_hook(lambda _, args, out: out.new_empty(2**48) if args[0].shape[-1] > 16 else None)
        return omni, spy

    large = ask("sd", 0, 1, width=48, height=16)
    with pytest.raises(DeviceOutOfMemoryError, match="allow_vae_tiling"):
        open_tight()[0].generate(large)
    omni, spy = open_tight(allow_vae_tiling=True)
    [tiled] = omni.generate(large)
    assert len(spy.rows) == 1  # decoding was tried again, not the denoising
    assert "VAE tiling" in tiled.warnings[0]
    [always_tiled] = load(tiny["sd"], vae_use_tiling=True).generate(large)
    assert grey_levels(tiled.images, always_tiled.images) == 0
    assert omni.generate(ask("sd", 0, 1))[0].warnings == []


@pytest.mark.parametrize("name", ["sdxl", "flux", "wan_i2v"])
def test_components_on_two_devices(name, tiny):
    request = ask({"sdxl": "sd", "wan_i2v": "wan"}.get(name, name), 1, 4, image=noise_picture(0))
    with Omni(tiny[name], platform="sim") as omni:
        [whole] = omni.generate(request)
    for offload in (False, True):
        settings = {"component_devices": "text_encoder=1,vae=1", "enable_layerwise_offload": offload}
        with Omni(tiny[name], platform="sim", probes=[spy := Spy()], **settings) as omni:
            assert spy.modules["vae"].device == torch.device("cpu" if offload else "sim:1")
            [split] = omni.generate(request)
        assert split.images == whole.images
        assert split.frames == whole.frames


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_cpu_offload": True, "platform": "cpu"}, "computes there already"),
        ({"component_devices": {"vea": 1}, "platform": "sim"}, "the pipeline has: vae, text_encoder, unet"),
        ({"component_devices": {"vae": 2}, "platform": "sim"}, "from 0 to 1"),
        ({"component_devices": "vae"}, "NAME=VALUE"),
    ],
)
def test_bad_placements(settings, cause, tiny):
    with pytest.raises(SetupError, match=cause):
        Omni(tiny["sd"], **settings)
