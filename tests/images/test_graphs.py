"""A denoiser call that comes again is one graph launch, and gives the bits of the denoiser's own code."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import Decoder

from omni_core import GenerationError, Omni, SetupError
from omni_diffusers.graphs import denoiser_graphs
from omni_diffusers.graphs.denoiser_graphs import DENOISER_GRAPHS
from omni_diffusers.tiny import save_tiny
from support.pictures import Spy, ask, stock, stock_class
from support.pipelines import save_lora
from sweeps.pipeline_classes import build_named
from sweeps.pipeline_inputs import inputs_for, request_for
from sweeps.test_pipeline_sweep import SAMPLE


@pytest.fixture
def platform():
    return "sim"


def counted(work):
    torch.sim.reset_counters()
    work()
    return torch.sim.counters()


def pixels(results):
    return [[np.asarray(each.frames or each.image).tobytes() for each in result.outputs] for result in results]


def with_and_without_graphs(load, model, run, **settings):
    """Check that `run` gives the same pixels either way, and return the counts and the results with graphs."""
    expected = run(load(model, device_graphs=False, **settings))
    omni = load(model, **settings)
    torch.sim.reset_counters()
    results = run(omni)
    assert pixels(results) == pixels(expected)
    return torch.sim.counters(), results


@pytest.mark.parametrize("name", ["ddpm", "sd", "flux", "wan"])
def test_a_known_call_is_one_launch_and_the_host_does_not_wait_for_it(name, tiny, load):
    omni = load(tiny[name])
    [result] = omni.generate(ask(name, 0, 3))
    assert result.fast_paths[DENOISER_GRAPHS] == "on"
    short, long = (counted(lambda steps=steps: omni.generate(ask(name, 1, steps))) for steps in (3, 5))
    calls_in_a_step = 2 if name == "wan" else 1  # it makes a call of its own for guidance
    assert long.graph_captures == 0
    assert long.graph_launches - short.graph_launches == 2 * calls_in_a_step
    assert long.kernel_launches - short.kernel_launches < 2 * 140  # those of the scheduler
    assert long.syncs["synchronize"] == short.syncs["synchronize"]


def test_mixed_sizes_adapters_and_a_cancel(tiny, load, tmp_path):
    loras = {"ink": save_lora(stock(tiny["sd"]), tmp_path / "ink.safetensors", 0)}
    forms = [{}, {}, {"lora": "ink"}, {"lora": [{"name": "ink", "scale": 0.5}]}, {"width": 24, "height": 8}]

    def run(omni):
        omni.engine.add([ask("sd", seed, 4, request_id=str(seed), **form) for seed, form in enumerate(forms)])
        results = [result for _ in range(3) for result in omni.engine.step()]
        omni.engine.abort("1")
        while omni.engine.has_unfinished():
            results += omni.engine.step()
        assert sorted(result.finish_reason for result in results) == ["abort", *["stop"] * 4]
        return sorted((each for each in results if each.finish_reason == "stop"), key=lambda each: each.request_id)

    counts, results = with_and_without_graphs(load, tiny["sd"], run, lora_modules=loras)
    assert counts.graph_captures >= 4
    assert results[0].fast_paths[DENOISER_GRAPHS] == "on"


@pytest.mark.parametrize("name", sorted(SAMPLE))
def test_the_sweeps_sample(name, load, tmp_path):
    save_tiny(lambda: build_named(name), tmp_path)
    try:
        Omni(tmp_path, platform="sim").close()
    except SetupError:
        assert name == "KandinskyV22PriorPipeline"
        return
    pipeline = stock_class(tmp_path, "DiffusionPipeline")
    requests = [request_for(pipeline, call, 1) for call in inputs_for(pipeline).values()][:3]

    def run(omni):
        return [result for _ in range(2) for result in omni.generate(requests, on_error="return") if not result.error]

    counts, results = with_and_without_graphs(load, tmp_path, run)
    assert counts.graph_launches, results[-1].fast_paths


def test_a_step_cache_runs_in_the_denoisers_own_code(tiny, load):
    def run(omni):
        return [omni.generate(ask("flux", 1, 5, step_cache=cache))[0] for cache in ("none", "first_block:0.9", "none")]

    counts, results = with_and_without_graphs(load, tiny["flux"], run)
    assert counts.graph_captures == 1
    assert pixels(results[:1]) == pixels(results[2:]) != pixels(results[1:2])


def test_a_probe_sees_every_pass(tiny, load):
    omni = load(tiny["ddpm"], spy := Spy())
    assert counted(lambda: omni.generate(ask("ddpm", 0, 4))).graph_launches == 0
    assert len(spy.rows) == 4


def test_offloaded_weights_get_no_graph(tiny, load):
    omni = load(tiny["sd"], enable_cpu_offload=True)
    assert counted(lambda: omni.generate(ask("sd", 0, 4))).graph_captures == 0
    with pytest.raises(SetupError, match=r"device_graphs cannot be used, as .*offload"):
        load(tiny["sd"], enable_cpu_offload=True, device_graphs=True)


def test_their_number_is_bounded_and_stale_ones_give_way(tiny, load, monkeypatch):
    monkeypatch.setattr(denoiser_graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(denoiser_graphs, "_STALE_CALLS", 10)
    omni = load(tiny["sd"])
    requests = [ask("sd", 0, 3, width=width, height=8) for width in (8, 16, 24)]
    assert [counted(lambda each=each: omni.generate(each)).graph_captures for each in requests] == [1, 1, 0]
    assert counted(lambda: omni.generate(ask("sd", 0, 12, width=24, height=8))).graph_captures == 1


def test_a_graph_that_takes_too_much_memory_is_dropped(tiny, load, monkeypatch):
    monkeypatch.setattr(denoiser_graphs, "MEMORY_SHARE", 1e-9)
    counts, [result] = with_and_without_graphs(load, tiny["sd"], lambda omni: omni.generate(ask("sd", 0, 5)))
    assert counts.graph_captures == 1
    assert "of the device's memory" in result.fast_paths[DENOISER_GRAPHS]


def test_graphs_give_their_memory_to_a_request_that_needs_it(tiny, load, monkeypatch):
    omni = load(tiny["sd"])
    [expected] = omni.generate(ask("sd", 0, 4))
    decode = Decoder.forward
    failures = [RuntimeError("SIM-E100 no room: want=9 left=1 pool=10")]

    def failing_once(*args, **kwargs):
        if failures:
            raise failures.pop()
        return decode(*args, **kwargs)

    monkeypatch.setattr(Decoder, "forward", failing_once)
    [result] = omni.generate(ask("sd", 0, 4))
    assert pixels([result]) == pixels([expected])
    assert result.fast_paths[DENOISER_GRAPHS] == "off: a request has needed their memory"


def counts_its_calls(self, sample):
    self.calls = getattr(self, "calls", 0) + 1
    return sample * (1 + self.calls / 100)


def keeps_its_input(self, sample):
    before, self.before = getattr(self, "before", sample), sample.clone()
    return sample + before / 10


def reads_a_value(self, sample):
    return sample / sample.abs().max().item()


def changes_its_input(self, sample):
    return sample.mul_(0.9)


@pytest.mark.parametrize("habit", [counts_its_calls, keeps_its_input, reads_a_value, changes_its_input])
def test_a_denoiser_that_no_graph_can_hold(habit, tiny, load, monkeypatch):
    forward = diffusers.UNet2DModel.forward
    monkeypatch.setattr(
        diffusers.UNet2DModel, "forward", lambda self, sample, timestep: forward(self, habit(self, sample), timestep)
    )
    _, [result] = with_and_without_graphs(load, tiny["ddpm"], lambda omni: omni.generate(ask("ddpm", 0, 5)))
    assert result.fast_paths[DENOISER_GRAPHS].startswith("off: ")


def test_an_output_that_is_not_finite_is_found_with_its_step(tiny, load, monkeypatch):
    forward = diffusers.UNet2DModel.forward

    def nan_at_the_end(self, sample, timestep):
        return forward(self, sample / (timestep > 0), timestep)

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", nan_at_the_end)
    with pytest.raises(GenerationError, match="output at step 4"):
        load(tiny["ddpm"]).generate(ask("ddpm", 0, 4))
