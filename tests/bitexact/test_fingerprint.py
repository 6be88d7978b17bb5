"""The weights part of a digest stands for the files that were loaded, and for no others."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_bitexact import fingerprint
from omni_core import Omni, Probe, SetupError
from omni_core.sdk import loaded_weight_files
from support.gguf_file import save_gguf
from support.pictures import stock
from support.pipelines import save_lora
from support.single_file import original_weights


class Configs(Probe):
    def attach(self, modules):
        self.configs = {name: getattr(module, "config", None) for name, module in modules.items()}


def loaded_names(model, **settings):
    probe = Configs()
    with Omni(model, platform="cpu", probes=[probe], **settings) as omni:
        found = loaded_weight_files(omni.engine.model, omni.engine.settings, probe.configs)
    return {component: [path.name for path in paths] for component, paths in found.items()}


def weights_part(model, **settings):
    with Omni(model, platform="cpu", bit_exact=True, **settings) as omni:
        return omni.chat([{"prompt": "a"}], max_tokens=1)[0].digest.rpartition(":")[0]


def short_hash(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_hash(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("named_in", ["model.safetensors.index.json", "config.json"])
def test_a_file_of_an_unusual_name(named_in, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, folder / "own.safetensors", {"format": "pt"})
    if named_in == "config.json":
        contents = json.loads((folder / named_in).read_text()) | {"transformers_weights": "own.safetensors"}
        files_of_version_1 = file_hash(folder / "model.safetensors")
    else:
        contents = {"metadata": {}, "weight_map": dict.fromkeys(weights, "own.safetensors")}
        (folder / "model.safetensors").unlink()
        files_of_version_1 = ""
    (folder / named_in).write_text(json.dumps(contents))
    assert weights_part(folder) == "v2:" + short_hash(f'{{"model": ["{file_hash(folder / "own.safetensors")}"]}}')
    assert weights_part(folder, digest_version="v1") == "v1:" + short_hash(files_of_version_1)


def test_a_variant_and_one_of_several_gguf_files(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "model.fp16.safetensors")
    assert loaded_names(folder, variant="fp16") == {"model": ["model.fp16.safetensors"]}
    (tmp_path / "gguf").mkdir()
    save_gguf(llama, tmp_path / "gguf/tiny-Q8_0.gguf", "Q8_0")
    (tmp_path / "gguf/tiny-Q4_0.gguf").write_bytes(b"not loaded")
    assert loaded_names(tmp_path / "gguf", variant="q8_0") == {"model": ["tiny-Q8_0.gguf"]}


def test_the_layers_after_an_encoder(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    parts = json.loads((folder / "modules.json").read_text())[:2]
    parts.append({"path": "2_Dense", "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps(parts))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"in_features": 64, "out_features": 2, "bias": false}')
    save_file({"linear.weight": torch.ones(2, 64)}, folder / "2_Dense/model.safetensors")
    assert loaded_names(folder) == {"model": ["model.safetensors"], "2_Dense": ["model.safetensors"]}


def test_a_single_file_with_adapters_and_a_base_pipeline_on_the_hub(tiny, tmp_path, hub):
    pipeline = stock(tiny["sd"])
    save_file(original_weights(pipeline, ["unet", "vae"]), tmp_path / "one.safetensors")
    (tmp_path / "lora").mkdir()
    save_lora(pipeline, tmp_path / "lora/pytorch_lora_weights.safetensors", seed=1)
    own = save_lora(pipeline, tmp_path / "lora/own.safetensors", seed=2)
    hub.publish("some/base", tiny["sd"])
    adapters = {"a": own, "b": str(tmp_path / "lora")}
    assert loaded_names(tmp_path / "one.safetensors", base_pipeline="some/base", lora_modules=adapters) == {
        "model": ["one.safetensors"],
        "text_encoder": ["model.safetensors"],
        "adapter a": ["own.safetensors"],
        "adapter b": ["pytorch_lora_weights.safetensors"],
    }


def test_two_denoisers_that_trade_places(tiny, tmp_path):
    folder = shutil.copytree(tiny["wan"], tmp_path / "wan")

    def digest():
        with Omni(folder, platform="cpu", bit_exact=True) as omni:
            return omni.engine._transforms[0]._fingerprint

    before = digest()
    for old, new in (("transformer", "aside"), ("transformer_2", "transformer"), ("aside", "transformer_2")):
        Path(folder, old).rename(folder / new)
    assert digest() != before


def test_what_would_give_no_fingerprint_is_refused(llama, monkeypatch):
    with pytest.raises(SetupError, match="digest_version needs bit_exact"):
        Omni(llama, digest_version="v1")
    monkeypatch.setattr(fingerprint, "loaded_weight_files", lambda *arguments: {})
    with pytest.raises(SetupError, match="has no weight files"):
        weights_part(llama)
