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


@pytest.fixture
def platform():
    """Which files are chosen has nothing to do with the device. The tests for which it matters name their own."""
    return "cpu"


def assert_like_stock(omni, folder, **load_options):
    assert omni.chat("Hi", **GREEDY)[0].token_ids == Stock(folder, **load_options).tokens("Hi", 8)


def pickle_weights(folder):
    weights = folder / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()


@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_shards(resave, load, tmp_path):
    resave(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_like_stock(load(tmp_path, max_num_seqs=1), tmp_path)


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
    with Omni(tmp_path, platform="sim", allow_pickle=True, dtype="auto", max_num_seqs=1) as omni:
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
    omni = load(resave(tmp_path, torch.bfloat16), tally, dtype=given, tuned=False, max_num_seqs=1)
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
        ("config.json", {"quantization_config": {"quant_method": "aqlm", "bits": 4}}, "aqlm"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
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
    with Omni(resave(tmp_path, torch.bfloat16), probes=[tally], max_num_seqs=1, **settings) as omni:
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


def test_fp8_weights_whose_last_blocks_are_partial(resave, tmp_path):
    """The sizes are 32, 64 and 128, so transformers would take 64 rows for two blocks of 32, and refuse 128."""
    stored = resave(tmp_path)
    weights, codes = load_file(stored / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        scales = torch.nn.functional.max_pool2d(weights[name].abs()[None], 48, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[:rows, :columns]
        codes |= {name: (weights[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        weights[name] = codes[name].float() * spread
    save_file(weights | codes, stored / "model.safetensors")
    edit_json(stored / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]})
    tally = Tally()
    with Omni(stored, platform="cpu", tuned=False, probes=[tally]):
        torch.testing.assert_close(tally.model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("kept", [[], ["tokenizer_config.json"]])
def test_a_folder_without_a_tokenizer(kept, llama, tmp_path):
    for name in ["config.json", "model.safetensors", *kept]:
        shutil.copy(llama / name, tmp_path)
    with pytest.raises(SetupError, match="has no tokenizer files"):
        Omni(tmp_path)


@pytest.mark.parametrize("variant", ["Q8_0", "Q8_0-00001-of-00002"])
def test_a_split_gguf_that_is_cut_short(variant, tmp_path):
    for name in ("m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "m-Q4_0.gguf"):
        (tmp_path / name).write_bytes(b"GGUF")
    with pytest.raises(SetupError, match="gguf is not a GGUF file, or is damaged"):
        Omni(tmp_path, variant=variant)


def test_a_failed_lazy_import_shows_its_cause(llama, monkeypatch):
    def fail(*arguments, **keywords):
        raise ModuleNotFoundError("Could not import module 'PreTrainedModel'.") from RuntimeError("no torchvision::nms")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    with pytest.raises(SetupError, match="The cause: RuntimeError: no torchvision::nms"):
        Omni(llama)
