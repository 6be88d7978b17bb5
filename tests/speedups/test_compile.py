"""`compile` compiles the repeated blocks at start-up, a bounded number of times, and keeps the results."""

from functools import partial

import numpy as np
import pytest
import torch

from omni_core import Kernels, Omni, SetupError
from omni_cpu.kernel_set import CpuKernels
from omni_sim.platform import SimKernels
from omni_transformers.tiny import save_language_model
from support.paged import WINDOWED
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
    assert results[0].fast_paths["compiled blocks"] == "on"


def test_it_goes_with_quantization_and_a_step_cache(tiny, graphs):
    settings = {"platform": "cpu", "quantization": "int4", "step_cache": "first_block:0.9"}
    pictures = []
    for compile in (True, False):
        with Omni(tiny["flux"], compile=compile, **settings) as omni:
            pictures.append(omni.generate(ask("flux", 1, 6))[0].images[0])
    assert graphs
    assert grey_levels(*pictures) <= 1


@pytest.mark.parametrize(("platform", "settings"), [("cpu", {"compile": True}), ("sim", {})])
def test_a_language_model_compiles_two_whole_blocks_and_nothing_after_start_up(
    platform, settings, llama, graphs, monkeypatch, caplog
):
    """On `sim` the platform asks for the compiler, as CUDA does, and the blocks run inside the step's graph."""
    monkeypatch.setattr(SimKernels, "compile_by_default", True)
    texts = ["Hello", "Tell me more about it.", "a" * 47]
    with Omni(llama, platform=platform, max_num_seqs=16, **settings) as omni:
        assert len(graphs) == 2  # for one token, and for any number
        results = omni.chat(texts, max_tokens=6, temperature=0) + omni.chat(texts[0], max_tokens=6, temperature=0)
    assert [result.token_ids for result in results] == [Stock(llama).tokens(text, 6) for text in [*texts, texts[0]]]
    assert len(graphs) == 2
    assert results[0].fast_paths["compiled blocks"] == "on"
    assert not [record for record in caplog.records if record.name.startswith("omni")]


@pytest.mark.parametrize("settings", [{"compile": False}, {"enforce_eager": True}, {"deterministic": True}])
def test_the_platforms_choice_of_the_compiler_gives_way(settings, llama, graphs, monkeypatch):
    monkeypatch.setattr(SimKernels, "compile_by_default", True)
    Omni(llama, platform="sim", max_num_seqs=1, **settings).close()
    assert graphs == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_merged_layers_with_torchs_own_compiler(kind, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "compile_by_default", True)
    monkeypatch.setattr(CpuKernels, "tune", Kernels.tune)
    monkeypatch.setattr(CpuKernels, "linear_kernel", SimKernels.linear_kernel)
    folder = save_language_model(kind, tmp_path, **WINDOWED if kind == "gemma2" else {})
    texts = ["Hello", "Tell me more about it, and then some more."]
    torch.compiler.reset()
    with Omni(folder, platform="cpu") as omni, torch.compiler.set_stance("fail_on_recompile"):
        results = omni.chat(texts, max_tokens=6, temperature=0)
    stock = Stock(folder, attn_implementation="eager")
    assert [result.token_ids for result in results] == [stock.tokens(text, 6) for text in texts]
    assert results[0].fast_paths["compiled blocks"] == results[0].fast_paths["merged linear layers"] == "on"
    assert not [record for record in caplog.records if record.name.startswith("omni")]


@pytest.mark.parametrize("auto_compile", [False, True])
def test_a_denoiser_is_compiled_unasked_only_under_auto_compile(auto_compile, tiny, graphs, monkeypatch):
    monkeypatch.setattr(SimKernels, "compile_by_default", True)
    with Omni(tiny["flux"], platform="sim", auto_compile=auto_compile) as omni:
        results = omni.generate(ask("flux", 0))
    assert_like_stock(tiny["flux"], [ask("flux", 0)], results)
    assert bool(graphs) == auto_compile == (results[0].fast_paths.get("compiled blocks") == "on")
    assert results[0].fast_paths["denoiser graphs"] == "on"


@pytest.mark.parametrize("num_sound", [0, 2], ids=["at start-up", "in a request"])
def test_a_compiler_that_was_not_asked_for_gives_way_if_it_fails(num_sound, tiny, monkeypatch):
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        assert len(compiled) <= num_sound, "no compiler"
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(SimKernels, "compile_by_default", True)
    requests = [ask("flux", 0, width=24, height=8)]
    with Omni(tiny["flux"], platform="sim", auto_compile=True) as omni:
        results = omni.generate(requests)
    assert_like_stock(tiny["flux"], requests, results)
    assert "no compiler" in results[0].fast_paths["compiled blocks"]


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
