"""`compile` compiles the repeated blocks at start-up, a bounded number of times, and keeps the results."""

from functools import partial

import numpy as np
import pytest
import torch

from omni_core import Omni, SetupError
from support.pictures import Spy, ask, assert_like_stock, grey_levels
from support.texts import Stock


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are compiled. They run as they are traced, which saves the minute that Inductor takes."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield graphs
    torch.compiler.reset()


def test_a_denoiser_is_warm_at_start_and_right_when_paused_joined_and_past_its_limit(tiny, graphs):
    spy = Spy()
    with Omni(tiny["sd"], platform="cpu", probes=[spy], compile=True, compile_limit=2) as omni:
        num_at_start = len(graphs)
        omni.generate(ask("sd", 0))
        assert len(graphs) == num_at_start > 0
        requests = [ask("sd", seed, 2 + seed) for seed in range(3)] + [ask("sd", 4, width=24, height=8)]
        results = omni.generate(requests)
    assert_like_stock(tiny["sd"], requests, results)
    assert max(spy.rows) == 6
    assert len(graphs) <= 2
    assert (results[0].transforms[0].name, results[0].transforms[0].lossy) == ("compile", False)


def test_it_goes_with_quantization_and_a_step_cache(tiny, graphs):
    settings = {"platform": "cpu", "quantization": "int4", "step_cache": "first_block:0.9"}
    pictures = []
    for compile in (True, False):
        with Omni(tiny["flux"], compile=compile, **settings) as omni:
            pictures.append(omni.generate(ask("flux", 1, 6))[0].images[0])
    assert graphs
    assert grey_levels(*pictures) <= 1


def test_a_language_model_compiles_nothing_after_start_up(llama, graphs):
    texts = ["Hello", "Tell me more about it."]
    with Omni(llama, platform="cpu", compile=True) as omni:
        num_at_start = len(graphs)
        results = omni.chat(texts, max_tokens=6, temperature=0)
    assert [result.token_ids for result in results] == [Stock(llama).tokens(text, 6) for text in texts]
    assert len(graphs) == num_at_start > 0


def test_a_model_without_repeated_blocks_is_refused(tiny):
    with pytest.raises(SetupError, match="UNet2DModel names no repeated blocks"):
        Omni(tiny["ddpm"], platform="cpu", compile=True)


@pytest.mark.slow
def test_an_encoder_with_torchs_own_compiler(bert):
    vectors = []
    for compile in (True, False):
        with Omni(bert, platform="cpu", compile=compile) as omni:
            vectors.append([result.embedding for result in omni.embed(["a cat", "two more words"])])
    np.testing.assert_allclose(*vectors, atol=1e-5)
