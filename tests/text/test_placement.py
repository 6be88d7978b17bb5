"""Weights go straight to the device if they fit, and are refused before they are read if they do not."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from omni_core import DeviceOutOfMemoryError, Memory, ModelTransform, Omni, RunnerSpec
from omni_core.sdk import format_bytes, resolve_settings
from omni_transformers.cache.size import cache_memory_bytes, cache_size
from omni_transformers.model.loading import build_skeleton
from omni_transformers.model.placement import require_fit, weight_bytes
from omni_transformers.tensor_parallel.loading import rank_class

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
)
QWEN_8B = transformers.Qwen3Config(
    vocab_size=151936,
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=40960,
)
LLAMA_70B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=131072,
)
ADVICE = "use dtype='bfloat16', or pipeline_parallel_size=2, or a device with more memory"


def spec_for(dtype, free_bytes, stage=(0, 1), ranks=1):
    """The spec of a worker whose device has so much free memory, and can do nothing else."""
    platform = SimpleNamespace(name="device", is_host=False, memory=lambda index: Memory(free_bytes, free_bytes))
    settings = resolve_settings({"dtype": dtype, "tensor_parallel_size": ranks})
    return RunnerSpec("the model", settings, platform, stage=stage, family=None)


def kv_bytes_per_token(skeleton):
    projections = [module for name, module in skeleton.named_modules() if name.endswith(("k_proj", "v_proj"))]
    return sum(len(projection.weight) * projection.weight.itemsize for projection in projections)


def placement(skeleton, dtype, free_bytes):
    size = weight_bytes(skeleton)
    try:
        require_fit(size, spec_for(dtype, free_bytes), skeleton.config.num_hidden_layers)
    except DeviceOutOfMemoryError as error:
        refusal = str(error)
    else:
        spec = spec_for(dtype, free_bytes - size)
        memory = cache_memory_bytes(spec, run_largest_step=None)
        tokens = cache_size(spec, skeleton.config, memory, {None: kv_bytes_per_token(skeleton)}).tokens
        return f"one device; the KV cache holds {tokens:,} tokens"
    assert refusal.endswith(ADVICE)
    return "refused; use bfloat16, or 2 stages"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "config", "num_parameters"),
    [("Llama 3.1 8B", LLAMA_8B, 8_030_261_248), ("Qwen3 8B", QWEN_8B, 8_190_735_360)],
    ids=["llama", "qwen"],
)
def test_the_docs_have_the_placements_of_real_sizes(name, config, num_parameters, dtype):
    skeleton = build_skeleton(transformers.AutoModelForCausalLM, config, resolve_settings({"dtype": dtype}))
    assert all(weight.is_meta for weight in skeleton.parameters())
    assert skeleton.num_parameters() == num_parameters
    placements = [placement(skeleton, dtype, gigabytes * 10**9) for gigabytes in (80, 32)]
    row = " | ".join([name, dtype, format_bytes(weight_bytes(skeleton)), *placements])
    assert f"| {row} |" in (Path(__file__).parents[2] / "docs/text.md").read_text()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_docs_have_the_placements_of_a_70b_model(ranks):
    spec = spec_for("bfloat16", 0, ranks=ranks)
    assert build_skeleton(transformers.LlamaForCausalLM, LLAMA_70B, spec.settings).num_parameters() == 70_553_706_496
    share = build_skeleton(rank_class(transformers.LlamaForCausalLM, spec, False), LLAMA_70B, spec.settings)
    cells = ["Llama 3.1 70B", str(ranks), format_bytes(weight_bytes(share))]
    for free_bytes in (80 * 10**9, 32 * 10**9):
        try:
            require_fit(weight_bytes(share), spec_for("bfloat16", free_bytes, ranks=ranks), 80)
        except DeviceOutOfMemoryError as error:
            cells.append(f"refused; {str(error).partition('; ')[2].partition(',')[0]}")
            continue
        spec = spec_for("bfloat16", free_bytes - weight_bytes(share), ranks=ranks)
        size = cache_size(spec, LLAMA_70B, cache_memory_bytes(spec, None), {None: kv_bytes_per_token(share)})
        cells.append(f"the KV cache holds {size.tokens:,} tokens")
    assert f"| {' | '.join(cells)} |" in (Path(__file__).parents[2] / "docs/scaling.md").read_text()


@pytest.mark.parametrize(
    ("dtype", "gigabytes", "stage", "max_stages", "advice"),
    [
        ("bfloat16", 60, (0, 1), 48, "pipeline_parallel_size=3, or a device"),
        ("float32", 120, (0, 1), 48, "dtype='bfloat16' with pipeline_parallel_size=3, or pipeline_parallel_size=5, or"),
        ("bfloat16", 40, (1, 2), 48, "pipeline_parallel_size=4, or a device"),
        ("float32", 40, (0, 1), 1, "dtype='bfloat16', or a device"),
        ("bfloat16", 40, (0, 1), 1, "a device with more memory"),
    ],
)
def test_the_advice(dtype, gigabytes, stage, max_stages, advice):
    with pytest.raises(DeviceOutOfMemoryError, match=f"has 32.0 GB free; use {advice}"):
        require_fit(gigabytes * 10**9, spec_for(dtype, 32 * 10**9, stage), max_stages)


def room_on_sim(num_bytes):
    """Settings that leave so many bytes free on the simulated device, besides what other tests may have left there."""
    import omni_sim.backend  # noqa: F401

    gc.collect()
    free, total = torch.sim.mem_get_info(0)
    return {"platform": "sim", "sim_memory": total - free + num_bytes}


def test_weights_that_do_not_fit_are_not_even_downloaded(hub, llama):
    hub.publish("some/model", llama)
    with pytest.raises(DeviceOutOfMemoryError, match=f"take 576.8 kB in float32.*{ADVICE}") as refusal:
        Omni("some/model", **room_on_sim(500_000))
    assert refusal.value.requested_bytes > refusal.value.free_bytes
    assert "model.safetensors" not in hub.downloaded()
    with Omni("some/model", dtype="bfloat16", **room_on_sim(500_000)) as omni:
        assert omni.chat("a", max_tokens=1)[0].token_ids


class Halve(ModelTransform):
    name = "halve"

    def apply(self, component, module):
        assert all(weight.is_cpu for weight in module.parameters())
        module.bfloat16()


def test_a_transform_can_make_the_weights_fit(bert):
    Omni(bert, transforms=[Halve()], **room_on_sim(500_000)).close()
    with pytest.raises(DeviceOutOfMemoryError, match="the weights of"):
        Omni(bert, transforms=[Halve()], **room_on_sim(200_000))


def test_the_host_holds_one_tensor_at_a_time(resave, tmp_path, monkeypatch):
    resave(tmp_path, torch.bfloat16)
    on_host = weakref.WeakSet()
    moves = []
    move = torch.Tensor.to

    def note_and_move(tensor, *args, **kwargs):
        moved = move(tensor, *args, **kwargs)
        if tensor.is_cpu and tensor.dtype == torch.bfloat16:
            on_host.add(tensor.untyped_storage())
            is_mapped = str(tmp_path) in Path("/proc/self/maps").read_text()
            moves.append((moved.device.type, moved.dtype, len(on_host), is_mapped))
        return moved

    monkeypatch.setattr(torch.Tensor, "to", note_and_move)
    Omni(tmp_path, platform="sim", dtype="float32").close()
    assert moves == [("sim", torch.float32, 1, False)] * 30
