"""Each form in which a text model comes is loaded by its path and matches the stock library, or is refused by name."""

import logging
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from omni_core import Memory, Omni, Platform, SetupError, get_platform
from support.texts import Stock, Tally, edit_json

GREEDY = {"max_tokens": 8, "temperature": 0}
TEXTS = ["a cat", "two more"]


def assert_like_stock(omni, folder, **load_options):
    assert omni.chat("Hi", **GREEDY)[0].token_ids == Stock(folder, **load_options).tokens("Hi", 8)


def pickle_weights(folder):
    weights = folder / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()


def test_shards(resave, load, tmp_path):
    resave(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_like_stock(load(tmp_path), tmp_path)


@pytest.mark.parametrize("max_shard_size", ["100KB", "1GB"])
def test_the_only_variant(max_shard_size, resave, load, tmp_path):
    resave(tmp_path, torch.float16, variant="fp16", max_shard_size=max_shard_size)
    omni = load(tmp_path)
    assert_like_stock(omni, tmp_path, variant="fp16")
    assert omni.chat("Hi", max_tokens=1)[0].settings["variant"] == "fp16"


def test_a_variant_beside_the_plain_files(resave, load, tmp_path):
    resave(tmp_path)
    resave(tmp_path, scale=-1, variant="ema")
    assert Stock(tmp_path).tokens("Hi", 8) != Stock(tmp_path, variant="ema").tokens("Hi", 8)
    assert_like_stock(load(tmp_path), tmp_path)
    assert_like_stock(load(tmp_path, variant="ema"), tmp_path, variant="ema")
    with pytest.raises(SetupError, match="no variant 'fp16'; it has: ema"):
        load(tmp_path, variant="fp16")


def test_a_pickle_needs_to_be_allowed(resave, load, tmp_path):
    pickle_weights(resave(tmp_path, torch.bfloat16))
    with pytest.raises(SetupError, match=r"only the pickle pytorch_model\.bin.*allow_pickle=True"):
        load(tmp_path)
    assert_like_stock(load(tmp_path, allow_pickle=True), tmp_path)
    with Omni(tmp_path, platform="sim", allow_pickle=True, dtype="auto") as omni:
        assert omni.engine.settings.dtype == "bfloat16"


@pytest.mark.parametrize("part", [".", "2_Dense"])
def test_a_pickled_part_of_an_embedding_model(part, sentence_model, load, tmp_path):
    folder = shutil.copytree(sentence_model, tmp_path / "model")
    pickle_weights(folder / part)
    with pytest.raises(SetupError, match=r"only the pickle \S*pytorch_model\.bin.*allow_pickle=True"):
        load(folder)
    vectors = [result.embedding for result in load(folder, allow_pickle=True).embed(TEXTS)]
    np.testing.assert_allclose(vectors, SentenceTransformer(str(folder), device="cpu").encode(TEXTS), atol=1e-4)


def test_the_only_variant_of_an_embedding_model(sentence_model, load, tmp_path):
    folder = shutil.copytree(sentence_model, tmp_path / "model")
    weights = folder / "model.safetensors"
    save_file({name: weight.half() for name, weight in load_file(weights).items()}, folder / "model.fp16.safetensors")
    weights.unlink()
    stock = SentenceTransformer(str(folder), device="cpu", model_kwargs={"variant": "fp16", "dtype": torch.float32})
    np.testing.assert_allclose(
        [result.embedding for result in load(folder, dtype="float32").embed(TEXTS)], stock.encode(TEXTS), atol=1e-4
    )
    with Omni(folder, platform="sim") as omni:
        assert omni.engine.settings.dtype == "float16"  # its config says float32


@pytest.mark.parametrize(
    ("platform", "given", "dtype"),
    [("cpu", "auto", "float32"), ("sim", "auto", "bfloat16"), ("sim", "half", "float16"), ("sim", "float", "float32")],
)
def test_the_weights_are_those_of_stock_in_that_dtype(platform, given, dtype, resave, load, tmp_path):
    tally = Tally()
    omni = load(resave(tmp_path, torch.bfloat16), tally, dtype=given, tuned=False)
    assert omni.chat("Hi", max_tokens=1)[0].settings["dtype"] == dtype
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    loaded = dict([*tally.model.named_parameters(), *tally.model.named_buffers()])
    for name, expected in [*stock.named_parameters(), *stock.named_buffers()]:
        assert loaded[name].device.type == platform
        torch.testing.assert_close(loaded[name].cpu(), expected, rtol=0, atol=0)
    assert not tally.model.use_kernels


@pytest.mark.parametrize("kind", ["chat", "embedding"])
@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "gptq"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json"),
    ],
)
def test_a_checkpoint_of_another_quantization_method_is_refused(kind, file, contents, cause, llama, bert, tmp_path):
    folder = shutil.copytree({"chat": llama, "embedding": bert}[kind], tmp_path / "model")
    edit_json(folder / file, **contents)
    with pytest.raises(SetupError, match=rf"quantized checkpoint \({cause}\).*original model"):
        Omni(folder, platform="cpu")


@pytest.mark.parametrize(
    ("files", "cause"),
    [(["adapter_config.json", "adapter_model.safetensors"], "PEFT adapter")],
)
def test_a_config_beside_something_other_than_weights(files, cause, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / files[-1])
    (folder / files[0]).touch()
    with pytest.raises(SetupError, match=f"no weights that can be loaded.*{cause}"):
        Omni(folder, platform="cpu")


def test_a_lone_file_of_weights_is_refused(llama):
    with pytest.raises(SetupError, match=r"single file.*folder"):
        Omni(llama / "model.safetensors", platform="cpu")


def test_the_log_says_what_is_loaded_and_what_fits(resave, tmp_path, caplog):
    resave(tmp_path, torch.bfloat16)
    caplog.set_level(logging.INFO, "omni_core")
    Omni(tmp_path, platform="sim", kv_cache_memory_bytes=384_000).close()  # a token takes 384 bytes
    loading, ready = [record.message for record in caplog.records if record.name == "omni_core"]
    assert loading == f"loading {tmp_path} on sim:0 (Simulated accelerator 0), in bfloat16: 288.4 kB of weights"
    assert re.fullmatch(r"ready in [\d.]+ s: the KV cache holds 1,000 tokens; up to 256 replies run at once", ready)


@pytest.mark.parametrize(
    ("settings", "device_dtypes", "dtype"),
    [
        ({"platform": "cpu"}, ("float32", "bfloat16"), "float32"),
        ({"platform": "sim"}, ("float32", "bfloat16"), "bfloat16"),
        ({"platform": "sim", "bit_exact": True}, ("float32", "bfloat16"), "float32"),
        ({"platform": "sim"}, ("float32", "float16"), "float32"),
    ],
)
def test_the_default_dtype_suits_the_device(settings, device_dtypes, dtype, resave, tmp_path, monkeypatch):
    monkeypatch.setattr(Platform, "dtypes", lambda self, index: device_dtypes)
    tally = Tally()
    with Omni(resave(tmp_path, torch.bfloat16), probes=[tally], **settings) as omni:
        [result] = omni.chat("a", max_tokens=1)
    assert result.settings["dtype"] == dtype
    assert tally.model.dtype == getattr(torch, dtype)


def test_a_warning_when_the_weights_exceed_the_hosts_memory(bert, monkeypatch, caplog):
    monkeypatch.setattr(type(get_platform("cpu")), "memory", lambda self, index: Memory(free=1000, total=2000))
    Omni(bert, platform="cpu").close()
    assert "the host has 1.0 kB free" in caplog.text


@pytest.mark.parametrize(("level", "is_shown"), [(logging.INFO, True), (logging.WARNING, False)])
def test_a_loading_bar_at_a_terminal(level, is_shown, bert, monkeypatch, caplog, capsys):
    caplog.set_level(level, "omni_core")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    Omni(bert, platform="cpu").close()
    assert ("Loading weights" in capsys.readouterr().err) == is_shown
