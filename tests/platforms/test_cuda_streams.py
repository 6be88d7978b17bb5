import json
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_core import GenerationError, InvalidRequestError, get_platform
from omni_core.sdk import NoiseScope
from omni_cuda.philox import philox
from support.pictures import ask, grey_levels, stock

PRINTED = json.loads((Path(__file__).parents[1] / "fixtures/cuda_randn_vectors.json").read_text())
CARDS = {None: ["cuda-h100", "cuda-t4"], 221184: ["cuda-a100"], 43008: ["cuda-28x1536"], 125952: ["cuda-rtx3090"]}
noise = get_platform("cpu").noise


@pytest.mark.parametrize("vector", PRINTED["vectors"], ids=lambda vector: vector["id"])
def test_values_that_real_gpus_printed(vector):
    for card in CARDS[vector["thread_capacity"]]:
        source = noise(vector["seed"], card)
        for shape in vector["prior_draws"]:
            source.randn(shape)
        drawn = source.randn(vector["shape"], getattr(torch, vector["dtype"])).flatten()[vector["flat_indices"]]
        np.testing.assert_allclose(drawn.float(), vector["values"], rtol=0, atol=vector["atol"])


@pytest.mark.parametrize(
    ("printed", "expression"),
    list(
        zip(PRINTED["derived"], [lambda a, b, c: (a + b / 2 + c).relu(), lambda a, b: b / b.sum(-1, True)], strict=True)
    ),
)
def test_functions_of_consecutive_draws_that_real_gpus_printed(printed, expression):
    source = noise(printed["seed"], "cuda-a100")
    value = expression(*map(source.randn, printed["draw_shapes"]))
    np.testing.assert_allclose(value.flatten(), printed["values"], rtol=0, atol=printed["atol"])


def test_the_high_words_against_random123s_known_answer():
    words = philox(0x299F31D0A4093822, 0x85A308D3243F6A88, np.array([0x0370734413198A2E], np.uint64))
    assert [word.item() for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_two_cards_agree_on_the_smaller_wave_only():
    a100, h100 = (noise(1, card).randn([16, 128, 128]).flatten() for card in ("cuda-a100", "cuda-h100"))
    assert torch.equal(a100[:221184], h100[:221184])
    assert (a100[221184:] != h100[221184:]).float().mean() > 0.999


@pytest.mark.parametrize(("count", "passes"), [(0, 0), (1, 1), (1024, 1), (1025, 2), (3000, 3)])
def test_a_draw_moves_the_stream_on_by_whole_passes(count, passes):
    source = noise(3, "cuda-1x256")
    source.randn([count])
    assert torch.equal(source.randn([5]), noise(3, "cuda-1x256").randn([4, 1024])[passes, :5])


@pytest.mark.parametrize(
    ("asked", "used"),
    [("cuda", "cuda-h100"), ("cuda-108x2048", "cuda-a100"), ("cuda-4090", "cuda-rtx4090"), ("cuda-84x1536",) * 2],
)
def test_names(asked, used):
    assert noise(0, asked).name == used


@pytest.mark.parametrize("name", ["cuda-h1000", "cuda-0x1024", "cuda-84x1500", "cuda-84x"])
def test_an_unknown_card_says_what_would_do(name):
    with pytest.raises(InvalidRequestError, match=r"cuda-a100|cuda-84x1536"):
        noise(0, name)


def test_every_way_to_ask_for_normal_values():
    expected = noise(1, "cuda-t4").randn([40]) * 2 + 1
    for draw in (
        lambda: torch.randn_like(expected) * 2 + 1,
        lambda: torch.empty(40).normal_(1, 2),
        lambda: torch.normal(torch.ones(40), 2.0),
        lambda: torch.normal(1, 2, size=(40,)),
    ):
        with NoiseScope(noise(1, "cuda-t4"), 1, get_platform("cpu"), 0, lambda drawn: drawn):
            assert torch.equal(draw(), expected)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: torch.rand(3), "the kind that rand draws"),
        (lambda: torch.ones(3).multinomial(1), "multinomial"),
        (lambda: torch.randn(3, dtype=torch.float64), "float64"),
        (lambda: torch.empty(3, dtype=torch.float64).normal_(), "float64"),
        (lambda: torch.randn(2**29 + 1), "2 GiB"),
    ],
)
def test_a_draw_that_is_not_emulated_is_an_error(draw, cause):
    scope = NoiseScope(noise(1, "cuda-t4"), 1, get_platform("cpu"), 0, lambda drawn: drawn)
    with scope, pytest.raises(GenerationError, match=cause):
        draw()


def test_a_picture_starts_from_the_cards_noise_and_says_so(load, tiny):
    [result] = load(tiny["flux"]).generate(ask("flux", 7, generator_device="cuda"))
    pipeline = stock(tiny["flux"])
    latents = pipeline._pack_latents(noise(7, "cuda-h100").randn([1, 4, 8, 8]), 1, 4, 8, 8)
    [expected] = pipeline("a cat", width=16, height=16, num_inference_steps=3, latents=latents).images
    assert grey_levels(result.images[0], expected) <= 1
    assert result.generator_device == "cuda-h100"
