"""Where the weights go is decided from their sizes, before any is read."""

import gc
import logging
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

from omni_core import Memory, ModelTransform, Omni, RunnerSpec, SetupError, get_platform
from omni_core.sdk import format_bytes, resolve_settings, share_sizes
from omni_cpu.platform import CpuPlatform
from omni_diffusers.memory.placement import ComponentSize, Machine, Offload, plan_placement, total_bytes
from omni_diffusers.memory.planning import inspect_machine, measure_loaded, measure_skeleton
from omni_diffusers.model.components import modules_of
from omni_diffusers.run import loaded_pipeline
from omni_sim.backend import driver
from support.pictures import Spy, ask, assert_like_stock, stock, without_weights

GB = 10**9
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}


def flux():
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    return {
        "transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True),
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
        "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**T5_XXL)),
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
    }


def qwen_image():
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "vae": diffusers.AutoencoderKLQwenImage(),
    }


def wan():
    return {
        "transformer": diffusers.WanTransformer3DModel(),
        "transformer_2": diffusers.WanTransformer3DModel(),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**T5_XXL, vocab_size=256384)),
        "vae": diffusers.AutoencoderKLWan(),
    }


# Each model's builder, and the numbers of parameters in its published checkpoint.
REAL_MODELS = {
    "FLUX.1-dev": (flux, [11_901_408_320, 123_060_480, 4_762_310_656, 83_819_683]),
    "Qwen-Image": (qwen_image, [20_430_401_088, 8_292_166_656, 126_892_531]),
    "Wan2.2-A14B": (wan, [14_288_491_584, 14_288_491_584, 5_680_910_336, 126_892_531]),
}


def machine(names, device, host=1000 * GB, replicas=1, **indexes):
    """An idle machine, as the first of its replicas sees it."""
    own, *others = ({name: indexes.get(name, replica) for name in names} for replica in range(replicas))
    return Machine(own, dict.fromkeys(own.values(), Memory(device, device)), Memory(host, host), others)


@pytest.mark.parametrize("name", REAL_MODELS)
def test_the_docs_have_the_placement_of_each_real_model(name):
    build, published_counts = REAL_MODELS[name]
    with torch.device("meta"):
        components = build()
    rows = []
    for dtype in ("bfloat16", "float32"):
        sizes = {part: measure_skeleton(module, getattr(torch, dtype)) for part, module in components.items()}
        cells = [
            name,
            dtype,
            format_bytes(total_bytes(sizes)),
            format_bytes(max(each.total for each in sizes.values())),
        ]
        for memory in (80 * GB, 32 * GB):
            cells.append(plan_placement(sizes, machine(sizes, memory), Offload.NONE, dtype).offload.describe())
        rows.append(f"| {' | '.join(cells)} |")

    assert [sum(weight.numel() for weight in part.parameters()) for part in components.values()] == published_counts
    docs = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert rows == [line for line in docs.splitlines() if line.startswith((f"| {name} | bfloat", f"| {name} | float"))]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_docs_have_the_placement_of_wan_on_several_devices(ranks):
    with torch.device("meta"):
        sizes = {part: measure_skeleton(module, torch.bfloat16) for part, module in wan().items()}
    cells = ["Wan2.2-A14B", str(ranks), format_bytes(total_bytes(sizes)), f"{share_sizes(21 * 45 * 80, ranks)[0]:,}"]
    for memory in (80 * GB, 32 * GB):
        placement = plan_placement(sizes, machine(sizes, memory, replicas=ranks), Offload.NONE, "bfloat16")
        cells.append(placement.offload.describe())
    cells[-1] += f"; the host holds {format_bytes(ranks * total_bytes(sizes))}"
    assert f"| {' | '.join(cells)} |" in (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_skeleton_has_the_sizes_of_the_loaded_model(tiny, dtype):
    """Wan has tied embeddings, and layers that stay in float32."""
    skeleton = modules_of(without_weights(tiny["wan"]))
    for name, module in modules_of(stock(tiny["wan"], dtype=dtype)).items():
        assert measure_skeleton(skeleton[name], dtype) == measure_loaded(module), name


SIZES = {"text_encoder": ComponentSize(30, 10, 2), "unet": ComponentSize(60, 6, 9)}


@pytest.mark.parametrize(
    ("device", "at_least", "expected", "can_prefetch"),
    [
        (100, Offload.NONE, Offload.NONE, True),
        (100, Offload.MODEL, Offload.MODEL, True),
        (99, Offload.NONE, Offload.MODEL, True),  # the weights fit, but not the reserve
        (66, Offload.NONE, Offload.GROUP, True),
        (26, Offload.NONE, Offload.GROUP, False),
        (15, Offload.NONE, Offload.GROUP, False),  # only what can never work is refused
    ],
)
def test_the_least_offload_that_leaves_the_reserve_is_chosen(device, at_least, expected, can_prefetch):
    placement = plan_placement(SIZES, machine(SIZES, device), at_least, "float32")
    assert (placement.offload, placement.can_prefetch) == (expected, can_prefetch)


def test_a_controlnet_counts_together_with_its_denoiser():
    sizes = SIZES | {"controlnet": ComponentSize(20, 2, 2)}
    assert plan_placement(sizes, machine(sizes, 89), Offload.NONE, "float32").offload is Offload.MODEL
    assert plan_placement(sizes, machine(sizes, 88), Offload.NONE, "float32").offload is Offload.GROUP


def test_a_small_host_keeps_weights_that_just_fit_on_the_device():
    placement = plan_placement(SIZES, machine(SIZES, 95, host=89), Offload.NONE, "float32")
    assert (placement.offload, placement.can_offload) == (Offload.NONE, False)


def test_a_device_that_replicas_share_counts_the_components_of_all():
    def offload(**layout):
        return plan_placement(SIZES, machine(SIZES, 100, **layout), Offload.NONE, "float32").offload

    assert offload(replicas=3, text_encoder=3) is Offload.NONE
    assert offload(replicas=4, text_encoder=4) is Offload.GROUP
    assert offload(replicas=2, text_encoder=1) is Offload.MODEL  # that is the second replica's own device


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 14}, "group offload needs 15 bytes .* has 14 bytes. What would help: dtype='bfloat16', a device"),
        ({"device": 70, "host": 89}, "with model offload, the host must hold 90 bytes .* more host memory$"),
        ({"device": 70, "host": 179, "replicas": 2}, "for each of 2 workers.* a smaller data_parallel_size"),
        ({"device": 26, "replicas": 2, "text_encoder": 1}, "device 1.* makes 2 replicas share.* component_devices"),
    ],
)
def test_refusals_say_what_would_help(options, message):
    with pytest.raises(SetupError, match=message):
        plan_placement(SIZES, machine(SIZES, **options), Offload.NONE, "float32")


def worker_spec(platform, device_index, **given):
    settings = resolve_settings(given)
    platform.activate(settings)
    return RunnerSpec("", settings, platform, device_index, family=None)


def test_a_worker_knows_the_devices_of_the_other_replicas():
    settings = {"distributed_executor_backend": "process", "data_parallel_size": 2, "component_devices": "vae=1"}
    found = inspect_machine(["unet", "vae"], worker_spec(get_platform("sim"), 1, **settings))
    assert found.layout == {"unet": 1, "vae": 1}
    assert found.other_layouts == [{"unet": 0, "vae": 1}]


@pytest.mark.slow
def test_replicas_can_share_the_device_of_a_component(tiny):
    requests = [ask("sd", seed, 1) for seed in range(2)]
    settings = {"distributed_executor_backend": "process", "data_parallel_size": 2, "component_devices": "vae=1"}
    with Omni(tiny["sd"], platform="sim", **settings) as omni:
        assert_like_stock(tiny["sd"], requests, omni.generate(requests))


def test_under_ray_a_device_that_the_worker_cannot_see_is_refused_with_the_reason():
    platform = get_platform("sim")
    platform.discover = lambda: ["the one that Ray has made visible"]
    spec = worker_spec(platform, 0, distributed_executor_backend="ray", component_devices="vae=1")
    with pytest.raises(SetupError, match=r"from 0 to 0, because a worker under Ray sees only .*='process'"):
        inspect_machine(["unet", "vae"], spec)


@pytest.fixture
def loads(monkeypatch):
    """The `devices` of each call that reads weights."""
    calls = []
    load_pipeline = loaded_pipeline.load_pipeline

    def noting(*arguments, devices=None):
        calls.append(devices)
        return load_pipeline(*arguments, devices=devices)

    monkeypatch.setattr(loaded_pipeline, "load_pipeline", noting)
    return calls


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"platform": "sim", "sim_memory": 1000}, "even group offload needs"),
        ({"platform": "sim", "enable_cpu_offload": True}, "with model offload, the host must hold"),
        ({"platform": "cpu"}, "the host must hold"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_no_weights_read(tiny, loads, monkeypatch, settings, cause):
    monkeypatch.setattr(CpuPlatform, "memory", lambda self, index: Memory(1000, 1000))
    with pytest.raises(SetupError, match=cause):
        Omni(tiny["ddpm"], **settings)
    assert loads == []


def test_weights_that_fit_load_onto_the_device_and_others_never_touch_it(tiny, loads, caplog):
    caplog.set_level(logging.INFO, "omni_core")
    with Omni(tiny["ddpm"], platform="sim", probes=[spy := Spy()]):
        weights = measure_loaded(spy.denoiser).total
    assert f"placement: all on the device, for {format_bytes(weights)} of weights (unet" in caplog.text

    driver.reset_counters()
    Omni(tiny["ddpm"], platform="sim", sim_memory=weights).close()
    assert "placement: group offload" in caplog.text
    assert driver.counters().to_host.bytes < 100
    assert loads == [{"unet": torch.device("sim", 0)}, None]


def test_a_device_that_fills_up_after_the_plan_still_gets_offload(tiny, loads, monkeypatch, caplog):
    from omni_sim.backend import driver

    gc.collect()
    free, total = driver.mem_get_info(0)  # other tests may have left tensors there
    monkeypatch.setattr(type(get_platform("sim")), "memory", lambda self, index: Memory(GB, GB))
    weights = measure_loaded(stock(tiny["sd"]).unet).total
    request = ask("sd", 0, 1)
    with Omni(tiny["sd"], platform="sim", sim_memory=total - free + weights) as omni:
        results = omni.generate(request)
    assert_like_stock(tiny["sd"], [request], results)
    assert len(loads) == 2
    assert results[0].fast_paths["loading onto the device"].startswith("off: the device filled up")
    assert "did not fit on the device after all" in caplog.text


def test_a_transformed_model_is_measured_after_the_transform(tiny, caplog):
    class Shrink(ModelTransform):
        name = "shrink"

        def apply(self, component, module):
            del module.down_blocks, module.mid_block, module.up_blocks

    caplog.set_level(logging.INFO, "omni_core")
    weights = measure_loaded(stock(tiny["ddpm"]).unet).total
    Omni(tiny["ddpm"], platform="sim", sim_memory=weights, transforms=[Shrink()]).close()
    assert "placement: all on the device" in caplog.text
