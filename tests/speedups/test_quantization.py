"""A quantised model gives what the stock library gives with the same rounded weights, on every kernel and platform."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from omni_core import Omni, SetupError
from omni_core.kernels import float8, quantized_weight
from omni_core.sdk import QuantizedFormat, QuantizedWeight, stored_bytes
from omni_cpu.kernels import quantized
from omni_sim import backend
from omni_speedups.rounding import quantize
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import OpenEngine
from support.pictures import Spy, ask, grey_levels, stock, stock_picture
from support.pipelines import save_lora
from support.texts import Stock, Tally

FORMATS = [QuantizedFormat(8), QuantizedFormat(4), QuantizedFormat(8, rounds_inputs=True)]
REPLY = {"max_tokens": 10, "temperature": 0, "ignore_eos": True}


def rounded_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, QuantizedWeight)}


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_code_is_within_half_a_step_of_its_value(format):
    weight = torch.randn(40, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 40)[:, None]
    weight[3] = 0
    rounded = quantize(weight, format)
    steps = rounded.scales[..., :1].float().expand(-1, -1, 96 // rounded.scales.shape[1]).flatten(1)
    assert ((rounded.dequantize() - weight).abs() <= 0.51 * steps).float().mean() > 0.99
    assert ((rounded.dequantize() - weight).norm() / weight.norm()) < 1.6 / 2**format.bits * 1.5
    assert stored_bytes(rounded) <= weight.nbytes * (format.bits + 1) / 32


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 32), (70, 416)])
def test_the_cpus_kernels_give_the_portable_result_whatever_the_other_rows(format, outputs, inputs):
    torch.manual_seed(0)
    weight = quantize(torch.randn(outputs, inputs), format)
    packed = quantized.pack(weight)
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    assert packed is not weight
    x, bias = torch.randn(103, inputs), torch.randn(outputs)
    x[5] = 7  # a row with no range
    together = packed.linear(x, bias)
    expected = weight.linear(x, bias)
    assert (together - expected).norm() < (2e-6 if format.rounds_inputs else 3e-5) * expected.norm()
    rounded = packed.round_inputs(x)  # which is what parity holds the kernel to
    torch.testing.assert_close(packed.linear(rounded, bias), weight.linear(rounded, bias), rtol=0, atol=3e-4)
    with QuantizedWeight.without_input_rounding():
        torch.testing.assert_close(packed.linear(x, bias), weight.linear(x, bias), rtol=0, atol=3e-4)
    assert torch.equal(packed.linear(x[[5, 102]], bias), together[[5, 102]])
    lone_tolerance = 0 if format.rounds_inputs else 2e-4  # rounded inputs would magnify any difference
    torch.testing.assert_close(packed.linear(x[97], bias), together[97], rtol=0, atol=lone_tolerance)
    assert torch.equal(packed.dequantize(), weight.dequantize())
    assert torch.equal(packed.rows(torch.tensor([[63, 0]]))[0], weight.dequantize()[[63, 0]])
    x[9, 3] = torch.nan
    assert packed.linear(x, bias).isnan().any(1).nonzero().tolist() == [[9]]


def test_float8_in_plain_ops_is_torchs():
    codes = torch.arange(-128, 128).to(torch.int8)
    values = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(float8.values_of(codes)[values.isfinite()], values[values.isfinite()])
    steps = values[values.isfinite()].sort().values
    ties = (steps[1:] + steps[:-1]) / 2
    x = torch.cat([steps, ties, ties * 1.001, ties * 0.999])
    assert torch.equal(float8.nearest(x), x.to(torch.float8_e4m3fn).float())


def test_a_product_in_fp8_is_that_of_float8_values_and_expands_a_few_outputs_at_a_time(monkeypatch):
    monkeypatch.setattr(quantized_weight, "_SMALLEST_PART", 640)
    torch.manual_seed(0)
    dense, x, bias = torch.randn(25, 64), torch.randn(2, 3, 64) * torch.logspace(-3, 3, 3)[:, None], torch.randn(25)
    weight = quantize(dense, QuantizedFormat(8, rounds_inputs=True, is_float=True))
    scale = x.abs().amax(-1, keepdim=True) / 448
    stored = weight.codes.view(torch.float8_e4m3fn).float() * weight.scales[:, :, 0]
    expected = (x / scale).to(torch.float8_e4m3fn).float() * scale @ stored.T + bias
    torch.testing.assert_close(weight.linear(x, bias), expected, rtol=1e-4, atol=1e-5)
    assert 0.01 < (stored - dense).norm() / dense.norm() < 0.04


def test_fp8_gives_one_result_on_any_device_and_says_that_it_saves_only_memory(llama, tiny, caplog):
    results = []
    for platform in ("cpu", "sim"):
        with Omni(llama, platform=platform, quantization="fp8", max_num_seqs=2) as omni:
            results += omni.chat("Hello", **REPLY)
        with Omni(tiny["flux"], platform=platform, quantization="fp8") as omni:
            results += omni.generate(ask("flux", 1))
    assert results[0].token_ids == results[2].token_ids
    assert set(results[2].fast_paths.values()) == {"on"}
    assert "merged linear layers" in results[2].fast_paths
    assert grey_levels(results[1].images[0], results[3].images[0]) <= 1
    assert 1 < grey_levels(results[1].images[0], stock_picture(stock(tiny["flux"]), ask("flux", 1))) < 60
    assert caplog.text.count("quantization=fp8 saves only memory") == (2 if shutil.which("cc") else 4)
    Omni(llama, platform="cpu", quantization="int8").close()
    assert "int8 saves only memory" not in caplog.text or not shutil.which("cc")


@pytest.mark.parametrize(
    ("kind", "level", "changes"),
    [
        ("llama", "int8", {"tie_word_embeddings": True}),
        ("llama", "int4", {}),
        ("gpt2", "int8", {"head_dim": None}),
        ("qwen3_moe", "int8", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_a_language_model_gives_stocks_tokens_for_its_rounded_weights(kind, level, changes, load, tmp_path):
    folder = save_language_model(kind, tmp_path, **changes)
    tally = Tally()
    tally.needs_every_pass = lambda: False
    results = load(folder, tally, quantization=level, max_num_seqs=2).chat(["Hello", "Why is that?"], **REPLY)
    oracle = Stock(folder)
    loaded = dict(tally.model.named_parameters())
    for name, weight in oracle.model.named_parameters():
        if isinstance(loaded[name], QuantizedWeight):
            values = loaded[name].dequantize().cpu()
            weight.data = values.T if ".h." in name else values
    assert [result.token_ids for result in results] == [
        oracle.tokens(text, 10, eos_token_id=-1) for text in ("Hello", "Why is that?")
    ]
    assert sum(loaded[name].numel() for name in rounded_names(tally.model)) > 0.85 * oracle.model.num_parameters()
    assert [(each.name, each.description, each.lossy) for each in results[0].transforms] == [
        ("quantization", level, True)
    ]
    assert results[0].fast_paths["packed batches"] == "on"


def test_two_stages_give_the_logprobs_of_one(tmp_path):
    folder = save_language_model("llama", tmp_path, tie_word_embeddings=True)
    logprobs = []
    for stages in (1, 2):
        with OpenEngine(folder, stages, platform="cpu", quantization="int4") as opened:
            [name] = opened.engine.add("Hello", logprobs=True, **REPLY)
            logprobs.append([entry.logprob for entry in drain(opened.engine)[name].logprobs])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-5)


def test_a_vector_is_close_to_stocks_and_does_not_depend_on_its_neighbours(bert, load):
    texts = ["a cat", "!" * 90, "two more words"]
    omni = load(bert, quantization="int8")
    vectors = np.stack([result.embedding for result in omni.embed(texts)])
    expected = SentenceTransformer(str(bert), device="cpu").encode(texts)
    errors = np.linalg.norm(vectors - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 1e-3 < errors.min() <= errors.max() < 0.1
    [alone] = omni.embed(texts[0])
    np.testing.assert_allclose(alone.embedding, vectors[0], atol=1e-5)
    assert set(alone.fast_paths.values()) == {"on"}


def test_patterns_exempt_modules(llama):
    tally = Tally()
    Omni(llama, probes=[tally], quantization="int8", quantization_exempt="lm_head, layers.1,*_attn.[kq]_proj").close()
    names = rounded_names(tally.model)
    assert "model.layers.0.self_attn.v_proj.weight" in names
    assert len(names) == 1 + 2 * 5  # the embedding, and five layers of two blocks


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization": "int8", "quantization_exempt": "lm_head,layer.1"}, "has layer.1, which matches no module"),
        ({"quantization_exempt": "lm_head"}, "needs quantization"),
        ({"quantization": "fp4"}, "'fp8', 'int8' or 'int4'"),
        ({"step_cache": "first_block"}, "cannot use step_cache"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, cause, llama):
    with pytest.raises(SetupError, match=cause):
        Omni(llama, platform="cpu", **settings)


@pytest.mark.parametrize(
    "settings",
    [{"platform": "cpu"}, {"platform": "sim"}, {"platform": "sim", "enable_layerwise_offload": True}],
    ids=["cpu", "sim", "offloaded"],
)
def test_a_denoiser_gives_stocks_picture_for_its_rounded_weights_with_a_lora(settings, tiny, tmp_path):
    oracle = stock(tiny["flux"])
    lora = save_lora(oracle, tmp_path / "lora.safetensors", seed=1, components=["transformer"])
    spy = Spy()
    with Omni(tiny["flux"], probes=[spy], quantization="int4", lora_modules={"x": lora}, **settings) as omni:
        plain, adapted = omni.generate([ask("flux", 1), ask("flux", 1, lora="x")])
    unrounded = stock_picture(oracle, ask("flux", 1))
    for component, module in spy.modules.items():
        for name in rounded_names(module):
            weight = oracle.components[component].get_parameter(name.replace(".base_layer", ""))
            weight.data = module.get_parameter(name).dequantize().cpu()
    assert grey_levels(plain.images[0], stock_picture(oracle, ask("flux", 1))) <= 1
    assert grey_levels(plain.images[0], unrounded) > 1
    oracle.load_lora_weights(lora)
    assert grey_levels(adapted.images[0], stock_picture(oracle, ask("flux", 1))) <= 1
    assert rounded_names(spy.modules["vae"]) == set()
    assert '"transforms": ["int4"]' in plain.images[0].info["omni"]


def test_pictures_in_int8_are_the_same_alone_and_together(tiny, load):
    omni = load(tiny["flux"], quantization="int8")
    requests = [ask("flux", seed, prompt=prompt) for seed, prompt in enumerate(["a cat", "a dog", "a hat"])]
    for result, request in zip(omni.generate(requests), requests, strict=True):
        assert grey_levels(result.images[0], omni.generate(request)[0].images[0]) <= 1


def test_a_model_loads_onto_a_device_that_could_not_hold_it_whole(tmp_path):
    folder = save_language_model("llama", tmp_path, hidden_size=512, intermediate_size=2048)
    size = transformers.AutoModelForCausalLM.from_pretrained(folder).get_memory_footprint()
    room = backend.driver.memory_allocated(0) + int(0.7 * size)
    with Omni(
        folder, platform="sim", sim_memory=room, kv_cache_memory_bytes="1MB", quantization="int4", max_num_seqs=1
    ) as omni:
        assert omni.chat("Hi", **REPLY)[0].finish_reason == "length"
