"""A text model that is stored quantised has the values that its format defines, and stays about as small."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core import Omni, SetupError
from omni_core.sdk import QuantizedWeight, stored_bytes
from omni_transformers.tiny import save_language_model
from support.gguf_file import save_gguf
from support.helpers import drain, python
from support.paged import OpenEngine
from support.texts import Stock, Tally, edit_json

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
PROMPTS = [[5, 9, 30, 41, 7], [8]]
LIBRARY = Path(sys.prefix, "compressed-tensors")  # `make test` puts it there


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_language_model("llama", tmp_path_factory.mktemp("dense"), **WIDE)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return save_language_model("qwen3_moe", tmp_path_factory.mktemp("sparse"), **WIDE | EXPERTS)


def check_replies(omni, stock):
    results = omni.chat(
        [{"prompt": each} for each in PROMPTS], max_tokens=4, temperature=0, ignore_eos=True, logprobs=1
    )
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = stock(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).amax(-1).tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-3)
    return results[0]


def check(stored, stock, caplog, is_expanded=False, file_bytes=None, **settings):
    """Compare the weights, the replies and the memory of a checkpoint with those of the stock model."""
    probe = Tally()
    with Omni(stored, probes=[probe], max_num_seqs=2, **{"platform": "cpu", **settings}) as omni:
        check_replies(omni, stock)
    weights = dict(probe.model.named_parameters())
    for name, expected in stock.named_parameters():
        weight = weights[name].dequantize() if isinstance(weights[name], QuantizedWeight) else weights[name]
        is_flipped = weight.dim() == 3 and stock.config.model_type == "gpt_oss" and not is_expanded
        torch.testing.assert_close(
            (weight.mT if is_flipped else weight).cpu().clone(), expected.data, rtol=1e-6, atol=1e-7
        )
    file_bytes = file_bytes or (stored / "model.safetensors").stat().st_size
    assert (sum(map(stored_bytes, weights.values())) > 1.2 * file_bytes) == is_expanded
    assert ("and is expanded to" in caplog.text) == is_expanded


def words_of(fields, bits):
    """Pack the last axis into int32, with the first field in the lowest bits."""
    words = (fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return words.to(torch.int32).contiguous()


def random_integers(shape, bits, size, is_symmetric):
    codes = torch.randint(2**bits, shape)
    grid = (shape[0], shape[1] // size)
    zeros = (
        torch.full(grid, 2 ** (bits - 1)) if is_symmetric else torch.randint(1, 2**bits, grid) // 4 + 3 * 2**bits // 8
    )
    return codes, zeros, ((torch.rand(grid) + 1) * 0.2 / 2**bits).half()


def awq(shape, options):
    codes, zeros, scales = random_integers(shape, 4, 128, is_symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    qweight, qzeros = (words_of(each.T.unflatten(1, (-1, 8))[..., order].flatten(1), 4) for each in (codes, zeros))
    values = (codes - zeros.repeat_interleave(128, 1)) * scales.float().repeat_interleave(128, 1)
    return values, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def gptq(shape, options):
    bits, size = options["bits"], shape[1] if options["group_size"] == -1 else options["group_size"]
    codes, zeros, scales = random_integers(shape, bits, size, options["sym"])
    groups = (torch.randperm(shape[1]) if options.get("desc_act") else torch.arange(shape[1])) // size
    stored_zeros = zeros if options.get("checkpoint_format") == "gptq_v2" else zeros - 1
    tensors = {"qweight": words_of(codes, bits).T, "qzeros": words_of(stored_zeros.T, bits), "scales": scales.T}
    return (codes - zeros[:, groups]) * scales[:, groups].float(), tensors | {"g_idx": groups.int()}


def fp8(shape, options):
    height, width = options["weight_block_size"] or shape
    codes = (torch.randn(shape) ** 3 * 8).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-shape[0] // height), -(-shape[1] // width)) + 1) / 400
    values = codes.float() * scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]
    if options["weight_block_size"] is None:
        return values, {"weight": codes, "weight_scale_inv": scales[0, 0], "activation_scale": torch.tensor(1.0)}
    return values, {"weight": codes, "weight_scale_inv": scales}


def save_both(source, folder, options):
    """Save random codes in a format, and beside them the same model in floats. Return the first, and stock's model."""
    torch.manual_seed(0)
    plain, stored = (shutil.copytree(source, folder / name) for name in ("plain", "stored"))
    floats = load_file(plain / "model.safetensors")
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        floats[name], parts = globals()[options["quant_method"]](tensors.pop(name).shape, options)
        tensors |= {name.replace(".weight", f".{part}"): each.contiguous() for part, each in parts.items()}
    save_file(floats, plain / "model.safetensors")
    save_file(tensors, stored / "model.safetensors")
    edit_json(stored / "config.json", quantization_config=options)
    (stored / "quantize_config.json").write_text(json.dumps(options))
    return stored, Stock(plain).model


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"},
    "gptq": GPTQ,
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "gptq in 8 bits": GPTQ | {"bits": 8, "group_size": -1},
    "gptq in small groups": GPTQ | {"group_size": 32},
    "gptq v2": GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "fp8 with one scale": {"quant_method": "fp8", "weight_block_size": None},
    "fp8 in partial blocks": {"quant_method": "fp8", "weight_block_size": [96, 192]},
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_dense_model(name, dense, tmp_path, caplog):
    check(*save_both(dense, tmp_path, FORMATS[name]), caplog)
    assert "is off" not in caplog.text


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8"])
def test_experts_are_stacked_without_being_expanded(name, sparse, platform, tmp_path, caplog):
    check(*save_both(sparse, tmp_path, FORMATS[name]), caplog, platform=platform)
    assert "decoding graphs" not in caplog.text
    assert ("save only memory; set dequantize" in caplog.text) == (platform == "sim")


@pytest.mark.parametrize(
    ("options", "settings"),
    [(GPTQ | {"desc_act": True}, {}), (GPTQ, {"dequantize": True})],
    ids=["in any order", "asked"],
)
def test_start_up_says_when_a_checkpoint_is_expanded(options, settings, dense, tmp_path, caplog):
    check(*save_both(dense, tmp_path, options), caplog, is_expanded=True, **settings)


def test_stages_and_the_bit_exact_mode(tmp_path):
    source = save_language_model("qwen3_moe", tmp_path / "source", **WIDE | EXPERTS | {"num_hidden_layers": 2})
    stored, stock = save_both(source, tmp_path, FORMATS["fp8"])
    with OpenEngine(stored, stages=2, platform="cpu") as opened:
        opened.engine.add({"prompt": PROMPTS[0], "max_tokens": 3, "temperature": 0, "ignore_eos": True})
        [result] = drain(opened.engine).values()
    assert result.token_ids == stock.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3)[0, -3:].tolist()
    values = []
    for folder in (stored, tmp_path / "plain"):
        with Omni(folder, platform="cpu", bit_exact=True) as omni:
            values.append(check_replies(omni, stock).digest.split(":")[2])
    assert values[0] == values[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "only 4 bits in the GEMM layout"),
        (GPTQ | {"bits": 3}, "2, 4 or 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "its own layout"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "pip install compressed-tensors"),
    ],
)
def test_another_form_is_refused(options, message, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=options)
    with pytest.raises(SetupError, match=message):
        Omni(folder, platform="cpu")


@pytest.mark.parametrize("dequantize", [False, True])
def test_mxfp4_experts(dequantize, tmp_path, caplog):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20}
    plain = save_language_model("gpt_oss", tmp_path / "plain", **WIDE | sizes)
    packed = shutil.copytree(plain, tmp_path / "packed")
    weights = load_file(plain / "model.safetensors")
    stored = dict(weights)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-7, -4, codes.shape[:-1], generator=generator)
        stored[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = (exponents + 127).byte()
        weights[name] = (torch.cat([values, -values])[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    save_file(weights, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    check(packed, Stock(plain).model, caplog, is_expanded=dequantize, dequantize=dequantize)


def gguf_oracle(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q4_K", "Q6_K"])
def test_gguf(kind, dense, tmp_path, caplog):
    path = save_gguf(dense, tmp_path / f"tiny-{kind}.gguf", kind)
    check(path, gguf_oracle(path), caplog, is_expanded=kind not in ("Q8_0", "Q4_0"), file_bytes=path.stat().st_size)


def test_a_split_gguf_among_others(dense, tmp_path, caplog):
    whole = save_gguf(dense, tmp_path / "whole.gguf", "Q4_0")
    folder = tmp_path / "model"
    folder.mkdir()
    save_gguf(dense, folder / "tiny-Q8_0.gguf", "Q8_0")
    save_gguf(dense, folder / "tiny-Q4_0.gguf", "Q4_0", split_max_tensors=5, small_first_shard=True)
    parts = sorted(folder.glob("*-of-*"))
    with pytest.raises(SetupError, match=r"set variant.*tiny-Q4_0-00001-of-00004.gguf.*tiny-Q8_0.gguf"):
        Omni(folder, platform="cpu")
    check(folder, gguf_oracle(whole), caplog, file_bytes=whole.stat().st_size, variant="q4_0")

    def fingerprint():
        with Omni(parts[0], platform="cpu", bit_exact=True) as omni:
            return omni.chat("Hi", max_tokens=1)[0].digest.split(":")[1]

    before = fingerprint()
    parts[-1].write_bytes(parts[-1].read_bytes()[:-1] + b"\x01")
    assert fingerprint() != before
    parts[2].unlink()
    with pytest.raises(SetupError, match=f"lacks the part {parts[2].name}"):
        Omni(parts[0], platform="cpu")


WITH_THE_LIBRARY = """
import sys
from pathlib import Path

import torch, transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from omni_core import Omni
from omni_core.sdk import QuantizedWeight
from support.texts import Stock, Tally

dense, out = map(Path, sys.argv[1:])
for scheme in ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"]:
    made = Stock(dense)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(made.model, config)
    torch.manual_seed(0)
    for name, value in made.model.named_parameters():
        if name.endswith("scale"):
            steps = 8 if "4" in scheme else 128
            value.data = ((torch.rand(value.shape) + 1) * (1 if "global" in name else 0.3 / steps)).to(value.dtype)
        elif name.endswith("zero_point"):
            value.data = torch.randint(-2, 3, value.shape).mul("ASYM" in scheme).to(value.dtype)
    compressor = ModelCompressor.from_pretrained_model(made.model)
    compressor.compress_model(made.model)
    made.model.save_pretrained(out / scheme)
    compressor.update_config(out / scheme)
    made.tokenizer.save_pretrained(out / scheme)
    oracle = Stock(out / scheme, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    probe = Tally()
    with Omni(out / scheme, platform="cpu", probes=[probe]) as omni:
        assert omni.chat("Hello", max_tokens=6, temperature=0)[0].token_ids == oracle.tokens("Hello", 6), scheme
    for name, weight in probe.model.named_parameters():
        if name.endswith("_proj.weight"):
            assert isinstance(weight, QuantizedWeight) == (scheme != "NVFP4A16"), scheme
            torch.testing.assert_close(weight + 0, oracle.model.get_parameter(name).data, rtol=1e-6, atol=1e-7)
"""


@pytest.mark.skipif(not LIBRARY.is_dir(), reason="`make test` installs compressed-tensors apart")
def test_compressed_tensors_as_its_library_writes_and_reads_them(dense, tmp_path):
    """It runs in a process of its own, because transformers imports the library if it finds it."""
    path = os.pathsep.join(map(str, [LIBRARY, Path(__file__).parents[1]]))
    done = python(WITH_THE_LIBRARY, dense, tmp_path, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"})
    assert [line.split()[0] for line in done.stderr.splitlines() if "is expanded" in line] == [
        str(tmp_path / "NVFP4A16")
    ]
