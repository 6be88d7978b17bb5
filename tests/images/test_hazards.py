"""Ways in which sharing one pipeline between requests could be silently wrong."""

import numpy as np
import pytest
import torch
from diffusers import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig

from omni_core import Omni, Probe
from support.helpers import drain
from support.pictures import JOINING, Spy, ask, assert_like_stock, grey_levels, on_both_platforms, stock


class Outputs(Probe):
    """Finer than grey levels, which would hide some of these faults."""

    def __init__(self):
        self.steps = {}

    def on_step_output(self, ticket, output):
        self.steps.setdefault(ticket, []).append(output[0].cpu().float().numpy())
        return output

    def finish(self, ticket):
        return self.steps.pop(ticket, None)


def assert_same_steps(result, expected):
    ours, theirs = (np.stack(side.outputs[0].probe_data["probe"]) for side in (result, expected))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-5 * np.abs(theirs).max())


def together_as_alone(load, model, requests, edit=None, has_state=False):
    """Check requests that run together against each one alone. Return their results, and each forward pass's rows.

    If the model keeps state, each lone request gets a new engine, so that it can inherit nothing.
    """
    spy = Spy(edit)
    omni = load(model, spy, Outputs())
    results = omni.generate(requests)
    rows = list(spy.rows)
    for request, result in zip(requests, results, strict=True):
        if has_state:
            omni = load(model, Spy(edit), Outputs())
        assert_same_steps(result, omni.generate(request)[0])
    return results, rows


def test_portrait_does_not_join_landscape(load, tiny):
    requests = [ask("flux", 1, width=16, height=32), ask("flux", 2, width=32, height=16)]
    assert set(together_as_alone(load, tiny["flux"], requests)[1]) == {1}


def test_an_unbatched_argument_whose_length_is_the_batch_size(load, tiny):
    requests = [ask("flux", seed, width=4, height=4) for seed in (1, 2)]  # one row, and one row of img_ids
    assert together_as_alone(load, tiny["flux"], requests)[1][-1] == 2


@pytest.mark.parametrize(
    "meaning",
    [
        lambda rows: rows + 1e-5 * rows.mean(0),
        lambda rows: torch.cat([rows[:1], rows[1:] * 1.01]),
    ],
    ids=["rows leak into each other", "a row's place matters"],
)
def test_a_model_that_gives_rows_a_meaning_is_interleaved(load, tiny, meaning):
    def edit(denoiser):
        denoiser.conv_in.register_forward_hook(lambda module, args, output: meaning(output))

    results, rows = together_as_alone(load, tiny["ddpm"], [ask("ddpm", 1), ask("ddpm", 2)], edit)
    assert rows[-6:] == [1] * 6
    assert results[0].fast_paths[JOINING].startswith("off: a row's output")


def test_a_model_that_reads_only_the_first_timestep(load, tiny):
    def edit(denoiser):
        denoiser.time_proj.register_forward_pre_hook(lambda module, args: args[0][:1].expand_as(args[0]))

    omni = load(tiny["ddpm"], spy := Spy(edit))
    omni.generate([ask("ddpm", 1), ask("ddpm", 2)])
    assert spy.rows[-1] == 2  # in step with each other, it looks safe
    requests = [ask("ddpm", 1, 3), ask("ddpm", 2, 5)]
    assert_like_stock(tiny["ddpm"], requests, omni.generate(requests))


def test_a_pipeline_that_edits_the_denoiser_runs_exclusively_and_is_cleaned_up_after(load, altered):
    folder = altered("sd", _class_name="StableDiffusionPAGPipeline")
    requests = [ask("sd", 1), ask("sd", 2, 2, prompt="a dog"), ask("sd", 3, guidance_scale=1)]
    results, _ = together_as_alone(load, folder, requests, has_state=True)
    assert_like_stock(stock(folder), requests, results)
    assert "swaps the denoiser's attention processors" in results[0].fast_paths[JOINING]

    omni = load(folder, spy := Spy(), Outputs())
    processors = spy.denoiser.attn_processors
    [name] = omni.engine.add(requests[0])
    omni.engine.step()
    assert spy.denoiser.attn_processors != processors
    omni.abort(name)
    assert_same_steps(omni.generate(requests[2])[0], results[2])
    assert spy.denoiser.attn_processors == processors


def own_pipeline(altered, body):
    """DDPM, with code of the model's own around its call."""
    folder = altered("ddpm", _class_name=["own", "Own"])
    (folder / "own.py").write_text(f"""
import torch
from diffusers import DDPMPipeline
from diffusers.models.attention_processor import AttnProcessor

class Own(DDPMPipeline):
    def __call__(self, batch_size=1, generator=None, num_inference_steps=3, output_type="pil"):
        call = lambda: DDPMPipeline.__call__(self, batch_size, generator, num_inference_steps, output_type)
{body}
""")
    return folder


def test_requests_under_way_start_over_when_a_newcomer_edits_the_denoiser(load, altered):
    body = """
        if num_inference_steps == 2:
            self.unet.mid_block.attentions[0].set_processor(lambda attention, states, **options: states * 0)
        return call()"""
    folder = own_pipeline(altered, body)
    engine = load(folder, Outputs(), trust_remote_code=True).engine
    engine.add(plain := ask("ddpm", 1, 5, request_id="plain"))
    engine.step()
    engine.add(ask("ddpm", 2, 2))
    engine.step()
    assert [job.request_id for job in engine.scheduler.waiting] == ["plain"]
    assert_same_steps(drain(engine)["plain"], load(folder, Outputs(), trust_remote_code=True).generate(plain)[0])


def test_a_requests_autocast_reaches_the_forward_pass_and_no_other_request(load, altered):
    body = """
        with torch.autocast("cpu", torch.bfloat16, enabled=num_inference_steps == 2):
            return call()"""
    dtypes = []

    def edit(denoiser):
        denoiser.conv_in.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))

    omni = load(own_pipeline(altered, body), Spy(edit), trust_remote_code=True)
    omni.generate([ask("ddpm", 1, 2), ask("ddpm", 2, 3)])
    assert dtypes == [torch.bfloat16, torch.float32] * 2 + [torch.float32]


@pytest.mark.parametrize(
    "config",
    [
        FirstBlockCacheConfig(threshold=10),
        PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500),
    ],
    ids=["first block", "pyramid"],
)
def test_a_step_cache_is_neither_shared_nor_inherited(load, tiny, config):
    def edit(denoiser):
        denoiser.enable_cache(config)

    requests = [ask("flux", 1, 4), ask("flux", 2, 4, prompt="a dog")]
    results, _ = together_as_alone(load, tiny["flux"], requests, edit, has_state=True)
    assert "one job runs at a time" in results[0].fast_paths[JOINING]
    with pytest.raises(AssertionError):  # the cache does change the result
        assert_same_steps(results[1], load(tiny["flux"], Outputs()).generate(requests[1])[0])

    omni = load(tiny["flux"], Spy(edit), Outputs())
    [name] = omni.engine.add(requests[0])
    omni.engine.step()
    omni.abort(name)
    assert_same_steps(omni.generate(requests[1])[0], results[1])


@on_both_platforms
def test_a_scheduler_that_forgets_the_generator_still_follows_the_seed(load, altered):
    folder = altered("flux", "scheduler/scheduler_config.json", stochastic_sampling=True)
    requests = [ask("flux", 1), ask("flux", 2)]
    results = load(folder).generate(requests)
    assert_like_stock(stock(folder), requests, results)
    assert results[0].warnings == []


def test_torchsdes_private_generators_are_left_alone_and_reported(load, altered):
    folder = altered("sd", scheduler=["diffusers", "DPMSolverSDEScheduler"])
    requests = [ask("sd", 1), ask("sd", 2)]
    results = load(folder).generate(requests)
    assert_like_stock(stock(folder), requests, results)
    assert "library made" in results[0].warnings[0]


@pytest.mark.parametrize(
    ("noisy", "warned"), [(lambda x: x + torch.randn_like(x), False), (torch.nn.functional.dropout, True)]
)
@on_both_platforms
def test_a_denoiser_that_draws_gets_each_requests_own_noise(load, tiny, shared, noisy, warned):
    def edit(denoiser):
        denoiser.conv_in.register_forward_hook(lambda module, args, output: noisy(output))

    results, _ = together_as_alone(load, tiny["ddpm"], [ask("ddpm", 1), ask("ddpm", 2)], edit)
    assert bool(results[0].warnings) == warned
    assert results[0].fast_paths[JOINING].startswith("off: ")
    assert grey_levels(results[0].images[0], shared["ddpm"].generate(ask("ddpm", 1))[0].images[0]) > 1


def test_rounding_to_tf32_does_not_stop_joining_where_it_is_allowed(tiny):
    def round_by_batch_size(denoiser):
        """As TF32 does, when another batch size sums in another order."""
        denoiser.conv_out.register_forward_hook(lambda module, args, output: output * (1 + 5e-4 * len(output)))

    for allow_tf32, rows in [(True, 2), (False, 1)]:
        spy = Spy(round_by_batch_size)
        with Omni(tiny["ddpm"], platform="cpu", probes=[spy], allow_tf32=allow_tf32) as omni:
            omni.generate([ask("ddpm", 1), ask("ddpm", 2)])
        assert spy.rows[-1] == rows


@pytest.mark.parametrize("exclusive", [False, True])
def test_requests_that_are_absent_from_some_batches_all_finish(tiny, exclusive):
    def add_a_step_cache(denoiser):
        denoiser.enable_cache(FirstBlockCacheConfig(threshold=0))

    spy = Spy(add_a_step_cache if exclusive else None)
    with Omni(tiny["flux"], platform="cpu", probes=[spy], max_num_seqs=2) as omni:
        requests = [ask("flux", seed, 4 + seed % 3) for seed in range(7)]
        names = omni.engine.add(requests[:5])
        results = omni.engine.step()
        names += omni.engine.add(requests[5]) + omni.engine.add(requests[6])
        most_running = 0
        for _ in range(200):
            results += omni.engine.step()
            most_running = max(most_running, omni.engine.status().running)
        assert not omni.engine.has_unfinished()
    if exclusive:
        assert most_running == 1
    else:
        assert most_running > 2
    by_name = {result.request_id: result for result in results}
    assert_like_stock(tiny["flux"], requests, [by_name[name] for name in names])
