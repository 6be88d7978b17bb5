"""What offload copies, as the simulated device counts it, and that the weights stay right."""

import gc
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from omni_core import DeviceOutOfMemoryError, Omni, RunnerSpec, get_platform
from omni_core.sdk import resolve_settings
from omni_diffusers.memory import pinning
from omni_diffusers.memory.offload import Offloader
from omni_diffusers.memory.placement import Offload
from omni_sim.backend import driver
from omni_sim.transfers import SimSideStream, is_pinned
from support.helpers import wait_until
from support.pictures import Spy, ask, assert_like_stock, noise_picture, stock
from support.pipelines import save_lora

FLUX = ask("flux", 1, 3, extra_params={"max_sequence_length": 8})


def num_bytes(*modules):
    return sum(weight.nbytes for module in modules for weight in (*module.parameters(), *module.buffers()))


def counted(work, *arguments):
    """What the work returns, and what the device did meanwhile."""
    driver.reset_counters()
    return work(*arguments), driver.counters()


@pytest.fixture(scope="module")
def without_offload(tiny):
    with Omni(tiny["flux"], platform="sim", device_graphs=False) as omni:
        [result], counters = counted(omni.generate, FLUX)
    assert_like_stock(tiny["flux"], [FLUX], [result])
    return result.images, counters


def assert_only_weights_were_added(counters, plain):
    """Check that offload has added no waits and no copies, but those of the pinned weights to the device."""
    latents = 4 * 8 * 8 * 4  # Flux itself sends them to where the VAE's weights are, which is the host
    assert counters.to_device.bytes == plain.to_device.bytes + latents + counters.from_pinned.bytes
    assert counters.to_host.bytes == plain.to_host.bytes + latents
    assert counters.syncs.total() == plain.syncs.total() + 2


def test_model_offload_moves_each_weight_once_a_request_and_none_back(tiny, without_offload):
    expected, plain = without_offload
    with Omni(tiny["flux"], platform="sim", enable_cpu_offload=True, probes=[spy := Spy()]) as omni:
        for _ in range(2):
            [result], counters = counted(omni.generate, FLUX)
            assert result.images == expected
            assert counters.from_pinned.bytes == num_bytes(*spy.modules.values())
            assert_only_weights_were_added(counters, plain)


def test_group_offload_moves_each_block_once_a_pass_and_none_back(tiny, without_offload):
    expected, plain = without_offload
    with Omni(tiny["flux"], platform="sim", enable_layerwise_offload=True, probes=[spy := Spy()]) as omni:
        blocks = num_bytes(spy.denoiser.transformer_blocks, spy.denoiser.single_transformer_blocks)
        encoder = spy.modules["vae"].encoder
        never_run = num_bytes(encoder.down_blocks, encoder.mid_block)
        prefetched = []
        for _ in range(2):
            [result], counters = counted(omni.generate, FLUX)
            assert result.images == expected
            assert counters.from_pinned.bytes == num_bytes(*spy.modules.values()) - never_run + 2 * blocks
            assert_only_weights_were_added(counters, plain)
            prefetched.append(counters.on_side_stream.bytes)
    assert result.fast_paths["prefetching of blocks"] == result.fast_paths["pinned weights"] == "on"
    second_block = num_bytes(spy.denoiser.single_transformer_blocks)
    assert prefetched[0] == 2 * second_block  # the first pass shows the order
    assert prefetched[1] > 3 * second_block  # and now the VAE's is known too


def test_a_controlnet_stays_on_the_device_beside_its_denoiser(tiny):
    request = ask("sd", 0, 2, control_image=[noise_picture(0)] * 2)
    with Omni(tiny["sd_controlnets"], platform="sim", enable_cpu_offload=True, probes=[spy := Spy()]) as omni:
        _, counters = counted(omni.generate, request)
    assert counters.from_pinned.bytes == num_bytes(*spy.modules.values())


def test_an_idle_engine_moves_nothing_even_after_a_request_that_did_not_fit(tiny):
    class NeverFits(Spy):
        def on_step_input(self, ticket, inputs):
            raise MemoryError

        def finish(self, ticket):
            driver.reset_counters()

    with Omni(tiny["ddpm"], platform="sim", probes=[spy := NeverFits()]) as omni:
        with pytest.raises(DeviceOutOfMemoryError, match="group offload"):
            omni.generate(ask("ddpm", 0, 1))
        wait_until(lambda: all(weight.is_cpu for weight in spy.denoiser.parameters()))
    assert driver.counters().from_pinned.count == 0


def test_a_job_that_has_no_room_beside_a_prefetched_block_goes_without(tiny):
    class NoRoomToPrefetch(Spy):
        def on_step_input(self, ticket, inputs):
            if driver.counters().on_side_stream.count:
                driver.reset_counters()
                raise MemoryError
            return inputs

    request = ask("ddpm", 0, 3)
    with Omni(tiny["ddpm"], platform="sim", enable_layerwise_offload=True, probes=[spy := NoRoomToPrefetch()]) as omni:
        results, _ = counted(omni.generate, request)
    assert len(spy.rows) == 2 + 3  # the second pass was the first to prefetch
    assert_like_stock(tiny["ddpm"], [request], results)


def test_a_vae_that_the_pipeline_upcasts_stays_right(tiny):
    requests = [ask("sd", 0, 1)] * 2
    images = []
    for offload in (False, True):
        with Omni(tiny["sdxl"], platform="sim", dtype="float16", enable_layerwise_offload=offload) as omni:
            images += [omni.generate(request)[0].images for request in requests]
    assert images == [images[0]] * 4


def test_adapters_are_switched_under_offload(tiny, tmp_path):
    pipeline = stock(tiny["sd"])
    path = save_lora(pipeline, tmp_path / "ink.safetensors", 0)
    requests = [ask("sd", 1, 2, lora="ink"), ask("sd", 1, 2)]
    with Omni(tiny["sd"], platform="sim", enable_layerwise_offload=True, lora_modules={"ink": path}) as omni:
        styled, plain = omni.generate(requests)
    assert styled.images != plain.images
    assert_like_stock(pipeline, requests[1:], [plain])
    pipeline.load_lora_weights(path)
    assert_like_stock(pipeline, requests[:1], [styled])


# The tests below offload a small stack of layers, with no engine.


class Stack(nn.Module):
    """Runs its blocks in the order that `order` gives."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
        self.order = [2, 0, 1]
        self.requires_grad_(False)

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.blocks[index](x)
        return x + self.first.bias


class Counting(nn.Module):
    """Changes one buffer in place at each call, and replaces another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.zeros(8))
        self.register_buffer("replaced", torch.zeros(8))

    def forward(self, x):
        self.written += 1
        self.replaced = self.replaced + 2
        return x + self.written + self.replaced


class WritesThroughData(nn.Module):
    """Changes its weights in the ways that torch's own count of writes misses."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8), requires_grad=False)
        self.register_buffer("shift", torch.zeros(8))
        self.norm = nn.BatchNorm1d(8).requires_grad_(False)

    def forward(self, x):
        self.scale.data.mul_(2)
        self.shift.data[:4] += 1
        self.norm(x.detach().round())
        return x * self.scale + self.shift


@pytest.fixture
def sim():
    platform = get_platform("sim")
    platform.activate(resolve_settings({}))
    return platform


def offloaded(model, platform, level=Offload.GROUP):
    offloader = Offloader(
        {"unet": model}, {"unet": 0}, 2**30, RunnerSpec("", resolve_settings({}), platform, family=None)
    )
    offloader.arrange(level, prefetch=True)
    return offloader


def run(model, device="sim"):
    return model(torch.ones(2, 8, device=device)).tolist()


def test_prefetching_follows_the_order_of_the_last_pass(sim):
    model, twin = Stack(), Stack()
    offloader = offloaded(model, sim)
    block = num_bytes(model.blocks[0])
    # The third pass has a new order, so both of its guesses are wrong.
    for order, prefetched, moved in [([2, 0, 1], 0, 3), ([2, 0, 1], 2, 3), ([2, 1, 0], 2, 5), ([2, 1, 0], 2, 3)]:
        model.order = twin.order = order
        output, counters = counted(run, model)
        assert output == run(twin, "cpu")
        assert counters.on_side_stream.bytes == prefetched * block
        assert counters.from_pinned.bytes == moved * block + num_bytes(model.first)
        offloader.evict()


def tie_weights(model):
    model.blocks[0][0].weight = model.blocks[1][2].weight
    model.blocks[2][0].bias = model.first.bias


def share_modules(model):
    model.blocks[0][1] = model.blocks[1][1] = model.blocks[2][0]


def add_changing_buffers(model):
    model.blocks[0].append(Counting())
    model.first = nn.Sequential(model.first, Counting())
    model.first.bias = model.first[0].bias


def write_through_data(model):
    model.blocks[0].append(WritesThroughData())
    prefetched = model.blocks[0][0].bias
    model.blocks[2].register_forward_hook(lambda *_: (prefetched.data.add_(1), None)[1])


def read_through_data(model):
    model.blocks[0][0].register_forward_hook(lambda layer, args, output: output + layer.bias.data)


@pytest.mark.parametrize("level", [Offload.MODEL, Offload.GROUP])
@pytest.mark.parametrize(
    "edit", [tie_weights, share_modules, add_changing_buffers, write_through_data, read_through_data]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_unusual_weights_stay_right(sim, level, edit, mode):
    model, twin = Stack(), Stack()
    edit(model)
    edit(twin)
    offloader = offloaded(model, sim, level)
    for _ in range(3):
        with mode():
            assert run(model) == run(twin, "cpu")
        _, counters = counted(offloader.evict)
        assert counters.to_host.count == 0 or edit in (add_changing_buffers, write_through_data)
    assert len(list(model.parameters())) == len(list(twin.parameters()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_weight_that_wraps_other_tensors_moves_with_them(sim):
    model = Stack()
    layer = model.blocks[0][0]
    layer.packed = nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)), requires_grad=False)
    seen = []
    layer.register_forward_hook(lambda *_: seen.append(layer.packed.a.device.type))
    offloader = offloaded(model, sim)
    run(model)
    run(model)
    _, counters = counted(offloader.evict)
    assert seen == ["sim", "sim"]
    assert layer.packed.a.is_cpu
    assert counters.to_host.count == 0


def test_a_cast_on_the_host_or_on_the_device_is_kept(sim):
    model, twin = Stack(), Stack()
    offloader = offloaded(model, sim)
    run(model)
    for module in (model, twin):  # one block is on the device now, and the others are on the host
        module.bfloat16().float()
    offloader.evict()
    assert run(model) == run(twin, "cpu") != run(Stack(), "cpu")


def test_a_weight_that_changes_while_it_is_prefetched_is_copied_again(sim):
    model, twin = Stack(), Stack()
    offloaded(model, sim)
    for module in (model, twin):
        layer = module.blocks[0][0]
        module.blocks[2].register_forward_hook(lambda *_, bias=layer.bias: setattr(bias, "data", bias + 1))
    for _ in range(2):
        assert run(model) == run(twin, "cpu")


def test_a_pass_that_fails_midway_leaves_nothing_on_the_device(sim):
    model = Stack()
    gc.collect()
    before = driver.memory_allocated(0)
    offloader = offloaded(model, sim)
    expected = run(model)
    with model.blocks[0][0].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(model)
    _, counters = counted(offloader.evict)
    assert counters.to_host.count == 0
    assert driver.memory_allocated(0) == before

    driver.configure(before + num_bytes(model.first) + num_bytes(model.blocks[0]) - 1, None)  # a block cannot load
    with pytest.raises(RuntimeError, match="SIM-E100"):
        run(model)
    assert all(is_pinned(weight) for weight in model.blocks.parameters())

    driver.configure(before + num_bytes(model.first) + 2 * num_bytes(model.blocks[0]) - 1, None)  # nor a second
    assert run(model) == expected


def test_a_model_on_the_device_is_copied_back_once_and_never_again(sim):
    model = Stack().to("sim")
    offloader = offloaded(model, sim, Offload.NONE)
    expected = run(model)
    copied_back = []
    for level in (Offload.MODEL, Offload.NONE, Offload.GROUP, Offload.MODEL, Offload.NONE, Offload.MODEL):
        _, counters = counted(offloader.arrange, level, True)
        copied_back.append(counters.to_host.bytes)
        assert run(model) == expected
    assert copied_back == [num_bytes(model), 0, 0, 0, 0, 0]


def test_weights_that_a_platform_replaces_when_it_tunes_stay_right(sim):
    def replace_weight(model, scale):
        model.first.weight = nn.Parameter(model.first.weight * scale, requires_grad=False)
        model.is_tuned = scale == 2

    model = Stack()
    model.is_tuned = False
    kernels = sim.kernels()
    kernels.tune = lambda module: replace_weight(module, 2)
    kernels.untune = lambda module: module.is_tuned and replace_weight(module, 0.5)
    sim.kernels = lambda: kernels
    offloader = offloaded(model, sim)
    untuned = weakref.ref(model.first.weight)
    offloader.arrange(Offload.NONE, prefetch=True)
    assert untuned() is None
    offloader.arrange(Offload.GROUP, prefetch=True)
    assert run(model) == run(Stack(), "cpu")


class NeverWaits(SimSideStream):
    def start_copy(self, tensors):
        return lambda: [self._allocate(tensor) for tensor in tensors]


def test_a_side_stream_that_copies_wrongly_is_not_used_and_the_log_says_so(sim, caplog):
    sim.side_stream = NeverWaits
    model = Stack()
    offloader = offloaded(model, sim)
    assert "'prefetching of blocks' is off" in caplog.text
    assert "differs from a plain copy" in caplog.text
    assert not offloader.is_prefetching
    for _ in range(2):
        assert run(model) == run(Stack(), "cpu")


def test_a_platform_with_no_pinned_memory_and_no_stream_offloads_without_a_warning(sim, caplog):
    sim.pin = lambda tensor: tensor
    sim.side_stream = lambda index: None
    model = Stack()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    offloader = offloaded(model, sim)
    for _ in range(2):
        assert run(model) == run(Stack(), "cpu")
    offloader.evict()
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def awkward_weights():
    """Pinned one by one, each would be rounded up to 1.8 times its size."""
    return [torch.randn(96, 96).T.clone() for _ in range(60)]


@pytest.mark.parametrize(("limit", "least", "most"), [(1.15, 60, 60), (1.122, 1, 59), (1.0, 0, 0)])
def test_pinning_wastes_little_and_keeps_within_its_limit(sim, monkeypatch, limit, least, most):
    monkeypatch.setattr(pinning, "_SLAB_BYTES", 2**18)  # which is 0.12 of the weights
    weights = awkward_weights()
    expected = [weight.clone() for weight in weights]
    old_memory = [weakref.ref(weight.untyped_storage()) for weight in weights]
    limit = int(limit * sum(weight.nbytes for weight in weights))
    pinning.pin_weights(weights, sim, limit)

    torch.testing.assert_close(weights, expected, rtol=0, atol=0, check_stride=True)
    pinned = [weight for weight in weights if is_pinned(weight)]
    assert least <= len(pinned) <= most
    assert [memory() is None for memory in old_memory] == [is_pinned(weight) for weight in weights]
    slabs = {weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in pinned}
    assert all(size.bit_count() == 1 for size in slabs.values())
    if pinned:
        assert sum(slabs.values()) + (60 - len(pinned)) * weights[0].nbytes <= limit


def test_a_refusal_to_pin_is_a_warning(sim, caplog):
    def refuse(tensor):
        raise RuntimeError("cannot lock memory")

    sim.pin = refuse
    model = Stack()
    offloaded(model, sim)
    assert "cannot lock memory" in caplog.text
    assert run(model) == run(Stack(), "cpu")
