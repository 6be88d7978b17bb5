"""A pipeline whose tokens are shared among ranks gives the pictures of one device."""

import pytest
import torch

from omni_core import InvalidRequestError, Omni, Probe, SetupError
from omni_core.sdk import current_ranks
from omni_diffusers.run.sequence_parallel import SPLIT_CALLS
from support.exact_cases import REQUESTS, model_of, stored
from support.pictures import JOINING, grey_levels, noise_picture, stock
from support.pipelines import save_lora

pytestmark = pytest.mark.xdist_group("sequence_parallel")
# The ranks get unequal numbers of this size's tokens.
PICTURE = {"prompt": "a cat", "width": 20, "height": 12, "seed": 1, "num_inference_steps": 3}
FIELDS = {
    "flux": {},
    "qwen": {"negative_prompt": "a dog, and many more words", "width": 48, "height": 48},
    "wan": {"num_frames": 9, "width": 48, "height": 16},
    "wan_ti2v": {"num_frames": 9, "width": 48, "height": 16},
}


class TokenCounts(Probe):
    """Hands back how many tokens the denoiser's last layer got in each call."""

    name = "tokens"

    def attach(self, modules):
        self._counts = []
        layer = modules["transformer"].proj_out
        layer.register_forward_pre_hook(lambda layer, args: self._counts.append(args[0].shape[1]))

    def finish(self, ticket):
        return list(self._counts)


class FullOnce(Probe):
    """Runs rank 1 out of memory in one call of a module."""

    def __init__(self, path, call):
        self._path = path
        self._calls_left = call

    def attach(self, modules):
        component, _, name = self._path.partition(".")
        if current_ranks().index == 1:
            modules[component].get_submodule(name).register_forward_pre_hook(self._count)

    def _count(self, module, args):
        self._calls_left -= 1
        if self._calls_left == 0:
            raise torch.OutOfMemoryError("planted")


def assert_like_one_device(pool, model, requests, probes=(), **settings):
    settings = {"platform": "cpu", **settings}
    results = pool.results(model, requests, sequence_parallel_size=pool.count, probes=probes, **settings)
    with Omni(model, **settings) as omni:
        for result, alone in zip(results, omni.generate(requests), strict=True):
            ours, expected = (each.outputs[0].image or each.outputs[0].frames for each in (result, alone))
            assert grey_levels(ours, expected) <= 1
    return results[-1]


def assert_is_split(pool, name, model, **settings):
    result = assert_like_one_device(pool, model, [PICTURE | FIELDS[name]], [TokenCounts()], **settings)
    whole, *split = result.outputs[0].probe_data["tokens"]
    assert set(split) == {-(-whole // pool.count)}
    assert result.fast_paths[SPLIT_CALLS] == "on"


@pytest.mark.parametrize("name", FIELDS)
def test_two_ranks(name, tiny, two):
    assert_is_split(two, name, tiny[name])


@pytest.mark.parametrize("name", ["flux", "qwen", "wan"])
def test_two_ranks_on_sim(name, tiny, two):
    assert_is_split(two, name, tiny[name], platform="sim")


def test_four_ranks_and_a_picture_with_fewer_tokens(tiny, four):
    for name in ("flux", "qwen", "wan"):
        assert_is_split(four, name, tiny[name])
    assert_like_one_device(four, tiny["flux"], [PICTURE | {"width": 4, "height": 4}, PICTURE])


@pytest.mark.parametrize("name", ["flux", "qwen", "wan"])
def test_the_stored_digests(name, fixed_weights, two):
    [result] = two.results(model_of(name, fixed_weights), REQUESTS[name], sequence_parallel_size=2, bit_exact=True)
    assert [result.digest] == stored(name)
    assert result.fast_paths[SPLIT_CALLS] == "on"


def test_joined_calls_and_an_adapter(tiny, two, tmp_path):
    adapters = {"a": save_lora(stock(tiny["flux"]), tmp_path / "a.safetensors", seed=0)}
    requests = [PICTURE | {"lora": "a"}, PICTURE, PICTURE | {"seed": 2}]
    result = assert_like_one_device(two, tiny["flux"], requests, lora_modules=adapters)
    assert result.fast_paths[JOINING] == result.fast_paths[SPLIT_CALLS] == "on"


def test_a_call_that_the_plan_does_not_cover_is_made_whole(tiny, two):
    request = PICTURE | {"width": 16, "height": 16, "control_image": noise_picture(1)}
    assert assert_like_one_device(two, tiny["flux_controlnet"], [request]).fast_paths[SPLIT_CALLS].startswith("off")


@pytest.mark.parametrize(("path", "call"), [("transformer.transformer_blocks.0", 3), ("text_encoder.", 1)])
def test_a_lack_of_memory_on_one_rank_moves_both_to_the_next_plan(path, call, tiny, two):
    result = assert_like_one_device(two, tiny["flux"], [PICTURE], [FullOnce(path, call)], platform="sim")
    assert result.outputs[0].measures == ["model offload"]


def test_what_cannot_be_split_is_refused(tiny, two):
    with pytest.raises(SetupError, match="no context parallel plan for the unet, a UNet2DConditionModel"):
        two.results(tiny["sd"], [PICTURE], sequence_parallel_size=2)
    with pytest.raises(InvalidRequestError, match="each rank would decide from its own tokens"):
        two.results(tiny["flux"], [PICTURE | {"step_cache": "first_block"}], sequence_parallel_size=2)
