import json

import pytest
from PIL import Image

from omni_core import ImageRequest, Omni
from support.helpers import drain
from support.pictures import (
    CIFAR,
    JOINING,
    Spy,
    ask,
    assert_like_stock,
    grey_levels,
    on_both_platforms,
    stock,
    stock_picture,
)

pytestmark = pytest.mark.xdist_group("images/against_stock")  # its tests share fixtures

NAMES = ["ddpm", "sd", "flux"]


def test_real_weights_alone_and_in_a_batch():
    requests = [ImageRequest(seed=seed, num_inference_steps=steps) for seed, steps in [(0, 10), (1, 3), (2**40, 2)]]
    pipeline = stock(CIFAR)
    expected = [stock_picture(pipeline, request) for request in requests]
    for tuned, first in [(True, 0), (False, 1)]:  # only the tuned kernels have errors that could add up over many steps
        with Omni(CIFAR, platform="cpu", tuned=tuned, probes=[spy := Spy()]) as omni:
            results = omni.generate(requests[first:]) + omni.generate(requests[-1])
        assert grey_levels([result.images[0] for result in results], [*expected[first:], expected[-1]]) <= 1
        assert 3 - first in spy.rows
        assert (type(spy.denoiser.conv_in.weight).__name__ == "TunedWeight") == tuned


@pytest.mark.parametrize("name", NAMES)
def test_alone_and_with_n(shared, tiny, name):
    omni, requests = shared[name], [ask(name, 1), ask(name, 2, n=2)]
    results = [omni.generate(request)[0] for request in requests]
    assert_like_stock(tiny[name], requests, results)
    assert grey_levels(*results[1].images) > 10
    for result in results:
        assert result.generator_device == "host"
        assert result.warnings == []
    assert results[1].fast_paths[JOINING] == "on"


@pytest.mark.parametrize("name", NAMES)
@on_both_platforms
def test_late_arrivals_join_and_a_cancel_takes_one_step(load, tiny, name):
    engine = load(tiny[name], spy := Spy()).engine
    requests = [ask(name, 1, 7, request_id="a"), ask(name, 2, 4, request_id="b")]
    engine.add(requests[0])
    engine.step()
    engine.add([requests[1], ask(name, 3, 9, request_id="c")])
    engine.step()
    rows = spy.rows[0]
    assert spy.rows[-1] == 3 * rows
    spy.rows.clear()
    engine.abort("c")
    results = drain(engine)
    assert max(spy.rows) == 2 * rows
    assert sum(spy.rows) == (5 + 3) * rows  # the steps that a and b had left, and none of c's
    assert results["c"].finish_reason == "abort"
    assert_like_stock(tiny[name], requests, [results["a"], results["b"]])


@pytest.mark.parametrize(
    ("name", "variations"),
    [
        ("sd", [{"guidance_scale": 1}, {"guidance_scale": 3}, {"negative_prompt": "fog"}, {"width": 24, "height": 8}]),
        ("flux", [{"guidance_scale": 1}, {"true_cfg_scale": 2, "negative_prompt": "fog"}, {"width": 24}]),
    ],
)
def test_mixed_traffic(shared, tiny, name, variations):
    requests = [ask(name, seed, **fields) for seed, fields in enumerate([{}, {"prompt": "a red dog"}, *variations])]
    assert_like_stock(tiny[name], requests, shared[name].generate(requests))


def test_one_side_is_honoured_when_the_other_is_left_unset(shared):
    assert shared["sd"].generate(ask("sd", 0, width=32))[0].images[0].size == (32, 16)


@pytest.mark.parametrize("name", NAMES)
def test_deterministic_gives_the_same_bits_under_load(load, tiny, name):
    class Bits(Spy):
        def on_step_output(self, ticket, output):
            bits.setdefault(ticket, []).append(output[0].cpu().numpy().tobytes())
            return output

    bits = {}
    omni = load(tiny[name], Bits(), deterministic=True)
    assert omni.generate(ask(name, 5))[0].fast_paths[JOINING] == "off: deterministic is set"
    omni.generate([ask(name, 4, 2), ask(name, 5), ask(name, 6, 4)])
    assert bits[0] == bits[2] != bits[3][:3]


@pytest.mark.parametrize(
    ("name", "fields"), [("ddpm", {}), ("sd", {}), ("flux", {"true_cfg_scale": 2, "negative_prompt": "fog"})]
)
def test_progress_counts_steps_not_pauses(shared, name, fields):
    events = []
    shared[name].generate(ask(name, 0, 4, **fields), on_progress=events.append)
    assert [(event.done, event.total) for event in events if event.done] == [(1, 4), (2, 4), (3, 4), (4, 4)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "bfloat16"), ("sim", "float16")])
def test_half_precision_runs_joined_on_the_same_noise(load, tiny, shared, name, dtype):
    requests = [ask(name, 1, 2), ask(name, 2, 2)]
    spy = Spy()
    half = load(tiny[name], spy, dtype=dtype).generate(requests)
    full = shared[name].generate(requests)
    assert str(spy.denoiser.dtype) == f"torch.{dtype}"
    assert spy.rows[-1] == 2 * spy.rows[0]
    assert grey_levels(half[0].images[0], full[0].images[0]) < grey_levels(half[0].images[0], full[1].images[0]) / 2


def test_a_png_holds_the_request_that_makes_it_again(shared, tmp_path):
    omni = shared["sd"]
    [result] = omni.generate({"prompt": 'a "cat" 猫', "num_inference_steps": 2, "n": 2})
    result.images[1].save(tmp_path / "cat.png")
    with Image.open(tmp_path / "cat.png") as saved:
        request = json.loads(saved.text["omni"])["request"]
        assert (request["seed"], request["prompt"]) == (result.seed + 1, 'a "cat" 猫')
        assert grey_levels(omni.generate(request)[0].images[0], saved) <= 1
